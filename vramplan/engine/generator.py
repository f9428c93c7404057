"""The generation engine: continuous batching over a cache that stores shared tokens once."""

import math
from collections import deque
from typing import Any

import numpy as np

from vramplan.core import Job
from vramplan.core.work import PromptRequest
from vramplan.engine import plain
from vramplan.engine.backend import Ints
from vramplan.engine.base import LOOK_AHEAD_ROWS, TorchEngine
from vramplan.engine.batch import InFlight
from vramplan.engine.cache import Cache
from vramplan.engine.checkpoint_sampling import unapplied
from vramplan.engine.model import Model
from vramplan.engine.prefill import Prefill, TokenRun, cut
from vramplan.engine.prefix_tree import Node
from vramplan.engine.stops import Completion, Stops, completions
from vramplan.engine.worst_case import full_decode, longest_prefill
from vramplan.frameworks.builtin.layout import (
    PAGE_TOKENS,
    cache_layout,
    longest_prompt_tokens,
    prefill_tokens,
    response_tokens,
)

# Each prefill reads all the weights, so it waits until this share of the batch is free.
_REFILL_SHARE = 1 / 16  # Chosen: at most this much of the batch waits empty.

_SUSPECTS_AT_ONCE = 8  # Chosen: the plan has no room for a large plain batch.

# A row, and those of its samples that have not started.
_Waiting = tuple[PromptRequest, list[int]]


