"""Parses a script into commands."""

import re

from vramplan.core import InputError
from vramplan.launch.shell import syntax
from vramplan.launch.shell.syntax import AnyCommand, Block, If, SourceText, Span, Subshell, Word
from vramplan.launch.shell.words import NAME, WORD_ENDS, WordReader

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")

_BOUNDARY = r"(?=[ \t\n;&|<>()]|\Z)"
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPENER = re.compile(rf"(?:if|for|while|until|case|function|\{{|\[\[){_BOUNDARY}|\(\(?")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_BOUNDARY}|\)|;;&?|;&")
_IN = re.compile(rf"in{_BOUNDARY}")
_ESAC = re.compile(rf"esac{_BOUNDARY}")
_NEGATION = re.compile(r"![ \t]")
_SEPARATOR = re.compile(r";(?![;&])")
_CHAIN = re.compile(r"&&|\|\|")
_PIPE = re.compile(r"\|(?!\|)&?")
_REDIRECT = re.compile(r"[0-9]{0,3}(?:<<<|<<-?|&>>?|[<>]&|>[>|]|<>|[<>](?!\())")
_PROCESS = re.compile(r"[<>]\(")
_FUNCTION_NAME = re.compile(r"[\w:.-]+")
_EMPTY_PARENS = re.compile(r"[ \t]*\([ \t]*\)")
_FUNCTION = re.compile(_FUNCTION_NAME.pattern + _EMPTY_PARENS.pattern)
_ASSIGNMENT = re.compile(rf"{NAME.pattern}(?=(?:\[[^\n=]{{1,200}}\])?\+?=)")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_TEST_END = re.compile(rf"\]\]{_BOUNDARY}")
_EVERY_ARGUMENT = Word((syntax.Parameter("@", True),), Span(SourceText("", ""), 0, 0))


def parse(source: SourceText) -> Block:
    return _Parser(source).block("")


