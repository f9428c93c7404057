"""Parses a script into commands."""

import re

from vramplan.core import InputError
from vramplan.launch.shell.syntax import (
    AnyCommand,
    Arithmetic,
    Assignment,
    Block,
    CaseCommand,
    Chain,
    Conditional,
    For,
    Function,
    If,
    Literal,
    Pipeline,
    Simple,
    SourceText,
    Span,
    Substitution,
    While,
    Word,
)
from vramplan.launch.shell.words import NAME, WORD_ENDS, WordReader

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")

_BOUNDARY = r"(?=[ \t\n;&|<>()]|\Z)"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPENER = re.compile(rf"(?:if|for|while|until|case|function|\{{|\[\[){_BOUNDARY}|\(\(?")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_BOUNDARY}|\)|;;&?|;&|\Z")
_IN = re.compile(rf"in{_BOUNDARY}")
_NEGATION = re.compile(r"![ \t]")
_SEPARATOR = re.compile(r";(?![;&])")
_CHAIN = re.compile(r"&&|\|\|")
_PIPE = re.compile(r"\|(?!\|)&?")
_REDIRECT = re.compile(r"([0-9]{0,3})(<<<|<<-?|&>>?|[<>]&|>[>|]|<>|[<>](?!\())")
_PROCESS = re.compile(r"[<>]\(")
_FUNCTION_NAME = re.compile(r"[\w:.-]+")
_EMPTY_PARENS = re.compile(r"[ \t]*\([ \t]*\)")
_FUNCTION = re.compile(rf"({_FUNCTION_NAME.pattern}){_EMPTY_PARENS.pattern}")
_ASSIGNMENT = re.compile(rf"({NAME.pattern})(?=(?:\[[^\n=]{{1,200}}\])?\+?=)")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_TEST_END = re.compile(rf"\]\]{_BOUNDARY}")


def parse(source: SourceText) -> Block:
    return _Parser(source).script()


