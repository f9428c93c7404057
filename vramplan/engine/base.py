"""What the engines do alike: the queue of rows, the fallback, and surviving out of memory."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from vramplan.core import DoesNotFitError, Job
from vramplan.core.work import Request, Result, RowError
from vramplan.engine.backend import computing, is_out_of_memory
from vramplan.engine.model import Model
from vramplan.engine.threads import Threads
from vramplan.frameworks.builtin.layout import smaller

logger = logging.getLogger(__name__)

# A context is kept only while a queued row has it, so even a small batch queues this many.
LOOK_AHEAD_ROWS = 8  # Chosen, not measured.
NOT_FINITE = "the model gave a value that is not finite; in float16, try bfloat16 or float32"


class TorchEngine(ABC):
    """A model at work on rows, in any order. Submit up to `wants()`, and `step()` until `idle`.

    job:    the settings in force, which are smaller than the plan's after running out of memory.
    notes:  what the user should know, such as a fallback; it only grows.
    """

    def __init__(self, job: Job, model: Model) -> None:
        self.job = job
        self.model_tokens = 0
        self.generated_tokens = 0
        self.notes: list[str] = []
        self.has_shrunk = False
        # Sampled text hides TF32's rounding. Greedy text and log-probs must equal plain fp32's.
        self._allows_tf32 = job.kind == "generate" and job.settings.temperature > 0
        self._planned_job = job
        self._model = model
        self._threads = Threads(model.device)
        self._unfinished: dict[int, Any] = {}
        self._plain: deque[Any] = deque()
        self._results: list[Result] = []
        self._suspects: set[int] = set()
        self._is_tainted = False
        self._start()
        if not model.packed_tokens:
            self._note_fallback()

    @property
    def idle(self) -> bool:
        return not (self._unfinished or self._results)

    def wants(self) -> int:
        """How many more rows would keep it busy until it is next fed."""
        return max(0, self._rows_to_hold() - len(self._unfinished))

    def submit(self, request: Request) -> None:
        if problem := self._problem(request):
            self._results.append(RowError(request.row, problem))
        else:
            self._unfinished[request.row] = request
            self._route(request)

    def step(self) -> list[Result]:
        """Do a little work, and return the rows that it finished."""
        if self._unfinished and not self._try_step():
            self._shrink()
        if self._is_tainted:
            self._restart(self.job)
        results, self._results = self._results, []
        return results

    def stress(self, requests: Sequence[Request]) -> None:
        """While idle, reach the highest memory that rows like these can. Raises if it runs out."""
        usable = [request for request in requests if not self._problem(request)]
        if usable:
            with computing(self._allows_tf32):
                self._stress(max(usable, key=self._length))

    def _try_step(self) -> bool:
        """Whether a step fitted. It is apart from `_shrink`, so the error frees its tensors."""
        try:
            with computing(self._allows_tf32), self._threads.fitted():
                if self._plain:
                    self._plain_step()
                else:
                    self._packed_step()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _shrink(self) -> None:
        if job := smaller(self.job):
            self.has_shrunk = True
            changes = (f"{k}={v}" for k, v in job.given.items() if self.job.given.get(k) != v)
            self._note(f"Out of memory; going on with {', '.join(changes)}.")
        else:
            longest = max(self._unfinished.values(), key=self._length)
            if self._length(longest) <= self._planned_length():
                raise DoesNotFitError(
                    "Out of memory even with one row at a time. Free the device, split the model "
                    "over more GPUs (devices_per_replica), or lower the lengths."
                )
            self._finish(RowError(longest.row, "the row is too long for this device's memory"))
        self._restart(job or self._planned_job)

    def _restart(self, job: Job) -> None:
        """Begin the unfinished rows again, with other sizes. Their results do not change."""
        self.job, self._is_tainted = job, False
        self._plain.clear()
        self._start()
        torch.cuda.empty_cache()
        for request in self._unfinished.values():
            self._route(request)

    def _route(self, request: Request) -> None:
        if request.row in self._suspects:
            self._plain.append(request)
        elif self._is_packed(request):
            self._enqueue(request)
        else:
            self._note_fallback()
            self._plain.append(request)

    def _is_packed(self, request: Request) -> bool:
        return self._length(request) <= self._model.packed_tokens

    def _finish(self, result: Result) -> None:
        del self._unfinished[result.row]
        self._suspects.discard(result.row)
        self._results.append(result)

    def _was_not_finite(self, row: int, *, packed: bool) -> None:
        """Fail the row if that is its own doing.

        A weight of 0 on another row's NaN is NaN. So the cache is made anew, and the row tries
        the plain path, where rows do not meet.
        """
        if packed:
            self._suspects.add(row)
            self._is_tainted = True
        elif row in self._unfinished:
            self._finish(RowError(row, NOT_FINITE))

    def _token_problem(self, token_ids: list[int], most_tokens: float) -> str | None:
        if not token_ids:
            return "the row has no tokens"
        if len(token_ids) > most_tokens:
            return f"the row has {len(token_ids)} tokens, and the model has room for {most_tokens}"
        if not 0 <= min(token_ids) <= max(token_ids) < self._model.vocab_size:
            return "the tokenizer gave a token that is not in the model's vocabulary"
        return None

    def _note_fallback(self) -> None:
        self._note(f"Falling back to plain transformers, which is slower: {self._model.why_plain}.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            logger.debug("%s", note)
            self.notes.append(note)

    @abstractmethod
    def _start(self) -> None:
        """Drop all work in progress, and size everything by `self.job`."""

    @abstractmethod
    def _rows_to_hold(self) -> int: ...

    @abstractmethod
    def _problem(self, request: Any) -> str | None: ...

    @abstractmethod
    def _length(self, request: Any) -> int:
        """The most positions that one sequence of the row takes."""

    @abstractmethod
    def _planned_length(self) -> int: ...

    @abstractmethod
    def _enqueue(self, request: Any) -> None: ...

    @abstractmethod
    def _packed_step(self) -> None: ...

    @abstractmethod
    def _plain_step(self) -> None: ...

    @abstractmethod
    def _stress(self, longest: Any) -> None: ...