class Generator(TorchEngine):
    def __init__(self, job: Job, model: Model, tokenizer: Any) -> None:
        settings = job.settings
        configs = model.module.generation_config, model.config
        self._stops = Stops(configs, model.vocab_size, tokenizer, settings.stop)
        self._samples = settings.rollout_n
        self._ended: dict[int, dict[int, Completion]] = {}
        super().__init__(job, model)
        self.notes += unapplied(job, model.module.generation_config)

    def _start(self) -> None:
        settings = self.job.settings
        self._cache = Cache(cache_layout(settings))
        self._batch = InFlight(
            settings.max_num_seqs, response_tokens(settings), settings, self._model
        )
        self._waiting: deque[_Waiting] = deque()
        self._leaves: dict[int, Node] = {}
        self._ended = {row: ended for row, ended in self._ended.items() if row in self._unfinished}

    def _rows_to_hold(self) -> int:
        started = len(self._leaves) - len(self._waiting)
        next_sequences = len(self._batch.free()) + self._cache.layout.sequences / 2
        return started + max(LOOK_AHEAD_ROWS, math.ceil(next_sequences / self._samples))

    def _problem(self, request: PromptRequest) -> str | None:
        return self._token_problem(request.token_ids, self._model.max_positions - 1)

    def _length(self, request: PromptRequest) -> int:
        return len(request.token_ids) + self._limit(request)

    def _limit(self, request: PromptRequest) -> int:
        room = self._model.max_positions - len(request.token_ids)
        return int(min(request.max_tokens or self.job.settings.max_response_length, room))

    def _planned_length(self) -> int:
        settings = self._planned_job.settings
        return longest_prompt_tokens(settings) + response_tokens(settings)

    def _enqueue(self, request: PromptRequest) -> None:
        prefix = np.array(request.token_ids[:-1], np.int64)
        self._leaves[request.row] = self._cache.tree.insert(prefix)
        self._waiting.append((request, self._missing_samples(request)))

    def _missing_samples(self, request: PromptRequest) -> list[int]:
        ended = self._ended.get(request.row, {})
        return [sample for sample in range(self._samples) if sample not in ended]

    def _packed_step(self) -> None:
        if len(self._batch.free()) >= _REFILL_SHARE * self._cache.layout.sequences:
            self._admit()
            self._prefill(self._cache.take_runs())
        if len(self._batch.running()):
            self._cache.compact()
            self._decode()
        else:
            self._make_room(self._waiting[0][0])

    def _admit(self) -> None:
        """Start rows until the batch or the prompt pool is full."""
        while self._waiting and len(free := self._batch.free()):
            request, samples = self._waiting[0]
            sequences = free[: len(samples)]
            leaf, limit = self._leaves[request.row], self._limit(request)
            if limit > response_tokens(self.job.settings) or not self._cache.admit(leaf, sequences):
                return
            starting, samples[:] = samples[: len(sequences)], samples[len(sequences) :]
            self._batch.start(sequences, request.row, starting, request.token_ids, limit)
            if not samples:
                self._waiting.popleft()

    def _make_room(self, request: PromptRequest) -> None:
        """Empty the prompt pool, or enlarge a pool: their sizes come from a sample of the rows."""
        if self._limit(request) > response_tokens(self.job.settings):
            self._restart(self.job.replace(longest_response_length=self._limit(request)))
        elif len(request.token_ids) <= self._cache.layout.prompt_pages * PAGE_TOKENS:
            self._cache.evict()
        else:
            self._restart(self.job.replace(longest_prompt_length=len(request.token_ids)))

    def _prefill(self, runs: list[TokenRun]) -> None:
        pools = self._cache.shared, self._cache.prompts
        for some in cut(runs, self.job.settings.max_num_batched_tokens):
            prefill = Prefill(some, pools, self._model.chunks.attention_tokens)
            self._model.hidden_states(prefill)
            self.model_tokens += len(prefill.tokens)

    def _decode(self) -> None:
        batch, running = self._batch, self._batch.running()
        steps = batch.counts[running]
        decode = self._cache.decode(running, batch.inputs[running], batch.positions[running], steps)
        batch.draw(running, self._model.head.logits(self._model.hidden_states(decode)))
        self.model_tokens += len(running)
        self.generated_tokens += len(running)
        has_ended = self._stops.have_ended(batch.tokens, running, steps + 1)
        if len(ended := running[has_ended | (steps + 1 == batch.limits[running])]):
            self._retire(ended)

    def _retire(self, sequences: Ints) -> None:
        batch = self._batch
        batch.is_running[sequences] = False
        self._cache.retire(sequences)
        for sequence in sequences:
            self._record(batch, sequence)

    def _record(self, batch: InFlight, sequence: int) -> None:
        row, sample, count = (
            int(each[sequence]) for each in (batch.rows, batch.samples, batch.counts)
        )
        logps = [] if batch.logps is None else batch.logps[sequence, :count].tolist()
        completion = self._stops.completion(batch.tokens[sequence, :count], logps)
        if completion is None or row not in self._unfinished:
            self.generated_tokens -= count
            self._was_not_finite(row, packed=batch is self._batch)
            if row not in self._unfinished:
                self._ended.pop(row, None)
            return
        self._ended.setdefault(row, {})[sample] = completion
        if len(self._ended[row]) < self._samples:
            return
        if row in self._leaves:
            self._cache.tree.remove(self._leaves.pop(row))
        ended = [completion for _, completion in sorted(self._ended.pop(row).items())]
        self._finish(completions(row, ended, with_logps=batch.logps is not None))

    def _restart(self, job: Job) -> None:
        self.generated_tokens -= int(self._batch.counts[self._batch.running()].sum())
        super()._restart(job)

    def _plain_step(self) -> None:
        first, work = self._plain[0], []
        for request in self._plain:
            if self._limit(request) != self._limit(first):
                break
            work += [(request, sample) for sample in self._missing_samples(request)]
            if not plain.can_pad(self._model):
                break
        most = self.job.settings.max_num_seqs
        work = work[: min(most, _SUSPECTS_AT_ONCE) if first.row in self._suspects else most]
        batch = self._generate_plainly(work, self._limit(first))
        for sequence, (request, _) in enumerate(work):
            self.model_tokens += len(request.token_ids) + int(batch.counts[sequence]) - 1
            self.generated_tokens += int(batch.counts[sequence])
            self._record(batch, sequence)
        self._plain = deque(each for each in self._plain if each.row in self._unfinished)

    def _generate_plainly(self, work: list[tuple[PromptRequest, int]], limit: int) -> InFlight:
        batch = InFlight(len(work), limit, self.job.settings, self._model)
        for sequence, (request, sample) in enumerate(work):
            batch.start(np.array([sequence]), request.row, [sample], request.token_ids, limit)
        plain.generate(self._model, [request.token_ids for request, _ in work], batch, self._stops)
        return batch

    def _stress(self, longest: PromptRequest) -> None:
        settings = self.job.settings
        sequences = settings.max_num_seqs
        if not self._is_packed(longest):
            # The whole length as a prompt gives the largest cache at once.
            together = sequences if plain.can_pad(self._model) else min(sequences, self._samples)
            whole = np.resize(longest.token_ids, self._length(longest) - 1).tolist()
            self._generate_plainly([(PromptRequest(longest.row, whole), 0)] * together, 1)
            return
        if len(longest.token_ids) > self._cache.layout.prompt_pages * PAGE_TOKENS:
            self._make_room(longest)
        prompt, model, cache = np.array(longest.token_ids), self._model, self._cache
        # Pools are allocated by their first pass: this one, and the decode step for its own.
        model.hidden_states(longest_prefill(cache, prompt[:1], 1, model.chunks))
        decoded = model.hidden_states(full_decode(cache, prompt, self._samples))
        self._batch.counts[:] = 0
        self._batch.keys[:] = np.arange(sequences)
        self._batch.draw(np.arange(sequences), model.head.logits(decoded))
        budget_tokens = min(
            settings.max_num_batched_tokens, max(len(prompt), prefill_tokens(settings))
        )
        model.hidden_states(longest_prefill(cache, prompt, budget_tokens, model.chunks))
