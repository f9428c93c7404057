"""Lists the programs that a script would start, with their arguments."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vramplan.core import InputError
from vramplan.core.files import read_text
from vramplan.launch.shell import syntax
from vramplan.launch.shell.arithmetic import evaluate
from vramplan.launch.shell.conditions import Truth
from vramplan.launch.shell.flow import Flow, JumpError, undecided
from vramplan.launch.shell.parser import DECLARATIONS, parse
from vramplan.launch.shell.state import (
    COMMAND_WORK,
    OUTPUT,
    POSITIONAL,
    Argument,
    ShellState,
    Value,
    as_array,
)
from vramplan.launch.shell.syntax import Assignment, SourceText, Span, Word
from vramplan.launch.shell.unknowns import Unknown, is_known, without_marks
from vramplan.launch.shell.words import NAME

MAX_SCRIPT_BYTES = 256 * 1024
_SHELLS = ("bash", "sh", "zsh", "dash")
_WRAPPERS = re.compile(
    "|".join(_SHELLS) + "|exec|env|nohup|time|timeout|nice|stdbuf|setsid|numactl|taskset|srun|"
    "sbatch|salloc|mpirun|ray|uv|docker|podman|apptainer|singularity"
)
_SUCCEEDS = (":", "true", "mkdir", "module", "conda", "ulimit", "sleep", "trap", "shopt", "wait")
_ACTIVATION = re.compile(r"(activate|conda\.sh|bashrc|profile|set_env\.sh)$")


@dataclass(frozen=True)
class Call:
    """A program that the script would start, with its expanded arguments."""

    arguments: tuple[Argument, ...]
    command: syntax.Simple
    directory: Path
    visible_devices: str | None
    caller: Call | None
    """The call of the function or script that this one is in."""


@dataclass
class Trace:
    """The calls of a script in order, and notes on what was not followed."""

    calls: list[Call] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_source(path: Path) -> SourceText:
    text = read_text(path, MAX_SCRIPT_BYTES)
    if not is_known(text):
        raise InputError(f"{path} is not a text file; give a launch script or a YAML file.")
    return SourceText(text, str(path), path)


def is_file(path: Path) -> bool:
    """Whether `path` is a file. `Path.is_file` raises for a long name or a closed folder."""
    return os.path.isfile(path)  # noqa: PTH113


def _is_shell_script(path: Path) -> bool:
    if not os.access(path, os.X_OK):
        return path.suffix == ".sh"
    with path.open("rb") as file:
        return path.suffix == ".sh" or bool(re.match(rb"#!.*\b(ba|z|da)?sh\b", file.readline(80)))


def trace(source: SourceText, env: Mapping[str, str]) -> Trace:
    """The programs that a script would start, given `env`.

    Of this process's environment it sees only who and where the user is, since it may be meant
    for another machine.
    """
    given = {"HOME": str(Path.home()), "PWD": str(Path.cwd()), **env}
    if "USER" in os.environ:
        given.setdefault("USER", os.environ["USER"])
    tracer = _Tracer(ShellState(given, source.name))
    try:
        tracer.child_shell(source, parse(source), [])
    except RecursionError:
        raise InputError(f"{source.name} nests or recurses too deeply; simplify it.") from None
    return tracer.trace


class _Tracer(Flow):
    """Follows simple commands (builtins, functions, other scripts) and records the rest."""

    def __init__(self, state: ShellState) -> None:
        super().__init__(state)
        self.trace = Trace()
        self._exported = {*state.given, OUTPUT}
        self._exports_all = False
        self._current: Call | None = None
        self._shadowed: list[dict[str, Value | None]] = []

    def child_shell(
        self, source: SourceText, body: syntax.Block, arguments: Sequence[Argument]
    ) -> Truth:
        def start() -> Truth:
            values = self.state.values
            inherited = {name: values[name] for name in self._exported if name in values}
            self.state.values = {**inherited, "0": source.name, "BASH_SOURCE": source.name}
            self.state.assign_array(POSITIONAL, as_array(arguments))
            return self.until_jump("return", partial(self.run, body))

        exported = set(self._exported)
        try:
            return self.in_subshell(start)
        finally:
            self._exported = exported

    def _parsed(self, script: SourceText | Path) -> tuple[SourceText, syntax.Block] | None:
        """Another script and its tree; None, with a note, if it is refused.

        It may be an installer or the like, on which the launch does not depend.
        """
        try:
            source = read_source(script) if isinstance(script, Path) else script
            body = parse(source)
        except InputError as error:
            self.trace.notes.append(f"Not followed: {error}")
            self.state.spend(20 * MAX_SCRIPT_BYTES)
            return None
        self.state.spend(20 * len(source.text))
        return source, body

    def _start(self, script: SourceText | Path, arguments: Sequence[Argument]) -> Truth | None:
        parsed = self._parsed(script)
        return self.child_shell(*parsed, arguments) if parsed else None

    def _include(self, script: SourceText | Path) -> Truth:
        parsed = self._parsed(script)
        return self.run(parsed[1]) if parsed else True

    def simple(self, command: syntax.Simple) -> Truth:
        self.state.spend(COMMAND_WORK // 2)
        words = [word for word in command.words if isinstance(word, Word)]
        arguments = self.expand.arguments(words)
        if not arguments:
            for assignment in command.assignments:
                self._assign(assignment)
            return self._assignment_status(command)
        if arguments[0].text in DECLARATIONS:
            return self._declare(command, [argument.text for argument in arguments])
        self._shadowed.append({})
        exported = self._exported
        try:
            for assignment in command.assignments:
                self._shadow(assignment.name, self._shadowed[-1])
                self._assign(assignment)
                self._exported = self._exported | {assignment.name}
            if not command.redirects_output:
                return self._invoke(arguments, command)
            with self.output_to(None):
                return self._invoke(arguments, command)
        finally:
            self._exported = exported
            self._restore(self._shadowed.pop())

    def _assignment_status(self, command: syntax.Simple) -> Truth:
        """The status of bare assignments: their last `$(...)`'s, known only if its output is."""
        values = (self.state.scalar(each.name) or "" for each in command.assignments)
        runs_command = "$(" in command.span.text or "`" in command.span.text
        return undecided(command.span) if runs_command and not all(map(is_known, values)) else True

    def _shadow(self, name: str, scope: dict[str, Value | None]) -> None:
        scope.setdefault(name, self.state.values.get(name))

    def _restore(self, scope: Mapping[str, Value | None]) -> None:
        for name, value in scope.items():
            if value is None:
                self.state.values.pop(name, None)
            else:
                self.state.values[name] = value

    def _assign(self, assignment: Assignment) -> None:
        name, state = assignment.name, self.state
        if self._exports_all:
            self._exported.add(name)
        if isinstance(assignment.value, tuple):
            state.assign_array(name, self.expand.array(name, assignment.value, assignment.append))
            return
        text = self.expand.text(assignment.value)
        if assignment.index is None:
            state.assign(name, (state.scalar(name) or "") * assignment.append + text)
            return
        array, key = state.array(name), self.expand.key(name, assignment.index)
        before = array[key].text if assignment.append and key in array else ""
        state.assign_array(name, {**array, key: Argument(before + text)})

    def _declare(self, command: syntax.Simple, texts: list[str]) -> Truth:
        keyword = texts[0]
        flags = "".join(text for text in texts if text.startswith("-"))
        assignments = [word for word in command.words if isinstance(word, Assignment)]
        expanded = [text.partition("=") for text in texts[1:] if not text.startswith("-")]
        names = [each.name for each in assignments] + [name for name, _, _ in expanded]
        if keyword == "export" or "x" in flags:
            self._exported.update(names)
        if keyword not in ("export", "readonly") and "g" not in flags and self._shadowed:
            for name in names:
                self._shadow(name, self._shadowed[-1])
        for assignment in assignments:
            self._assign(assignment)
            if "i" in flags:
                expression = self.state.scalar(assignment.name) or ""
                self.state.assign(assignment.name, evaluate(expression, self.state))
        for name, equals, value in expanded:
            if equals:
                self.state.assign(name, value)
            elif keyword == "local":
                self.state.values[name] = ""
        return True

    def _invoke(self, arguments: list[Argument], command: syntax.Simple) -> Truth:
        directory = Path(without_marks(self.state.scalar("PWD") or ".", "?"))
        devices = self.state.scalar("CUDA_VISIBLE_DEVICES")
        call = self._current = Call(tuple(arguments), command, directory, devices, self._current)
        try:
            return self._follow(call)
        finally:
            self._current = call.caller

    def _follow(self, call: Call) -> Truth:
        arguments, command = list(call.arguments), call.command
        name, *texts = (argument.text for argument in arguments)
        if name in self.functions:
            self._shadow(POSITIONAL, self._shadowed[-1])
            self.state.assign_array(POSITIONAL, as_array(arguments[1:]))
            return self.until_jump("return", partial(self.run, self.functions[name]))
        if name in ("set", "shift"):
            return self._set_positional(name, arguments[1:])
        status = self._builtin(name, texts, command.span)
        if status is None:
            status = self._other_script(arguments, command.span)
        if status is not None:
            return status
        self.trace.calls.append(call)
        self._print(self._printed(name, texts, command.span))
        return name in ("echo", "pwd", "dirname", "basename") or undecided(command.span)

    def _builtin(self, name: str, texts: list[str], span: Span) -> Truth | None:
        match name:
            case "false":
                return False
            case "test" | "[":
                return self.test(texts[:-1] if name == "[" else texts, span)
            case "exit" if texts not in ([], ["0"]) and not self.in_doubt:
                # A usage check. What it wanted is named later, if the launch needs it.
                self.trace.notes.append(f"Read on past the `exit` in {span}.")
            case "exit" | "return" | "break" | "continue":
                status = texts[0] == "0" if texts and is_known(texts[0]) else undecided(span)
                raise JumpError(name, status if texts else True)
            case "eval":
                return self._include(SourceText(" ".join(texts), str(span)))
            case "cd" | "pushd":
                target = texts[-1] if texts else self.state.scalar("HOME") or ""
                path = str(Path(self.state.scalar("PWD") or "", target))
                self.state.values["PWD"] = os.path.normpath(path) if is_known(path) else path
            case "unset":
                self._restore(dict.fromkeys(texts))
            case "let":
                return [evaluate(text, self.state) for text in texts][-1:] != ["0"]
            case "getopts" if not self.state.array(POSITIONAL):
                return False
            case "read" | "mapfile" | "readarray" | "getopts" | "printf":
                return self._read_input(name, texts, span)
            case _ if name not in _SUCCEEDS:
                return None
        return True

    def _read_input(self, name: str, texts: list[str], span: Span) -> Truth | None:
        if name == "printf":
            if texts[:1] != ["-v"]:
                return None
            texts = texts[1:2]
        for variable in filter(NAME.fullmatch, texts):
            self.state.assign(variable, Unknown("", f"comes from `{name}` ({span})").mark)
        return undecided(span)

    def _set_positional(self, name: str, arguments: list[Argument]) -> Truth:
        texts = [argument.text for argument in arguments]
        if name == "shift":
            count = evaluate(texts[0], self.state) if texts else "1"
            elements = self.state.elements(POSITIONAL)
            if not count.isdigit() or int(count) > len(elements):
                return False
            self.state.assign_array(POSITIONAL, as_array(elements[int(count) :]))
        elif "--" in texts:
            self.state.assign_array(POSITIONAL, as_array(arguments[texts.index("--") + 1 :]))
        for text in texts:
            if name == "set" and re.fullmatch(r"[-+][a-z]+", text) and "a" in text:
                self._exports_all = text.startswith("-")
        return True

    def _other_script(self, arguments: list[Argument], span: Span) -> Truth | None:
        """Follows `source`, and `./x.sh`, `bash x.sh` or `bash -c` behind a wrapper."""
        texts = [argument.text for argument in arguments]
        if texts[0] in ("source", ".") and texts[1:]:
            return self._source(texts[1], span)
        shell_at = None
        for at, text in enumerate(texts if _WRAPPERS.fullmatch(Path(texts[0]).name) else texts[:1]):
            self.state.spend(COMMAND_WORK)
            if Path(text).name in _SHELLS:
                shell_at = at
            elif text.startswith("-") or text == "pipefail":
                continue
            elif shell_at is not None and re.fullmatch(r"-[a-z]*c", texts[at - 1]):
                return self._start(SourceText(text, str(span)), arguments[at + 2 :])
            elif (path := self._find(text)) and (shell_at is not None or _is_shell_script(path)):
                return self._start(path, arguments[at + 1 :])
            elif shell_at is not None or Path(text).name.startswith("python"):
                break
        return None

    def _source(self, name: str, span: Span) -> Truth:
        if _ACTIVATION.search(name):
            return True
        path = self._find(name)
        if path is None:
            shown = without_marks(name, "...")
            self.trace.notes.append(f"{shown} ({span}) is not here; what it sets was not read.")
            return True
        self._shadow("BASH_SOURCE", self._shadowed[-1])
        self.state.assign("BASH_SOURCE", str(path))
        return self.until_jump("return", partial(self._include, path))

    def _find(self, name: str) -> Path | None:
        """The file `name` in the working folder, else in the script's, where it may be started."""
        folders = Path(self.state.scalar("PWD") or ""), Path(self.state.scalar("0") or "").parent
        return next((folder / name for folder in folders if is_file(folder / name)), None)

    def _print(self, text: str) -> None:
        if OUTPUT in self.state.values:
            self.state.assign(OUTPUT, (self.state.scalar(OUTPUT) or "") + text)

    def _printed(self, name: str, texts: list[str], span: Span) -> str:
        """The output of the few programs that only rearrange their arguments."""
        if name == "echo" and not "".join(texts).startswith("-"):
            return " ".join(texts) + "\n"
        if name == "pwd":
            return f"{self.state.scalar('PWD')}\n"
        operands = [text for text in texts if text != "--"]
        if name == "dirname" and len(operands) == 1 and is_known(operands[0]):
            return f"{Path(operands[0]).parent}\n"
        if name == "basename" and len(operands) == 1 and is_known(operands[0]):
            return f"{Path(operands[0]).name}\n"
        if name == "expr" and all(re.fullmatch(r"[1-9]\d*|[-+*/%()0]", text) for text in texts):
            return evaluate(" ".join(texts), self.state) + "\n"
        return Unknown("", f"comes from running `{without_marks(name, '...')[:40]}` ({span})").mark
