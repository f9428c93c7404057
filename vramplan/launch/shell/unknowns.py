"""Values that cannot be known without running the script.

An unknown travels inside a string as a mark, so it survives quoting, joining and splitting, and
matters only if it reaches a setting that matters. Marks are fenced by NUL, which no shell string
can hold, and are hexadecimal inside, so that they have no blanks, `=` or pattern characters.
"""

import re
from dataclasses import dataclass

_MARK = re.compile("\0([0-9a-f]*)g([0-9a-f]*)\0")
NOT_SET = "is not set"


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be known: the variable that would supply it, and the reason."""

    variable: str
    """The name that the user can give with --env; empty until the value is assigned."""
    why: str

    @property
    def mark(self) -> str:
        return f"\0{self.variable.encode().hex()}g{ascii(self.why)[1:-1].encode().hex()}\0"

    def __str__(self) -> str:
        if not self.variable:
            return f"it {self.why}"
        return f"${self.variable} {self.why} (give it with --env {self.variable}=VALUE)"


def is_known(text: str) -> bool:
    return "\0" not in text


def first_unknown(text: str) -> Unknown:
    found = _MARK.search(text)
    if not found:
        return Unknown("", "cannot be worked out")
    return Unknown(bytes.fromhex(found[1]).decode(), bytes.fromhex(found[2]).decode())


def is_unset(text: str) -> bool:
    """Whether `text` is only a variable that nothing sets."""
    return not without_marks(text) and first_unknown(text).why == NOT_SET


def first_mark(text: str) -> str:
    found = _MARK.search(text)
    return found[0] if found else first_unknown(text).mark


def named(text: str, variable: str) -> str:
    """Attributes the unknowns that have no name yet to `variable`."""
    return _MARK.sub(lambda found: f"\0{found[1] or variable.encode().hex()}g{found[2]}\0", text)


def without_marks(text: str, placeholder: str = "") -> str:
    return _MARK.sub(placeholder, text)
