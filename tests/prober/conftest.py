import contextlib
import itertools
import json
import sys
import time
from pathlib import Path

import pytest

import vramplan
from tests.devices.conftest import driver, nvml_library  # noqa: F401 (fixtures)
from vramplan.devices import Monitor
from vramplan.prober.budget import Budget


class Workspace:
    """A folder with a DPO plan for the CPU, and what `trainer.py` did in it."""

    def __init__(self, folder, model):
        self.folder, self.path = folder, folder / "plan.yaml"
        job = vramplan.Job("dpo", model, train_batch_size=8, max_length=512)
        job = job.replace(gradient_checkpointing=False, precompute_ref_log_probs=False)
        roomy = vramplan.suggest(job, vramplan.local_hardware("cpu", 3000))
        self.cap_mib = round(1.15 * roomy.best.prediction.peak_high_mib)
        vramplan.suggest(job, vramplan.local_hardware("cpu", self.cap_mib)).save(self.path)
        assert self.plan.settings["actor_micro_batch"] == 8

    @property
    def plan(self):
        return vramplan.Plan.load(self.path)

    @property
    def launches(self):
        log = self.folder / "launches.jsonl"
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    def is_trainers_peak(self, peak_mib):
        """Whether it is the kernel's figure for the last trainer, with its keeper's at most."""
        trainer_mib, keeper_mib = json.loads((self.folder / "peaks").read_text())
        return trainer_mib - 1 <= peak_mib <= trainer_mib + keeper_mib + 2  # Both round down.

    def command(self, behaviour="train", base_mib=20, pair_mib=0):
        program = Path(__file__).with_name("trainer.py")
        return [sys.executable, str(program), behaviour, str(base_mib), str(pair_mib)]

    def command_that_fits_four_pairs(self):
        return self.command("train", self.cap_mib // 5, self.cap_mib // 8)

    def wait_for_launches(self, count):
        deadline = time.monotonic() + 90
        while len(self.launches) < count:
            assert time.monotonic() < deadline, "the trainer did not start"
            time.sleep(0.05)


@pytest.fixture
def space(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample, unsampled = Monitor.sample, tmp_path / "unsampled"

    def sample_and_release_the_trainer(monitor):
        sample(monitor)
        with contextlib.suppress(FileNotFoundError, ValueError):  # It is not written yet.
            if max(monitor.current_mib) >= int(unsampled.read_text()):
                unsampled.unlink()

    monkeypatch.setattr(Monitor, "sample", sample_and_release_the_trainer)
    return Workspace(tmp_path, tiny_model)


@pytest.fixture
def budget_runs_once(monkeypatch):
    """Stops a budget's clock until a condition holds. Then each reading adds a quarter second."""

    def wait_for(condition):
        readings = itertools.count()
        spent = property(lambda _: next(readings) / 4 if condition() else 0.0)
        monkeypatch.setattr(Budget, "spent_seconds", spent)

    return wait_for
