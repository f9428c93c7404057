"""Tokenising in other processes, without torch: importing it is most of transformers' start."""

import atexit
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import Any, TypeVar

from vramplan.core import InputError, RunError
from vramplan.devices.interpreter import Interpreter

Item = TypeVar("Item")
Result = TypeVar("Result")

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}
_STDERR = 2  # Its descriptor. What libraries print must not get among the results on stdout.

_idle: dict[bool, Interpreter] = {}
"""A helper for each `with_torch`, kept with its tokenizer loaded for the command's next step."""


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, *, with_torch: bool
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, computed up to `workers` items ahead of the consumer.

    Helpers start as items need them, so a small input uses one.
    """
    if find_spec("transformers") is None:
        raise InputError(
            "Tokenising needs transformers, which is not installed. To plan without it, leave out "
            "--data and give the lengths with --set."
        )
    helpers: list[Interpreter] = []
    pending: deque[tuple[Interpreter, Item]] = deque()
    try:
        for item in items:
            if len(helpers) < workers:
                helper, finished = _idle_or_new(with_torch), []
                helpers.append(helper)
            else:
                helper, earlier = pending.popleft()
                finished = [(earlier, _receive(helper))]
            helper.send(function, item)
            pending.append((helper, item))
            yield from finished
        finished = [(item, _receive(helper)) for helper, item in pending]
        if helpers and with_torch not in _idle:
            _idle[with_torch] = helpers.pop()
    finally:
        for helper in helpers:
            helper.stop()
    yield from finished


def _idle_or_new(with_torch: bool) -> Interpreter:
    helper = _idle.pop(with_torch, None)
    if helper is None or helper.poll() is not None:
        helper = Interpreter(None if with_torch else _hide_torch, env=_ENVIRONMENT, stdout=_STDERR)
        atexit.register(helper.stop)
    return helper


def _hide_torch() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]


def _receive(helper: Interpreter) -> Any:
    try:
        return helper.receive()
    except EOFError:
        raise RunError(
            f"a tokenising process ended with status {helper.wait()}; "
            "if the machine ran out of memory, lower --num-workers"
        ) from None