class _Parser(WordReader):
    """A recursive-descent parser of bash's commands, on top of the reader of words."""

    def __init__(self, source: SourceText, depth: int = 0) -> None:
        super().__init__(source, depth)
        self._here_documents: list[re.Pattern[str]] = []

    def block(self, closer: str) -> Block:
        start, block = self.at, self._commands()
        if not closer and self.peek():
            raise self._unexpected()
        self.close(closer, start)
        return block

    def _unexpected(self) -> InputError:
        found = self.text[self.at : self.at + 20].split("\n")[0].strip()
        what = f"`{found}`" if found else "end of line"
        return self.error(f"unexpected {what}; `bash -n` shows more")

    def _expect(self, pattern: re.Pattern[str]) -> str:
        self.read(_BLANKS)
        if text := self.read(pattern):
            return text
        raise self._unexpected()

    def _next(self) -> str:
        """Skips blanks, line breaks and here-documents, and gives the character after them."""
        self.read(_BLANKS)
        while self.take("\n"):
            for delimiter in self._here_documents:
                found = delimiter.search(self.text, self.at)
                self.at = found.end() if found else len(self.text)
            self._here_documents.clear()
            self.read(_BLANKS)
        return self.peek()

    def _commands(self) -> Block:
        commands: list[AnyCommand] = []
        with self.nested():
            while self._next() and not self.ahead(_CLOSER):
                command = self._chain()
                if self.take("&"):
                    command = Subshell(command)
                elif not (self.read(_SEPARATOR) or self.peek() in "\n" or self.ahead(_CLOSER)):
                    raise self._unexpected()
                commands.append(command)
        return Block(tuple(commands))

    def _chain(self) -> AnyCommand:
        chain = self._pipeline()
        while sign := self.read(_CHAIN):
            right = self._pipeline()
            chain = If(chain, right, False) if sign == "&&" else If(chain, True, right)
        return chain

    def _pipeline(self) -> AnyCommand:
        self._next()
        negated, command, feeders = self.read(_NEGATION), self._command(), []
        while self.read(_PIPE):
            feeders.append(Subshell(command, feeds_pipe=True))
            command = self._command()
        if feeders:
            command = Block((*feeders, Subshell(command)))
        return If(command, False, True) if negated else command

    def _command(self) -> AnyCommand:
        self._next()
        if self.ahead(_FUNCTION):
            return self._function()
        if not (opener := self.read(_OPENER)):
            return self._simple()
        command = self._compound(opener)
        self._redirections()
        return command

    def _compound(self, opener: str) -> AnyCommand:
        match opener:
            case "if":
                return self._if()
            case "for":
                return self._for()
            case "while":
                return syntax.While(self.block("do"), self.block("done"))
            case "until":
                return syntax.While(If(self.block("do"), False, True), self.block("done"))
            case "case":
                return self._case()
            case "function":
                return self._function()
            case "[[":
                return self._conditional()
            case "((":
                return self.arithmetic("))")
            case "(":
                return Subshell(self.block(")"))
        return self.block("}")

    def _function(self) -> syntax.Function:
        name = self._expect(_FUNCTION_NAME)
        self.read(_EMPTY_PARENS)
        with self.nested():
            return syntax.Function(name, self._command())

    def _if(self) -> If:
        start, condition, then = self.at, self.block("then"), self._commands()
        if self.take("elif"):
            with self.nested():
                return If(condition, then, self._if())
        otherwise = self._commands() if self.take("else") else Block(())
        self.close("fi", start)
        return If(condition, then, otherwise)

    def _for(self) -> AnyCommand:
        self.read(_BLANKS)
        if self.take("(("):
            first, condition, step = (self.arithmetic(closer) for closer in (";", ";", "))"))
            return Block((first, syntax.While(condition, self._loop_body(), step)))
        name, words = self._expect(NAME), [_EVERY_ARGUMENT]
        if self._next() and self.read(_IN):
            words = []
            self.read(_BLANKS)
            while self.peek() not in ";\n":
                words.append(self._word())
        return syntax.For(name, tuple(words), self._loop_body())

    def _loop_body(self) -> Block:
        self._next()
        self.take(";")
        if not (self._next() and self.take("do")):
            raise self._unexpected()
        return self.block("done")

    def _case(self) -> syntax.CaseCommand:
        subject, arms = self._word(), []
        self._next()
        self._expect(_IN)
        while not (self._next() and self.read(_ESAC)):
            self.take("(")
            patterns = [self._word()]
            while self.take("|"):
                patterns.append(self._word())
            self.close(")", self.at)
            arms.append((tuple(patterns), self._commands()))
            if self.ahead(_CLOSER) in (";&", ";;&"):
                raise self.error("a `case` that falls through is not followed; end it with ;;")
            self.take(";;")
        return syntax.CaseCommand(subject, tuple(arms))

    def _conditional(self) -> syntax.Conditional:
        words: list[Word] = []
        while not (self._next() and self.read(_TEST_END)):
            start = self.at
            if words and words[-1].span.text == "=~":
                words.append(self.word(" \t\n)", pair="()"))
            elif sign := self.read(_TEST_OPERATOR):
                words.append(Word((syntax.Literal(sign, False),), self.span_from(start)))
            else:
                words.append(self._word())
        return syntax.Conditional(tuple(words))

    def _word(self) -> Word:
        """One word that must be there, and the blanks around it."""
        self.read(_BLANKS)
        start = self.at
        if self.read(_PROCESS):
            word = Word((syntax.Substitution(self.block(")"), True),), self.span_from(start))
        else:
            word = self.word()
        if self.at == start:
            raise self._unexpected()
        self.read(_BLANKS)
        return word

    def _simple(self) -> syntax.Simple:
        start, redirects_output = self.at, self._redirections()
        assignments: list[syntax.Assignment] = []
        words: list[Word] = []
        while self.peek() not in WORD_ENDS or self.ahead(_PROCESS):
            may_assign = not words or words[0].span.text in DECLARATIONS
            if may_assign and (name := self.read(_ASSIGNMENT)):
                assignments.append(self._assignment(name))
            else:
                words.append(self._word())
            redirects_output |= self._redirections()
        if self.at == start:
            raise self._unexpected()
        span = self.span_from(start)
        return syntax.Simple(tuple(assignments), tuple(words), redirects_output, span)

    def _assignment(self, name: str) -> syntax.Assignment:
        start, index, append = self.at, self.subscript(), self.take("+")
        self.close("=", start)
        if not self.take("("):
            return syntax.Assignment(name, index, append, self.word())
        elements = []
        while self._next() not in (")", ""):
            elements.append(self._word())
        self.close(")", start)
        return syntax.Assignment(name, index, append, tuple(elements))

    def _redirections(self) -> bool:
        """Skips blanks and redirections, and says whether one of them takes standard output."""
        takes_output = False
        self.read(_BLANKS)
        while operator := self.read(_REDIRECT):
            target = self._word()
            takes_output |= bool(re.match("1?[<&]?>", operator))
            if operator.lstrip("0123456789") in ("<<", "<<-"):
                delimiter = re.escape(re.sub(r"""['"\\]""", "", target.span.text))
                indent = r"\t*" if operator.endswith("-") else ""
                self._here_documents.append(re.compile(rf"^{indent}{delimiter}$\n?", re.M))
        return takes_output
