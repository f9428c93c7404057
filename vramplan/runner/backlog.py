"""The one queue that every worker takes rows from."""

import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from vramplan.core.work import Request, RowError

READ_AHEAD_ROWS = 1024  # Chosen. It bounds the memory of rows that are tokenised ahead.
# One death says little about the rows that a worker held. After two, each row runs on its own,
# so that a third has a single suspect.
DEATHS_BEFORE_ISOLATION = 2


class Backlog:
    """The rows to do, read ahead in a thread, so that tokenising never holds up a worker.

    `on_error` gets the rows that fail without a result from a worker, in the caller's thread.
    """

    def __init__(
        self, source: Iterator[Request | RowError], on_error: Callable[[RowError], None]
    ) -> None:
        self._on_error = on_error
        self._fresh: queue.Queue[Request | RowError | Exception] = queue.Queue(READ_AHEAD_ROWS)
        self._returned: deque[Request] = deque()
        self._isolated: deque[Request] = deque()
        self._deaths: Counter[int] = Counter()
        self._is_closed = False
        self._reader = threading.Thread(target=self._read, args=(source,), daemon=True)
        self._reader.start()

    @property
    def is_exhausted(self) -> bool:
        is_read = not self._reader.is_alive() and self._fresh.empty()
        return is_read and not self._returned and not self._isolated

    def take(self, count: int, held: Iterable[int]) -> list[Request]:
        """Up to `count` rows that are ready now, for a worker that still has the rows `held`."""
        first_held = next(iter(held), None)
        if first_held is None and self._isolated:
            return [self._isolated.popleft()]
        if first_held is not None and self._deaths[first_held] >= DEATHS_BEFORE_ISOLATION:
            return []
        taken = [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        while len(taken) < count and not self._fresh.empty():
            item = self._fresh.get()
            if isinstance(item, Exception):
                raise item
            if isinstance(item, RowError):
                self._on_error(item)
            else:
                taken.append(item)
        return taken

    def give_back(self, requests: Iterable[Request], *, suspected_of: str | None) -> None:
        """Take a dead worker's rows; `suspected_of` is the death, if they may have caused it."""
        for request in requests:
            self._deaths[request.row] += suspected_of is not None
            deaths = self._deaths[request.row]
            if deaths > DEATHS_BEFORE_ISOLATION:
                message = f"this row stops a worker, even on its own: {suspected_of}"
                self._on_error(RowError(request.row, message))
            elif deaths == DEATHS_BEFORE_ISOLATION:
                self._isolated.append(request)
            else:
                self._returned.append(request)

    def close(self) -> None:
        self._is_closed = True
        while not self._fresh.empty():  # Frees a reader that waits for room.
            self._fresh.get()

    def _read(self, source: Iterator[Request | RowError]) -> None:
        try:
            for item in source:
                self._fresh.put(item)
                if self._is_closed:
                    return
        except Exception as error:
            self._fresh.put(error)
