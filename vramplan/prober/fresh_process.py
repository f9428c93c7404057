"""Calling one of our own functions in a fresh, supervised interpreter."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from vramplan.core.errors import VramplanError
from vramplan.devices import Monitor
from vramplan.prober.budget import Budget
from vramplan.prober.ending import Ending
from vramplan.prober.supervision import supervise

T = TypeVar("T")

# With the parent's import path. A `multiprocessing` child would run the caller's script again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import answer; answer()"
_ANSWERED = "vramplan: answered"


def call(
    function: Callable[[], T],
    env: Mapping[str, str],
    monitor: Monitor,
    budget: Budget,
    scratch: Path,
) -> tuple[Ending, T | None]:
    """The result is None where the process did not get that far. Bad input is raised here."""
    mailbox = scratch / "call.pickle"
    mailbox.write_bytes(pickle.dumps(function))
    command = [sys.executable, "-c", _PROGRAM, str(mailbox), *map(os.path.abspath, sys.path)]
    ending = supervise(command, env, monitor, budget, scratch / "log", _ANSWERED.__eq__)
    result = pickle.loads(mailbox.read_bytes()) if ending.log.ready else None
    if isinstance(result, VramplanError):
        raise result
    return ending, result


def answer() -> None:
    """The child. It waits to be stopped, so that the parent can read its high-water mark."""
    mailbox = Path(sys.argv[1])
    try:
        result = pickle.loads(mailbox.read_bytes())()
    except VramplanError as error:
        result = error
    mailbox.write_bytes(pickle.dumps(result))
    sys.stdout.write(f"\n{_ANSWERED}\n")
    signal.pause()
