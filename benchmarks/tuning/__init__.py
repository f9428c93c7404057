"""`vramplan probe` against a grid that times every setting, on generation and on TRL's training.

The grid knows nothing of the probe: each cell is a fresh process that does a fixed piece of the
job to its end. Its rounds are interleaved, so that a drift of the machine meets all cells alike.
The least of many noisy means is too low, so the pick then meets its closest rivals in a run-off,
whose rounds alone give its ratio to the best.
"""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.harness import MissingInputError, Options, Result
from benchmarks.tuning.workloads import Generation, Training, Workload
from vramplan import Job, Plan, planner
from vramplan.core.paths import user_cache_dir
from vramplan.devices.process import Supervised

ROUNDS = 3
RIVALS, RUN_OFF_ROUNDS = 2, 12
CUT_OFF = 2.0
"""A cell is stopped at this many times the pick's time, and not repeated."""
BUDGET = "10m"


def measure(options: Options) -> Iterator[Result]:
    if options.workloads is None:
        raise MissingInputError("the tuning benchmark needs --workloads")
    for kind in (Generation, Training):
        yield from compare(kind(options), options)


def compare(workload: Workload, options: Options) -> Iterator[Result]:
    plan, probe_seconds = tune(workload, options.scratch)
    pick = plan.best.tuned
    grid = [pick, *(each for each in planner.tunings(plan.base_job, plan.hardware) if each != pick)]
    started, seconds = time.monotonic(), [[] for _ in grid]
    for turn in range(1 if options.quick else ROUNDS):
        for tuned, own in zip(grid, seconds, strict=True):
            if len(own) == turn:
                limit = CUT_OFF * seconds[0][0] if seconds[0] else math.inf
                own += filter(None, [workload.work_seconds(plan.job_with(tuned), limit)])
    grid_seconds = time.monotonic() - started
    for tuned, own in zip(grid, seconds, strict=True):
        print(
            f"{workload.name}, {tuned}: {[round(s, 2) for s in own] or 'stopped'}", file=sys.stderr
        )
    means = [fmean(own) if own else CUT_OFF * seconds[0][0] for own in seconds]
    rivals = sorted(range(1, len(grid)), key=means.__getitem__)[:RIVALS]
    finalists = [plan.job_with(grid[index]) for index in (0, *rivals)]
    ratio, error = run_off(workload, finalists, 2 if options.quick else RUN_OFF_ROUNDS)
    figures = (
        ("time", max(1, ratio), "x best", 1.05),
        ("time against the best rival", ratio, "x", None),
        ("standard error of that", error, "share", None),
        ("cost", probe_seconds / grid_seconds, "x grid", 0.25),
        ("trials", len(plan.trials), f"of {len(grid)}", None),
        ("slowest setting", max(means) / min(means), "x best", None),
    )
    for name, value, unit, target in figures:
        yield Result(f"tuning {workload.name}: {name}", (value,), unit, target, False)


def run_off(workload: Workload, jobs: list[Job], rounds: int) -> tuple[float, float]:
    """The first job's time over the best other's, and its error. Each round starts elsewhere."""
    log_seconds = [[] for _ in jobs]
    for turn in range(rounds):
        for index in ((turn + step) % len(jobs) for step in range(len(jobs))):
            log_seconds[index].append(math.log(workload.work_seconds(jobs[index], math.inf)))
    for own in log_seconds:
        print(f"{workload.name}, run-off: {[round(math.exp(s), 2) for s in own]}", file=sys.stderr)
    best = min(log_seconds[1:], key=fmean)
    gaps = [ours - theirs for ours, theirs in zip(log_seconds[0], best, strict=True)]
    return math.exp(fmean(gaps)), stdev(gaps) / math.sqrt(rounds)


def tune(workload: Workload, scratch: Path) -> tuple[Plan, float]:
    """In a new home, which has learned nothing but the model's shape."""
    home, path = Path(tempfile.mkdtemp(dir=scratch)), scratch / f"{workload.name}.yaml"
    user_cache_dir().mkdir(parents=True, exist_ok=True)
    (home / "cache").symlink_to(user_cache_dir())
    started = time.monotonic()
    for arguments in workload.tuning_commands(path, ["--budget", BUDGET]):
        command = [sys.executable, "-m", "vramplan", *map(str, arguments)]
        env = {"VRAMPLAN_HOME": str(home)}
        with Supervised(command, env=env, stdout=subprocess.DEVNULL) as process:
            if process.wait():
                raise RuntimeError(f"`vramplan {arguments[0]}` failed.")
    return Plan.load(path), time.monotonic() - started
