"""Lists the programs that a script would start, with their arguments."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vramplan.core import InputError
from vramplan.core.files import is_file, read_text
from vramplan.launch.shell import syntax
from vramplan.launch.shell.arithmetic import evaluate
from vramplan.launch.shell.conditions import Truth, decide
from vramplan.launch.shell.flow import Flow, JumpError, undecided
from vramplan.launch.shell.parser import DECLARATIONS, parse
from vramplan.launch.shell.state import COMMAND_WORK, OUTPUT, POSITIONAL, Argument, ShellState
from vramplan.launch.shell.syntax import Assignment, SourceText, Span
from vramplan.launch.shell.unknowns import Unknown, is_known, without_marks
from vramplan.launch.shell.words import NAME

MAX_SCRIPT_BYTES = 256 * 1024
_SHELLS = ("bash", "sh", "zsh", "dash")
_WRAPPERS = re.compile(
    "|".join(_SHELLS) + "|exec|env|nohup|time|timeout|nice|stdbuf|setsid|numactl|taskset|srun|"
    "sbatch|salloc|mpirun|ray|uv|docker|podman|apptainer|singularity"
)
_SUCCEEDS = (":", "true", "mkdir", "module", "conda", "ulimit", "sleep", "trap", "shopt", "wait")
_EXPORT_ALL = re.compile(r"[-+][b-z]*a[a-z]*")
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
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Those that the program inherits."""

    @property
    def texts(self) -> list[str]:
        return [argument.text for argument in self.arguments]

    @property
    def devices(self) -> set[str]:
        """The entries of CUDA_VISIBLE_DEVICES; none where the script does not choose them."""
        return set(filter(None, (self.visible_devices or "").split(",")))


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
        tracer.child_shell(source.name, parse(source), [])
    except RecursionError:
        raise InputError(f"{source.name} nests or recurses too deeply; simplify it.") from None
    except JumpError as jump:
        raise InputError(f"{source.name} has a `{jump.keyword}` outside any loop.") from None
    return tracer.trace


