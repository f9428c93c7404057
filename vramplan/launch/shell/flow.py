"""Control flow. A condition that cannot be decided sends the reader down both branches."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from vramplan.launch.shell import syntax
from vramplan.launch.shell.conditions import Truth, any_of, decide, matches
from vramplan.launch.shell.expansion import Expander
from vramplan.launch.shell.state import COMMAND_WORK, OUTPUT, ShellState, Values
from vramplan.launch.shell.syntax import AnyCommand
from vramplan.launch.shell.unknowns import Unknown, first_mark, is_known

_BRACE_RANGE = re.compile(r"\{(\d{1,4})\.\.(\d{1,4})\}")
_BRACE_LIST = re.compile(r"\{[\w.-]+(,[\w.-]+)+\}")


@dataclass(eq=False)
class JumpError(Exception):
    """`exit`, `return`, `break` or `continue` on its way to what it leaves."""

    keyword: str
    status: Truth


def undecided(span: syntax.Span) -> str:
    return Unknown("", f"depends on a condition that cannot be decided ({span})").mark


class Flow(ABC):
    """Runs compound commands; a subclass runs the simple ones."""

    def __init__(self, state: ShellState) -> None:
        self.state = state
        self.expand = Expander(state, self._output_of)
        self.functions: dict[str, AnyCommand] = {}
        self.in_doubt = False
        """Whether the reader is inside a branch that may not be taken."""
        self._possible_jumps: list[tuple[str, Values, str]] = []

    @abstractmethod
    def simple(self, command: syntax.Simple) -> Truth: ...

    def run(self, command: AnyCommand) -> Truth:
        self.state.spend(COMMAND_WORK // 2)
        match command:
            case bool():
                return command
            case syntax.Simple():
                return self.simple(command)
            case syntax.Block(commands):
                return [self.run(each) for each in commands][-1] if commands else True
            case syntax.Subshell(body, feeds_pipe):
                with self.output_to(None) if feeds_pipe else nullcontext():
                    return self.in_subshell(partial(self.run, body))
            case syntax.If(condition, then, otherwise):
                return self._branch(self.run(condition), partial(self.run, then), otherwise)
            case syntax.CaseCommand(subject):
                return self._case(self.expand.text(subject), command)
            case syntax.For() | syntax.While():
                return self.until_jump("break", partial(self._loop, command))
            case syntax.Function(name, body):
                self.functions[name] = body
                return True
            case syntax.Conditional(words):
                operands = [(self.expand.text(word), self.expand.pattern(word)) for word in words]
                return bool(words) and decide(operands, self.state, undecided(words[0].span))
            case syntax.Arithmetic(expression):
                value = self.expand.number(expression)
                return value != "0" if is_known(value) else value

    def until_jump(self, keyword: str, action: Callable[[], Truth]) -> Truth:
        """Runs `action` as the thing that `keyword` leaves."""
        earlier = len(self._possible_jumps)
        try:
            status = action()
        except JumpError as jump:
            if jump.keyword != keyword:
                raise
            status = jump.status
        jumps = self._possible_jumps[earlier:]
        self._possible_jumps[earlier:] = [jump for jump in jumps if jump[0] != keyword]
        for jumped_by, values, doubt in jumps:
            if jumped_by == keyword:
                self.state.merge(values, doubt)
                status = doubt
        return status

    def in_subshell(self, action: Callable[[], Truth]) -> Truth:
        """Runs `action` on a copy of the variables, so that only what it prints outlives it."""
        before = self.state.snapshot()
        try:
            return self.until_jump("exit", action)
        finally:
            if OUTPUT in before:
                before[OUTPUT] = self.state.values.get(OUTPUT, "")
            self.state.values = before

    @contextmanager
    def output_to(self, start: str | None) -> Iterator[None]:
        """Collects output apart, after `start`, or discards it."""
        outer = self.state.values.pop(OUTPUT, None)
        if start is not None:
            self.state.values[OUTPUT] = start
        try:
            yield
        finally:
            self.state.values.pop(OUTPUT, None)
            if outer is not None:
                self.state.values[OUTPUT] = outer

    def _output_of(self, body: syntax.Block) -> str:
        with self.output_to(""):
            self.in_subshell(partial(self.run, body))
            text = self.state.text(OUTPUT)
        return text.rstrip("\n") if is_known(text) else first_mark(text)

    def _branch(self, condition: Truth, then: Callable[[], Truth], otherwise: AnyCommand) -> Truth:
        if isinstance(condition, bool):
            return then() if condition else self.run(otherwise)
        before = self.state.snapshot()
        outcomes: list[tuple[Values, Truth]] = []
        jumps: list[tuple[JumpError, Values]] = []
        was_in_doubt, self.in_doubt = self.in_doubt, True
        for action in (then, partial(self.run, otherwise)):
            self.state.values = dict(before)
            try:
                status = action()
                outcomes.append((self.state.values, status))
            except JumpError as jump:
                jumps.append((jump, self.state.values))
        self.in_doubt = was_in_doubt
        for taken, values in jumps:
            if taken.keyword != "exit":
                self._possible_jumps.append((taken.keyword, values, condition))
        if not outcomes:
            raise jumps[-1][0]
        self.state.values, status = outcomes[0]
        for values, other_status in outcomes[1:]:
            self.state.merge(values, condition)
            status = status if status == other_status else condition
        return status

    def _case(self, subject: str, case: syntax.CaseCommand) -> Truth:
        for position, (patterns, body) in enumerate(case.arms):
            truth = any_of(matches(subject, self.expand.pattern(each)) for each in patterns)
            if truth is not False:
                rest = syntax.CaseCommand(case.subject, case.arms[position + 1 :])
                return self._branch(truth, partial(self.run, body), rest)
        return True

    def _loop(self, loop: syntax.For | syntax.While) -> Truth:
        iterate = partial(self.until_jump, "continue", partial(self.run, loop.body))
        if isinstance(loop, syntax.For):
            for item in list(self._items(loop)):
                self.state.assign(loop.name, item)
                # An unknown item may be any number of words, none included.
                self._branch(is_known(item) or first_mark(item), iterate, True)
            return True
        while (condition := self.run(loop.condition)) is not False:
            before, jumps = self.state.snapshot(), len(self._possible_jumps)
            self._branch(condition, iterate, True)
            self.run(loop.step)
            may_have_ended = condition is not True or len(self._possible_jumps) > jumps
            if may_have_ended or before == self.state.values:
                break
        return True

    def _items(self, loop: syntax.For) -> Iterator[str]:
        for word in loop.words:
            if limits := _BRACE_RANGE.fullmatch(word.span.text):
                first, last = int(limits[1]), int(limits[2])
                self.state.spend(10 * abs(last - first))
                step = 1 if first <= last else -1
                yield from map(str, range(first, last + step, step))
            elif _BRACE_LIST.fullmatch(word.span.text):
                yield from word.span.text[1:-1].split(",")
            else:
                yield from (argument.text for argument in self.expand.arguments([word]))
