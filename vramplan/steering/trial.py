"""A trial inside a Trainer: two steps with the longest rows, then timed steps on the real ones."""

from __future__ import annotations

import contextlib
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from transformers import DefaultFlowCallback, TrainerCallback

from . import lengths
from .channel import Channel, halt
from .ranks import from_first_rank

FULL_STEPS = 2
"""The optimizer's state is made in the first step, so only the second holds everything."""
MOST_STEPS = 1000
MOST_ROWS = 20_000
"""Enough to fill packed rows, and quick to tokenise."""
_REFERENCE_PASSES = 6


class TrialSteps(TrainerCallback):  # type: ignore[misc]
    """It reports after every step, and vramplan ends the process when it has seen enough.

    `row_tokens` is the length of the longest row; None where the trainer's own fields force it.
    """

    def __init__(self, channel: Channel, trainer: Any, row_tokens: int | None) -> None:
        self._channel, self._trainer, self._row_tokens = channel, trainer, row_tokens
        self._passes: list[tuple[float, int]] = []
        self._reference: list[tuple[float, int]] = []
        self._steps: list[dict[str, Any]] = []
        self._finished_steps = 0
        self._step_started = time.perf_counter()

    def build(self, construct: Callable[[], None], given: MutableMapping[str, Any]) -> None:
        """Run the trainer's constructor, which reads `given`, on part of the data."""
        trainer = self._trainer
        for name in ("train_dataset", "eval_dataset"):
            given[name] = _part_of(given.get(name), given["args"])
        if score := getattr(trainer, "compute_ref_log_probs", None):
            trainer.compute_ref_log_probs = self._timed(score, self._reference, lambda at: at == 0)
        with self._reporting_failure():
            construct()
        vars(trainer).pop("compute_ref_log_probs", None)

    def train(self, train: Callable[[], Any]) -> None:
        """The script's callbacks are left out, since they may save or publish."""
        trainer = self._trainer
        trainer.callback_handler.callbacks = [DefaultFlowCallback(), self]
        trainer.training_step = self._timed(trainer.training_step, self._passes, self._is_full)
        with self._reporting_failure():
            train()
            if self._finished_steps < FULL_STEPS:
                raise RuntimeError(f"The data ran out after {self._finished_steps} steps.")
        halt()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        self._finished_steps += 1
        step = {"seconds": _now() - self._step_started, "passes": self._passes[:]}
        self._passes.clear()
        if self._finished_steps == FULL_STEPS:
            self._evaluate(args)
        self._steps.append(step)
        if self._finished_steps >= FULL_STEPS and args.process_index == 0:
            report = {"timed": self._steps[FULL_STEPS:], "reference": self._reference[1:]}
            self._channel.send("steps", report | {"is_last": len(self._steps) >= MOST_STEPS})
        if len(self._steps) >= MOST_STEPS:
            halt()
        self._step_started = time.perf_counter()

    def _is_full(self, index: int) -> bool:
        """In the second step also the second pass, which runs beside the first one's gradients."""
        return index <= self._finished_steps < FULL_STEPS

    def _evaluate(self, args: Any) -> None:
        trainer = self._trainer
        if self._row_tokens and trainer.eval_dataset is not None and args.do_eval:
            sets = trainer.eval_dataset
            loader = trainer.get_eval_dataloader(
                next(iter(sets)) if isinstance(sets, dict) else None
            )
            batch = self._lengthened(next(iter(loader)), args.per_device_eval_batch_size)
            trainer.model_wrapped.eval()
            trainer.prediction_step(trainer.model_wrapped, batch, trainer.compute_metrics is None)

    def _timed(
        self,
        run_pass: Callable[..., Any],
        record: list[tuple[float, int]],
        is_full: Callable[[int], bool],
    ) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            given = list(arguments)
            at = next((i for i, each in enumerate(given) if isinstance(each, Mapping)), None)
            if at is not None and is_full(len(record)):
                rows = self._trainer.args.per_device_train_batch_size
                given[at] = self._lengthened(given[at], rows)
            tokens, started = 0 if at is None else _real_tokens(given[at]), _now()
            result = run_pass(*given, **options)
            record.append((_now() - started, tokens))
            return result

        return timed

    def _lengthened(self, batch: Any, rows: int) -> Any:
        """The batch repeated along its tokens, which suits padded and packed rows alike."""
        if not self._row_tokens:
            return batch
        ids = batch.get("input_ids")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
            raise RuntimeError("A batch has no `input_ids`, so it cannot be made the longest.")
        is_joined = len(ids) == 1 and "position_ids" in batch and "attention_mask" not in batch
        tokens = self._row_tokens * (rows if is_joined else 1)
        if ids.shape[1] >= tokens:
            return batch
        order = torch.arange(tokens, device=ids.device) % ids.shape[1]
        return {
            name: value[:, order] if getattr(value, "shape", None) == ids.shape else value
            for name, value in batch.items()
            # Without the boundaries, attention takes them from the positions.
            if not name.startswith(("cu_seq_lens_", "max_length_"))
        }

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """An error never reaches the script, which might catch it and save."""
        try:
            yield
        except BaseException as error:
            traceback.print_exc()
            self._channel.send("failure", "".join(traceback.format_exception_only(error)).strip())
            halt()


def _part_of(dataset: Any, args: Any) -> Any:
    if isinstance(dataset, dict):
        return {name: _part_of(each, args) for name, each in dataset.items()}
    if not lengths.is_arrow(dataset) or len(dataset) == 1:
        return dataset
    if not getattr(args, "precompute_ref_log_probs", False):
        rows = lengths.sample_rows(len(dataset), MOST_ROWS)
        return dataset.select(rows) if len(rows) < len(dataset) else dataset
    batch = max(args.per_device_train_batch_size, args.precompute_ref_batch_size or 0)
    rows = lengths.sample_rows(len(dataset), max(64, _REFERENCE_PASSES * batch * args.world_size))
    # Under a fingerprint that it has seen, TRL would read the reference's values from its cache.
    return dataset.select(rows, new_fingerprint=from_first_rank(lambda: uuid.uuid4().hex))


def _real_tokens(batch: Mapping[str, Any]) -> int:
    mask, ids = batch.get("attention_mask"), batch.get("input_ids")
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        return int(mask.count_nonzero())
    return ids.numel() if isinstance(ids, torch.Tensor) else 0


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
