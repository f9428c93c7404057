"""The errors that users see. Each carries the exit status of the command line."""

import difflib
from collections.abc import Iterable


class VramplanError(Exception):
    """A failure whose message names its cause and the way out."""

    exit_status = 1


class InputError(VramplanError, ValueError):
    """Bad input or usage."""

    exit_status = 2


class DoesNotFitError(VramplanError):
    """The job cannot run in the memory given."""


class RunError(VramplanError):
    """A trial or a run started and could not finish."""


class CannotJudgeError(VramplanError):
    """A back end or version that is not modelled."""

    exit_status = 3


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing where no known word is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(by_lower_case[name] for name in close)}?" if close else ""
