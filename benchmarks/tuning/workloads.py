"""The two jobs: how each is tuned as a user would, and how one cell of its grid is timed."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Protocol

from benchmarks.harness import Options
from vramplan import Job, inputs, local_hardware
from vramplan.devices import Monitor, worker_env
from vramplan.prober.budget import Budget
from vramplan.prober.supervision import supervise


class Workload(Protocol):
    name: str

    def tuning_commands(self, plan: Path, budget: list[str]) -> Iterator[list]: ...

    def work_seconds(self, job: Job, limit_seconds: float) -> float | None:
        """Of the cell's piece of work, without start-up. None past the limit."""


class Generation:
    """All questions, 4 samples of 16 tokens each. A cell generates for 48 of them."""

    name = "generation"

    def __init__(self, options: Options) -> None:
        self._options, self._data = options, options.workloads / "questions.txt"

    def tuning_commands(self, plan: Path, budget: list[str]) -> Iterator[list]:
        job = ["generate", "--model", self._options.model, "--set", "max_response_length=16"]
        yield ["suggest", *job, "--data", self._data, "--devices", "cpu", "--out", plan]
        yield ["probe", plan, *budget]

    def work_seconds(self, job: Job, limit_seconds: float) -> float | None:
        hardware = local_hardware("cpu")
        rows = inputs.trial_requests(job, self._data, 1)[1][: 4 if self._options.quick else 48]
        work, env = partial(_generate, job, rows, limit_seconds), worker_env(hardware, [0])
        ending = supervise(work, env, Monitor(hardware), Budget(), self._options.scratch / "log")
        if ending.result is None:
            raise RuntimeError(ending.unfinished().message)
        return ending.result if ending.result < limit_seconds else None


def _generate(job: Job, rows: list, limit_seconds: float) -> float:
    from vramplan.engine import load_engine

    engine, waiting = load_engine(job, ["cpu"]), rows[::-1]
    engine.stress(rows[:1])
    started = time.monotonic()
    while (waiting or not engine.idle) and time.monotonic() - started < limit_seconds:
        for _ in range(min(engine.wants(), len(waiting))):
            engine.submit(waiting.pop())
        engine.step()
    return time.monotonic() - started


class Training:
    """`train.py` for 10 epochs. A cell times two of its steps, after one to warm up."""

    name = "training"

    def __init__(self, options: Options) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        folder = options.scratch / "few-layers"
        layers = 1 if options.quick else 2
        AutoModelForCausalLM.from_pretrained(
            options.model, num_hidden_layers=layers
        ).save_pretrained(folder)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)
        script = Path(__file__).with_name("train.py")
        self._command = [sys.executable, script, folder, options.workloads / "pairs.jsonl"]
        self._command += [options.scratch / "trained", "2" if options.quick else "8"]

    def tuning_commands(self, plan: Path, budget: list[str]) -> Iterator[list]:
        yield ["probe", plan, *budget, "--", *self._command]

    def work_seconds(self, job: Job, limit_seconds: float) -> float | None:
        cell = [str(job.settings.actor_micro_batch), str(job.settings.gradient_checkpointing)]
        done = subprocess.run([*self._command, *cell], capture_output=True, text=True, check=True)
        seconds = float(done.stdout.split()[-1])
        return seconds if seconds < limit_seconds else None
