"""Tokenising in other processes.

A helper is a fresh interpreter that runs this module, not a `multiprocessing` child: those
import the caller's main script again, which an unguarded script or a notebook cannot allow.
It also keeps torch out, which transformers would otherwise spend most of its start importing.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from vramplan.core.errors import InputError, RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


class _Helper:
    """Takes one call at a time, so neither side can block the other on a full pipe."""

    def __init__(self, *, with_torch: bool) -> None:
        self.with_torch = with_torch
        self.busy = False
        # Its own session keeps Ctrl-C from it; it ends when its input closes, as on any exit.
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT},
            start_new_session=True,
        )
        self._write(with_torch)

    def _write(self, message: Any) -> None:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):  # `receive` reports it.
            self.process.stdin.write(pickle.dumps(message))
            self.process.stdin.flush()

    def send(self, function: Callable[[Any], Any], item: Any) -> None:
        self.busy = True
        self._write((function, item))

    def receive(self) -> Any:
        assert self.process.stdout is not None
        try:
            result = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise RunError(
                f"a tokenising process ended with status {self.process.wait()}; "
                "if the machine ran out of memory, lower --num-workers"
            ) from None
        self.busy = False
        if isinstance(result, InputError):
            raise result
        return result

    def stop(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            pass


_idle: deque[_Helper] = deque()
"""One helper stays for the next step of the same command, with its tokenizer loaded."""


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


@contextmanager
def _borrow(*, with_torch: bool) -> Iterator[_Helper]:
    helper = None
    with suppress(IndexError):
        helper = _idle.pop()
    if helper and (helper.with_torch != with_torch or helper.process.poll() is not None):
        helper.stop()
        helper = None
    helper = helper or _Helper(with_torch=with_torch)
    try:
        yield helper
    finally:
        if helper.busy or _idle:
            helper.stop()
        else:
            _idle.append(helper)


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, *, with_torch: bool
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, computed up to `workers` items ahead of the consumer.

    Helpers start as items need them, so a small input uses one.
    """
    pending: deque[tuple[_Helper, Item]] = deque()
    with ExitStack() as stack:
        for item in items:
            if len(pending) < workers:
                helper, finished = stack.enter_context(_borrow(with_torch=with_torch)), []
            else:
                helper, earlier = pending.popleft()
                finished = [(earlier, helper.receive())]
            helper.send(function, item)
            pending.append((helper, item))
            yield from finished
        finished = [(item, helper.receive()) for helper, item in pending]
    yield from finished


def serve() -> None:
    """The helper's side."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get among the replies.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        if not pickle.load(requests):
            sys.modules["torch"] = None  # type: ignore[assignment]
        while True:
            function, item = pickle.load(requests)
            try:
                result = function(item)
            except InputError as error:
                result = error
            replies.write(pickle.dumps(result))
            replies.flush()
    os._exit(0)
