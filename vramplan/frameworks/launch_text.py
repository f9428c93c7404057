"""Commands as text to paste."""

import shlex
from collections.abc import Sequence


def shell_text(head: Sequence[str], arguments: Sequence[str]) -> str:
    """The command with one argument a line; a value stays on the line of its `--flag`."""
    lines = [shlex.join(head)]
    previous = ""
    for argument in arguments:
        follows_flag = previous.startswith("--") and "=" not in previous
        if follows_flag and not argument.startswith("--"):
            lines[-1] += f" {shlex.quote(argument)}"
        else:
            lines.append(shlex.quote(argument))
        previous = argument
    return " \\\n    ".join(lines)


def flag_arguments(key: str, value: object, framework: str) -> list[str]:
    """vLLM spells flags with dashes and negates them with `--no-`; TRL takes `--flag false`."""
    if framework != "vllm":
        items = value if isinstance(value, list | tuple) else [value]
        return [f"--{key}", *(str(i).lower() if isinstance(i, bool) else str(i) for i in items)]
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", str(value)]
