"""One answer for all the processes of a launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def from_first_rank(work: Callable[[], Any]) -> Any:
    """What `work` returns or raises in rank 0, the only one that does it. Every rank must call."""
    from torch import distributed

    if not (distributed.is_available() and distributed.is_initialized()):
        return work()
    outcome: list[Any] = [None, None]
    if distributed.get_rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
