"""The progress bar; where stderr is no terminal, a line now and then."""

import logging
import time
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vramplan.core import format_mib
from vramplan.runner.dispatch import Tally
from vramplan.runner.pool import Pool

logger = logging.getLogger(__name__)

REDRAW_SECONDS = 0.25  # These three are chosen for the eye.
LINE_SECONDS = 30.0
BAR_CELLS = 24


class Progress:
    """A run's display. Rates leave out loading, and rows that an earlier invocation finished."""

    def __init__(self, tally: Tally, rows: int, pool: Pool) -> None:
        self._tally, self._rows, self._pool = tally, rows, pool
        self._rows_to_do = tally.rows_left
        self._started = self._shown = time.monotonic()
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = None
        if console.is_interactive or console.is_jupyter:
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)

    def __enter__(self) -> "Progress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._show()
        if self._live:
            self._live.stop()

    def tick(self) -> None:
        now = time.monotonic()
        if self._tally.is_loading:
            self._started = now
        if now - self._shown >= (REDRAW_SECONDS if self._live else LINE_SECONDS):
            self._shown = now
            self._show()

    def _show(self) -> None:
        levels = zip(self._pool.device_names, self._pool.memory.current_mib, strict=True)
        memory = ", ".join(f"{name} {format_mib(mib)}" for name, mib in levels)
        if self._live is None:
            logger.info("%s; %s", self._status(), memory)
            return
        line = Table.grid(padding=(0, 1))
        done = self._rows - self._tally.rows_left
        line.add_row(ProgressBar(self._rows, done, width=BAR_CELLS), Text(self._status()))
        self._live.update(Group(line, Text(memory, style="dim")), refresh=True)

    def _status(self) -> str:
        tally = self._tally
        rows = f"{self._rows - tally.rows_left:,}/{self._rows:,} rows"
        if tally.is_loading:
            return f"{rows}, loading the model"
        seconds = time.monotonic() - self._started
        tokens = tally.generated_tokens if tally.job.kind == "generate" else tally.model_tokens
        done = self._rows_to_do - tally.rows_left
        left = timedelta(seconds=round(seconds * tally.rows_left / done)) if done else "-:--:--"
        return f"{rows}, {tokens / seconds:,.0f} tokens/s, {left} left"
