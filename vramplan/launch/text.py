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