class _Parser(WordReader):
    """A recursive-descent parser of bash's commands, on top of the reader of words."""

    def __init__(self, source: SourceText, depth: int = 0) -> None:
        super().__init__(source, depth)
        self._here_documents: list[re.Pattern[str]] = []

    def script(self) -> Block:
        block = self._block()
        if self.peek():
            raise self._unexpected()
        return block

    def parenthesised(self) -> Block:
        return Block(self._block_until(")").commands, subshell=True)

    def _unexpected(self) -> InputError:
        found = self.text[self.at : self.at + 20].split("\n")[0].strip()
        what = f"`{found}`" if found else "end of line"
        return self.error(f"unexpected {what}; `bash -n` shows more")

    def _blanks(self) -> None:
        self.match(_BLANKS)

    def _line_breaks(self) -> None:
        self._blanks()
        while self.take("\n"):
            for delimiter in self._here_documents:
                found = delimiter.search(self.text, self.at)
                self.at = found.end() if found else len(self.text)
            self._here_documents.clear()
            self._blanks()

    def _closer(self) -> str | None:
        found = _CLOSER.match(self.text, self.at)
        return found[0] if found else None

    def _block(self) -> Block:
        commands: list[AnyCommand] = []
        with self.nested():
            self._line_breaks()
            while self._closer() is None:
                command = self._chain()
                if self.take("&"):
                    command = Block((command,), subshell=True)
                elif not self.match(_SEPARATOR) and self.peek() != "\n" and self._closer() is None:
                    raise self._unexpected()
                commands.append(command)
                self._line_breaks()
        return Block(tuple(commands))

    def _block_until(self, closer: str) -> Block:
        start = self.at
        block = self._block()
        self.close(closer, start)
        return block

    def _chain(self) -> AnyCommand:
        first, rest = self._pipeline(), []
        while operator := self.match(_CHAIN):
            self._line_breaks()
            rest.append((operator[0], self._pipeline()))
        return Chain(first, tuple(rest)) if rest else first

    def _pipeline(self) -> AnyCommand:
        negated = bool(self.match(_NEGATION))
        commands = [self._command()]
        while self.match(_PIPE):
            self._line_breaks()
            commands.append(self._command())
        return Pipeline(tuple(commands), negated) if negated or commands[1:] else commands[0]

    def _command(self) -> AnyCommand:
        self._blanks()
        if header := self.match(_FUNCTION):
            return self._function(header[1])
        opener = self.match(_OPENER)
        if not opener:
            return self._simple()
        command = self._compound(opener[0])
        self._blanks()
        while self._redirect() is not None:
            self._blanks()
        return command

    def _compound(self, opener: str) -> AnyCommand:
        match opener:
            case "if":
                return self._if()
            case "for":
                return self._for()
            case "while" | "until":
                condition = Pipeline((self._block_until("do"),), negated=opener == "until")
                return While(condition, self._block_until("done"))
            case "case":
                return self._case()
            case "function":
                name = self._name(_FUNCTION_NAME)
                self.match(_EMPTY_PARENS)
                return self._function(name)
            case "[[":
                return self._conditional()
            case "((":
                return self.arithmetic()
            case "(":
                return self.parenthesised()
        return self._block_until("}")

    def _name(self, pattern: re.Pattern[str]) -> str:
        self._blanks()
        if found := self.match(pattern):
            return found[0]
        raise self._unexpected()

    def _function(self, name: str) -> Function:
        self._line_breaks()
        with self.nested():
            return Function(name, self._command())

    def _if(self) -> If:
        start = self.at
        condition, then = self._block_until("then"), self._block()
        if self.take("elif"):
            with self.nested():
                return If(condition, then, Block((self._if(),)))
        otherwise = self._block() if self.take("else") else Block(())
        self.close("fi", start)
        return If(condition, then, otherwise)

    def _for(self) -> AnyCommand:
        self._blanks()
        start = self.at
        if self.take("(("):
            clauses = []
            for closer in (";", ";", "))"):
                clauses.append(Arithmetic(self.word(closer[0], quoted=True, pair="()")))
                self.close(closer, start)
            return Block((clauses[0], While(clauses[1], self._loop_body(), clauses[2])))
        name, words = self._name(NAME), None
        self._line_breaks()
        if self.match(_IN):
            words = []
            self._blanks()
            while self.peek() not in ("", ";", "\n"):
                words.append(self._word())
        return For(name, None if words is None else tuple(words), self._loop_body())

    def _loop_body(self) -> Block:
        self._blanks()
        self.take(";")
        self._line_breaks()
        if not self.take("do"):
            raise self._unexpected()
        return self._block_until("done")

    def _case(self) -> CaseCommand:
        subject, arms = self._word(), []
        self._line_breaks()
        self._name(_IN)
        self._line_breaks()
        while self._closer() != "esac":
            self.take("(")
            patterns = [self._word()]
            while self.take("|"):
                patterns.append(self._word())
            self.close(")", self.at)
            arms.append((tuple(patterns), self._block()))
            if self._closer() in (";&", ";;&"):
                raise self.error("a `case` that falls through is not followed; end it with ;;")
            self.take(";;")
            self._line_breaks()
        self.take("esac")
        return CaseCommand(subject, tuple(arms))

    def _conditional(self) -> Conditional:
        words: list[Word] = []
        self._line_breaks()
        while not self.match(_TEST_END):
            start = self.at
            if words and words[-1].span.text == "=~":
                words.append(self.word(" \t\n)", pair="()"))
            elif operator := self.match(_TEST_OPERATOR):
                span = Span(self.source, start, self.at)
                words.append(Word((Literal(operator[0], False),), span))
            else:
                words.append(self._word())
            self._line_breaks()
        return Conditional(tuple(words))

    def _word(self) -> Word:
        """One word that must be there, and the blanks around it."""
        self._blanks()
        start = self.at
        if self.match(_PROCESS):
            body = Substitution(self.parenthesised(), True)
            word = Word((body,), Span(self.source, start, self.at))
        else:
            word = self.word()
        if self.at == start:
            raise self._unexpected()
        self._blanks()
        return word

    def _simple(self) -> Simple:
        start, redirects_output, declares = self.at, False, False
        assignments: list[Assignment] = []
        words: list[Word | Assignment] = []
        while True:
            self._blanks()
            if (is_output := self._redirect()) is not None:
                redirects_output |= is_output
            elif self.peek() in WORD_ENDS and not _PROCESS.match(self.text, self.at):
                break
            elif not words and (name := self.match(_ASSIGNMENT)):
                assignments.append(self._assignment(name[1]))
            elif declares and (name := self.match(_ASSIGNMENT)):
                words.append(self._assignment(name[1]))
            else:
                word = self._word()
                declares |= not words and word.span.text in DECLARATIONS
                words.append(word)
        if self.at == start:
            raise self._unexpected()
        span = Span(self.source, start, self.at)
        return Simple(tuple(assignments), tuple(words), redirects_output, span)

    def _assignment(self, name: str) -> Assignment:
        start = self.at
        index, append = self.subscript(), self.take("+")
        self.close("=", start)
        if not self.take("("):
            return Assignment(name, index, append, self.word())
        elements = []
        self._line_breaks()
        while self.peek() not in (")", ""):
            elements.append(self._word())
            self._line_breaks()
        self.close(")", start)
        return Assignment(name, index, append, tuple(elements))

    def _redirect(self) -> bool | None:
        """Skips a redirection and says whether it takes standard output; None if there is none."""
        found = self.match(_REDIRECT)
        if not found:
            return None
        descriptor, operator = found.groups()
        target = self._word()
        if operator in ("<<", "<<-"):
            delimiter = re.escape(re.sub(r"""['"\\]""", "", target.span.text))
            indent = r"\t*" if operator == "<<-" else ""
            self._here_documents.append(re.compile(rf"^{indent}{delimiter}$\n?", re.M))
        return descriptor in ("", "1") and ">" in operator
