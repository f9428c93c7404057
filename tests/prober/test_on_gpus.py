"""A verl job on GPUs. The driver is a stand-in, whose memory follows a file that the job writes."""

import itertools
import os
import re
import shlex
import shutil
import threading
from pathlib import Path

import pytest

import vramplan
from vramplan.core import store
from vramplan.core.units import MIB
from vramplan.devices import nvml

pytestmark = pytest.mark.slow

JOB = vramplan.Job(
    "grpo", "Qwen/Qwen2.5-3B-Instruct", lora_rank=64, train_batch_size=32, rollout_n=2
)
SCRIPT = """
hold() {{ echo "$1" > level; until [ -e sampled ]; do sleep 0.01; done; }}
echo "$@" >> launches
{first}
hold {mib}
echo "step:1 - a:1"; echo "step:2 - a:1"
echo 0 > level
"""


@pytest.fixture
def gpus(driver, tmp_path, monkeypatch):
    """The second GPU is the fuller one, and like a real driver it is slow to free memory."""
    monkeypatch.chdir(tmp_path)
    fuller = [driver.add(f"GPU-{index}") for index in range(2)][1]
    level, used_mib, waits = tmp_path / "level", nvml.used_mib, itertools.count(1)
    level.write_text("0")

    def follow_and_read(gpu):
        if gpu.selector == "GPU-1":
            wanted = int(level.read_text() or 0) * MIB
            if wanted > fuller.used:
                fuller.used = wanted
                (tmp_path / "sampled").touch()
            elif wanted < fuller.used and threading.current_thread() is threading.main_thread():
                # The probe itself must ask five times; the sampling thread's readings do not count.
                fuller.used = fuller.used if next(waits) % 5 else wanted
        return used_mib(gpu)

    monkeypatch.setattr(nvml, "used_mib", follow_and_read)
    return fuller


def probe(mib, first="", job=JOB, hardware=None, **options):
    Path("train.sh").write_text(SCRIPT.format(mib=mib, first=first))
    plan = vramplan.suggest(job, hardware or vramplan.Hardware("A100-40GB", 2))
    return vramplan.probe(plan, command=["bash", "train.sh"], **{"attempts": 1, **options})


def test_a_plan_from_a_login_node_is_confirmed_with_the_growth_of_a_long_run(gpus):
    plan = probe(30000)
    [measurement] = store.load()
    assert measurement.peak_mib == 30530, "the fullest device, with the driver's reserve"
    assert measurement.settings["total_training_steps"] == 2
    assert plan.confirmed.peak_mib > measurement.peak_mib
    assert plan.hardware.devices == ("cuda:0", "cuda:1")
    assert gpus.used == 0, "it waits for the memory to come back"
    launched = Path("launches").read_text().split()
    assert {"trainer.save_freq=-1", "trainer.resume_mode=disable"} <= set(launched)


def test_growth_alone_can_take_a_trial_over_the_margin(gpus):
    plan = probe(40960 - 2048 - 530 - 1)
    assert [each.outcome for each in store.load()] == ["within_margin"]
    assert (plan.trials[0].outcome, plan.confirmed) == ("above_margin", None)


def test_it_says_which_node_it_sampled(gpus, caplog):
    probe(30000, hardware=vramplan.Hardware("A100-40GB", 4, nodes=2))
    assert "1 of 2 nodes" in caplog.text


def test_another_card_than_planned_is_noticed(gpus, caplog):
    plan = probe(30000, hardware=vramplan.Hardware("H100-80GB", 2))
    assert "was made for 2 x H100" in caplog.text
    assert plan.hardware.capacity_mib == 40960


def test_too_few_gpus_are_refused(gpus):
    with pytest.raises(vramplan.InputError, match="no GPU 3"):
        probe(30000, hardware=vramplan.Hardware("A100-40GB", 4))


def test_host_memory_running_out_teaches_nothing_about_the_gpu(gpus):
    with pytest.raises(vramplan.RunError, match="host ran out of RAM"):
        probe(30000, "echo 'Task was killed due to the node running low on memory.'; exit 1")
    assert store.load() == []


def test_an_empty_kv_pool_leads_to_a_larger_one(gpus):
    once = (
        "[ -e failed ] || { touch failed; echo 'No available memory for the cache blocks'; exit; }"
    )
    plan = probe(30000, once, attempts=2)
    predict = vramplan.Predictor.load(learned=False).predict
    first, second = (
        predict(plan.job_with(trial.tuned), plan.hardware).kv_cache_mib for trial in plan.trials
    )
    assert [trial.outcome for trial in plan.trials] == ["memory_failure", "within_margin"]
    assert second > first


def test_a_server_is_stopped_once_it_is_up(gpus):
    serve = 'hold 30000; echo "$@"; echo "Application startup complete"'
    first = f"trap 'echo 0 > level' TERM; {serve}; sleep 60 & wait; exit"
    plan = probe(0, first, vramplan.Job("serve", JOB.model))
    assert plan.confirmed.peak_mib == 30530


def test_the_manuals_walk_probes_and_runs_its_script(cli, gpus, driver, monkeypatch):
    """A `python3` that holds memory and logs two steps stands in for verl."""
    root = Path(__file__).parents[2]
    shutil.copytree(root / "examples", "examples")
    for index in (2, 3):
        driver.add(f"GPU-{index}")
    Path("bin").mkdir()
    Path("bin/python3").write_text("#!/bin/bash" + SCRIPT.format(mib=30000, first=""))
    Path("bin/python3").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    walk = (root / "docs/walk-verl.md").read_text()
    commands = re.findall(r"(?m)^(?:\$ )?vramplan (.*)", walk)[:3]
    assert [cli(*shlex.split(each)).status for each in commands] == [1, 0, 0]
    confirmed = vramplan.Plan.load("out/plan.yaml").confirmed.tuned["vllm_gpu_memory_utilization"]
    launch = Path("launches").read_text().splitlines()[-1]
    assert re.findall(r"gpu_memory_utilization=(\S+)", launch) == ["0.8", str(confirmed)]