class _Tracer(Flow):
    """Follows simple commands (builtins, functions, other scripts) and records the rest."""

    def __init__(self, state: ShellState) -> None:
        super().__init__(state)
        self.trace = Trace()
        self._exported = {*state.given, OUTPUT}
        self._exports_all = False
        self._current: Call | None = None

    def child_shell(self, name: str, body: syntax.Block, arguments: Sequence[Argument]) -> Truth:
        def start() -> Truth:
            values = self.state.values
            inherited = {each: values[each] for each in self._exported if each in values}
            self.state.values = {**inherited, "0": name, "BASH_SOURCE": name}
            self.state.assign_list(POSITIONAL, arguments)
            return self.until_jump("return", partial(self.run, body))

        # A copy, which `simple` drops when the command ends.
        self._exported = set(self._exported)
        return self.in_subshell(start)

    def _parsed(self, script: SourceText | Path) -> syntax.Block | None:
        """Another script's tree; None, with a note, if it is refused.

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
        return body

    def simple(self, command: syntax.Simple) -> Truth:
        self.state.spend(COMMAND_WORK // 2)
        arguments = self.expand.arguments(command.words)
        if not arguments:
            return self._bare_assignments(command)
        if arguments[0].text in DECLARATIONS:
            return self._declare(command, *(argument.text for argument in arguments))
        exported, caller = self._exported, self._current
        self.state.scopes.append({})
        try:
            for assignment in command.assignments:
                self.state.make_local(assignment.name)
                self._assign(assignment)
                self._exported = self._exported | {assignment.name}
            directory = Path(without_marks(self.state.scalar("PWD") or ".", "?"))
            devices = self.state.scalar("CUDA_VISIBLE_DEVICES")
            self.state.spend(len(self._exported))
            variables = {name: self.state.text(name) for name in self._exported}
            self._current = Call(tuple(arguments), command, directory, devices, caller, variables)
            with self.output_to(None) if command.redirects_output else nullcontext():
                return self._follow(self._current)
        finally:
            self._exported, self._current = exported, caller
            self.state.restore(self.state.scopes.pop())

    def _bare_assignments(self, command: syntax.Simple) -> Truth:
        """Their status is that of their last `$(...)`, and is known only if its output is."""
        for assignment in command.assignments:
            self._assign(assignment)
        values = (self.state.text(each.name) for each in command.assignments)
        runs_command = "$(" in command.span.text or "`" in command.span.text
        return undecided(command.span) if runs_command and not all(map(is_known, values)) else True

    def _assign(self, assignment: Assignment) -> None:
        name, state = assignment.name, self.state
        if self._exports_all:
            self._exported.add(name)
        if isinstance(assignment.value, tuple):
            state.assign_array(name, self.expand.array(name, assignment.value, assignment.append))
            return
        text = self.expand.text(assignment.value)
        if assignment.index is None:
            state.assign(name, state.text(name) * assignment.append + text)
            return
        array, key = state.array(name), self.expand.key(name, assignment.index)
        before = array[key].text if assignment.append and key in array else ""
        state.assign_array(name, {**array, key: Argument(before + text)})

    def _declare(self, command: syntax.Simple, keyword: str, *texts: str) -> Truth:
        flags = "".join(text for text in texts if text.startswith("-"))
        expanded = [text.partition("=") for text in texts if not text.startswith("-")]
        names = [each.name for each in command.assignments] + [name for name, _, _ in expanded]
        if keyword == "export" or "x" in flags:
            self._exported.update(names)
        if keyword not in ("export", "readonly") and "g" not in flags:
            self.state.make_local(*names)
        for assignment in command.assignments:
            self._assign(assignment)
            if "i" in flags:
                expression = self.state.text(assignment.name)
                self.state.assign(assignment.name, evaluate(expression, self.state))
        for name, equals, value in expanded:
            if equals:
                self.state.assign(name, value)
            elif keyword == "local":
                self.state.values[name] = ""
        return True

    def _follow(self, call: Call) -> Truth:
        texts, span = call.texts, call.command.span
        if texts[0] in self.functions:
            self.state.make_local(POSITIONAL)
            self.state.assign_list(POSITIONAL, call.arguments[1:])
            return self.until_jump("return", partial(self.run, self.functions[texts[0]]))
        for follow in (self._builtin, self._other_script):
            if (status := follow(call)) is not None:
                return status
        self.trace.calls.append(call)
        printed = self._printed(texts, span)
        if OUTPUT in self.state.values:
            self.state.assign(OUTPUT, self.state.text(OUTPUT) + printed)
        return texts[0] in ("echo", "pwd", "dirname", "basename") or undecided(span)

    def _builtin(self, call: Call) -> Truth | None:
        state, texts, span = self.state, call.texts, call.command.span
        name, *rest = texts
        match texts:
            case ["false", *_] | ["npu-smi", *_] | [_, "-c", "import torch_npu"]:
                # No card that is planned for is an Ascend NPU.
                return False
            case ["command", "-v", "npu-smi"] | ["which", "npu-smi"]:
                return False
            case ["test" | "[", *_]:
                operands = rest[:-1] if name == "[" else rest
                literals = [(text, glob.escape(text)) for text in operands]
                return decide(literals, state, undecided(span))
            case ["exit", *_] if rest not in ([], ["0"]) and not self.in_doubt:
                # A usage check. What it wanted is named later, if the launch needs it.
                self.trace.notes.append(f"Read on past the `exit` in {span}.")
            case ["exit" | "return" | "break" | "continue", *_]:
                code = rest[0] if rest else "0"
                raise JumpError(name, code == "0" if is_known(code) else undecided(span))
            case ["eval", *_]:
                return self.run(self._parsed(SourceText(" ".join(rest), str(span))) or True)
            case ["source" | ".", script, *_]:
                return bool(_ACTIVATION.search(script)) or self._source(script, span)
            case ["cd" | "pushd", *_]:
                path = str(Path(state.text("PWD"), rest[-1] if rest else state.text("HOME")))
                state.values["PWD"] = os.path.normpath(path) if is_known(path) else path
            case ["unset", *_]:
                state.restore(dict.fromkeys(rest))
            case ["let", *_]:
                return [evaluate(text, state) for text in rest][-1:] != ["0"]
            case ["shift", *_]:
                count = evaluate(rest[0], state) if rest else "1"
                elements = state.elements(POSITIONAL)
                if not count.isdigit() or int(count) > len(elements):
                    return False
                state.assign_list(POSITIONAL, elements[int(count) :])
            case ["set", *_]:
                if "--" in texts:
                    state.assign_list(POSITIONAL, call.arguments[texts.index("--") + 1 :])
                for option in filter(_EXPORT_ALL.fullmatch, rest):
                    self._exports_all = option.startswith("-")
            case ["getopts", *_] if not state.array(POSITIONAL):
                return False
            case ["read" | "mapfile" | "readarray" | "getopts", *_] | ["printf", "-v", *_]:
                for variable in filter(NAME.fullmatch, rest[1:2] if name == "printf" else rest):
                    state.assign(variable, Unknown("", f"comes from `{name}` ({span})").mark)
                return undecided(span)
            case _ if name not in _SUCCEEDS:
                return None
        return True

    def _other_script(self, call: Call) -> Truth | None:
        """Follows `./x.sh`, `bash x.sh` or `bash -c`, also behind a wrapper."""
        texts, span, is_shell = call.texts, call.command.span, False
        for at, text in enumerate(texts if _WRAPPERS.fullmatch(Path(texts[0]).name) else texts[:1]):
            self.state.spend(COMMAND_WORK)
            if Path(text).name in _SHELLS:
                is_shell = True
            elif text.startswith("-") or text == "pipefail":
                continue
            elif is_shell and re.fullmatch(r"-[a-z]*c", texts[at - 1]):
                body = self._parsed(SourceText(text, str(span)))
                return self.child_shell(str(span), body, call.arguments[at + 2 :]) if body else None
            elif (path := self._find(text)) and (is_shell or _is_shell_script(path)):
                body = self._parsed(path)
                return self.child_shell(str(path), body, call.arguments[at + 1 :]) if body else None
            elif is_shell or Path(text).name.startswith("python"):
                break
        return None

    def _source(self, name: str, span: Span) -> Truth:
        path = self._find(name)
        if path is None:
            shown = without_marks(name, "...")
            self.trace.notes.append(f"{shown} ({span}) is not here; what it sets was not read.")
            return True
        self.state.make_local("BASH_SOURCE")
        self.state.assign("BASH_SOURCE", str(path))
        return self.until_jump("return", partial(self.run, self._parsed(path) or True))

    def _find(self, name: str) -> Path | None:
        """The file `name` in the working folder, else in the script's, where it may be started."""
        folders = Path(self.state.text("PWD")), Path(self.state.text("0")).parent
        return next((folder / name for folder in folders if is_file(folder / name)), None)

    def _printed(self, texts: list[str], span: Span) -> str:
        """The output of the few programs that only rearrange their arguments."""
        match texts:
            case ["echo", *rest] if not "".join(rest).startswith("-"):
                return " ".join(rest) + "\n"
            case ["pwd", *_]:
                return f"{self.state.scalar('PWD')}\n"
            case ["dirname", path] | ["dirname", "--", path] if is_known(path):
                return f"{Path(path).parent}\n"
            case ["basename", path] | ["basename", "--", path] if is_known(path):
                return f"{Path(path).name}\n"
            case ["expr", *rest] if all(re.fullmatch(r"[1-9]\d*|[-+*/%()0]", x) for x in rest):
                return evaluate(" ".join(rest), self.state) + "\n"
        name = without_marks(texts[0], "...")[:40]
        return Unknown("", f"comes from running `{name}` ({span})").mark
