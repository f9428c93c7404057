"""One run of a built-in job: from its input, through workers and the journal, to its output."""

import dataclasses
import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from vramplan.core import InputError, Job, RunError, guard
from vramplan.core.work import Completions, Request, RowError
from vramplan.inputs import Row, encode_rows, open_inputs
from vramplan.inputs.doubts import Doubts
from vramplan.runner.dispatch import Dispatcher, Tally
from vramplan.runner.identity import run_identity
from vramplan.runner.journal import Journal
from vramplan.runner.outputs import output_for
from vramplan.runner.pool import Pool
from vramplan.runner.progress import Progress

logger = logging.getLogger(__name__)

SHOWN_ERRORS = 3  # Chosen. The output has them all.
# A tokenising process takes two seconds to start, and keeps up with several GPUs.
_ROWS_FOR_EACH_TOKENISER = 10_000  # This and the next are estimates from that.
_WORKERS_FOR_EACH_TOKENISER = 2


@dataclasses.dataclass
class Written:
    """What an output holds."""

    failed: int = 0
    completions: int = 0
    truncated: int = 0
    generated_tokens: int = 0


class BatchRun:
    """One run. Making it checks the input and locks the output, before anything slow happens.

    Rows are numbered through the input and then through the eval set.
    """

    def __init__(self, job: Job, data: Path, out: Path, *, overwrite: bool) -> None:
        self._named = open_inputs(job, data)
        self.tables = list(self._named.values())
        self._doubts = Doubts()
        self._overwrite = overwrite
        self.output = output_for(job, out)
        with guard.one_command():  # From Python too.
            for file in chain.from_iterable(table.files for table in self.tables):
                guard.will_read(file.path)
            guard.will_load(job.model, job.settings.adapter)
            self.output.check(overwrite)
        self._journal = Journal(self.output.journal_path)

    def __enter__(self) -> "BatchRun":
        return self

    def __exit__(self, *details: object) -> None:
        self._journal.__exit__(*details)

    @property
    def rows(self) -> int:
        return sum(table.count() for table in self.tables)

    def with_its_engine(self, job: Job) -> Job:
        """The job with the engine of the run that it would resume, unless it names its own."""
        begun = self._journal.unfinished_run()
        if job.applies("engine") and begun.get("job") == job.kind:
            return job.unless_given({"engine": job.tool.variant(begun)})
        return job

    def resume(self, job: Job) -> int:
        """Take over what an earlier invocation finished, and return the number of rows left."""
        self._journal.begin(run_identity(job, self._named), self.rows, overwrite=self._overwrite)
        if done := self._journal.resumed_rows:
            logger.info("Resuming: %s of %s rows are done.", f"{done:,}", f"{self.rows:,}")
        return self.rows - done

    def compute(self, pool: Pool, tally: Tally) -> None:
        dispatcher = Dispatcher(pool, tally, self._journal.append)
        try:
            with Progress(tally, self.rows, pool) as progress:
                dispatcher.run(self._requests(tally, len(pool.device_names)), progress.tick)
        except KeyboardInterrupt:
            logger.info(
                "Finished rows are kept in %s; the same command resumes.", self._journal.path
            )
            raise
        self._doubts.sum_up("rows")

    def write(self, job: Job) -> Written:
        self._refuse_changed_input()
        try:
            self.output.write(job, self.tables, self._journal)
        except InputError as error:
            raise RunError(f"{error} Every row is kept: mend that, then run it again.") from error
        self._journal.discard()
        written = Written()
        for result in self._journal.results(range(self.rows)):
            if isinstance(result, Completions):
                written.generated_tokens += sum(result.token_counts)
                written.completions += len(result.texts)
                written.truncated += result.finish_reasons.count("length")
            elif isinstance(result, RowError):
                written.failed += 1
                if written.failed <= SHOWN_ERRORS:
                    logger.warning("%s failed: %s", self._place(result.row), result.message)
        if written.truncated:
            logger.warning(
                "%s of %s completions were cut off at their cap; --max-new-tokens raises it.",
                *(f"{written.truncated:,}", f"{written.completions:,}"),
            )
        return written

    def _requests(self, tally: Tally, devices: int) -> Iterator[Request | RowError]:
        tokenisers = tally.job.settings.num_workers
        if tokenisers is None and tally.rows_left >= _ROWS_FOR_EACH_TOKENISER:
            by_size = tally.rows_left // _ROWS_FOR_EACH_TOKENISER
            tokenisers = max(1, min(by_size, devices // _WORKERS_FOR_EACH_TOKENISER))
        for _, request in encode_rows(tally.job, self._rows_to_do(), tokenisers):
            if not isinstance(request, RowError):
                for doubt in self._doubts.are_new(request.doubts):
                    logger.warning("%s: %s.", self._place(request.row), doubt)
            yield request

    def _rows_to_do(self) -> Iterator[Row]:
        rows = chain.from_iterable(islice(table, table.count()) for table in self.tables)
        for number, row in enumerate(rows):
            if not self._journal.has(number):
                yield row if row.index == number else dataclasses.replace(row, index=number)

    def _place(self, row: int) -> str:
        for table in self.tables:
            if row < table.count():
                break
            row -= table.count()
        return f"Row {row + 1:,} of {table.name}"

    def _refuse_changed_input(self) -> None:
        """Refuse an input that changed: the output takes its fields from a second reading."""
        for table in self.tables:
            if table.has_changed():
                raise RunError(
                    f"{table.name} changed during the run, so results may not match its rows. "
                    "Run it again with --overwrite."
                )
