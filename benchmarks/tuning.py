"""`suggest` and `probe` against running every setting, on three workloads under a tight cap.

Each cell of the grid is a whole `vramplan run` with that setting pinned. A cell is stopped once
it is clearly slower than the tuned run, which makes the grid cheaper than a real one would be.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import MissingInputError, Options, Result
from vramplan import InputError, Job, Plan, Predictor, local_hardware, planner
from vramplan.core.paths import user_cache_dir
from vramplan.core.settings import Tuning
from vramplan.devices.process import Supervised

CAP_POSITION = 0.4
"""The limit lies this far from the smallest setting's predicted peak to the largest's.

Where loading sets the peak of every setting, it lies just high enough for one to be approved.
"""
CUT_OFF = 1.3
LONGEST_SECONDS = 900
QUICK_DIVISOR = 4


@dataclass(frozen=True)
class Workload:
    name: str
    job: Job
    data: Path

    def planning_arguments(self, cap_mib: int, pinned: Tuning) -> list[str]:
        settings = [f"--set={name}={value}" for name, value in {**self.job.given, **pinned}.items()]
        return ["--model", self.job.model, "--devices=cpu", f"--memory={cap_mib}MiB", *settings]


@dataclass(frozen=True)
class Command:
    seconds: float
    report: dict | None
    """None where it failed or was stopped."""
    messages: str


def measure(options: Options) -> Iterator[Result]:
    if options.workloads is None:
        raise MissingInputError("the tuning benchmark needs --workloads")
    for workload in workloads(options):
        yield from compare(workload, options.scratch)


def workloads(options: Options) -> Iterator[Workload]:
    def head(name: str, rows: int) -> Path:
        lines = (options.workloads / name).read_text(encoding="utf-8").splitlines(keepends=True)
        path = options.scratch / f"{rows}-{name}"
        path.write_text("".join(lines[: rows // QUICK_DIVISOR if options.quick else rows]), "utf-8")
        return path

    context = (options.workloads / "context.txt").read_text(encoding="utf-8")
    generate = Job("generate", options.model, max_response_length=4 if options.quick else 16)
    yield Workload(
        "context", generate.replace(system=context, rollout_n=8), head("questions.txt", 16)
    )
    yield Workload("questions", generate.replace(rollout_n=2), head("questions.txt", 48))
    yield Workload("pairs", Job("precompute", options.model), head("pairs.jsonl", 32))


def compare(workload: Workload, scratch: Path) -> Iterator[Result]:
    grid, cap_mib = grid_and_cap(workload)
    plan, tuning_seconds = tune(workload, cap_mib, scratch)
    cells = {}
    for tuned in [plan.best.tuned, *(each for each in grid if each != plan.best.tuned)]:
        first = next(iter(cells.values()), None)
        cut_off_seconds = CUT_OFF * first.seconds if first else LONGEST_SECONDS
        cell = cells[str(tuned)] = run_cell(workload, cap_mib, tuned, cut_off_seconds, scratch)
        peak = f"{cell.report['peak_mib']:.0f} MiB" if cell.report else "stopped or failed"
        print(
            f"{workload.name}, {cap_mib} MiB, {tuned}: {cell.seconds:.1f} s, {peak}",
            file=sys.stderr,
        )
    ours = cells[str(plan.best.tuned)]
    if ours.report is None:
        raise RuntimeError(f"The tuned run failed: {ours.messages}")
    # A run that passed the cap was restarted with a smaller batch, so its setting does not count.
    usable = [each for each in cells.values() if each.report and each.report["peak_mib"] <= cap_mib]
    peak_mib, predicted_mib = ours.report["peak_mib"], ours.report["predicted_peak_mib"]
    figures = (
        ("time", ours.seconds / min(each.seconds for each in (ours, *usable)), "x best", 1.1),
        ("cost", tuning_seconds / sum(each.seconds for each in cells.values()), "x grid", 0.25),
        ("peak error", abs(predicted_mib / peak_mib - 1), "share", 0.1),
        ("peak", peak_mib / cap_mib, "x cap", 1.0),
    )
    for name, value, unit, target in figures:
        yield Result(f"tuning {workload.name}: {name}", (value,), unit, target, False, peak_mib)


def grid_and_cap(workload: Workload) -> tuple[list[Tuning], int]:
    roomy = local_hardware("cpu")
    job = planner.prepare(workload.job, roomy, workload.data)
    grid = planner.tunings(job, roomy)
    predictor = Predictor.load(learned=False)
    largest, smallest = (predictor.predict(job.replace(**grid[at]), roomy) for at in (0, -1))
    between_mib = smallest.peak_mib + CAP_POSITION * (largest.peak_mib - smallest.peak_mib)
    limit_mib = max(between_mib, smallest.peak_high_mib)
    return grid, round(limit_mib * roomy.capacity_mib / roomy.limit_mib)


def tune(workload: Workload, cap_mib: int, scratch: Path) -> tuple[Plan, float]:
    home, path = tempfile.mkdtemp(dir=scratch), scratch / f"{workload.name}.yaml"
    planning = [
        workload.job.kind,
        "--data",
        workload.data,
        *workload.planning_arguments(cap_mib, {}),
    ]
    suggested = vramplan(["suggest", *planning, "--out", path], home, LONGEST_SECONDS)
    probed = vramplan(["probe", path], home, LONGEST_SECONDS)
    print(probed.messages, end="", file=sys.stderr)
    if probed.report is None:
        raise RuntimeError(f"Nothing was confirmed. {suggested.messages}")
    return Plan.load(path), suggested.seconds + probed.seconds


def run_cell(
    workload: Workload, cap_mib: int, tuned: Tuning, cut_off_seconds: float, scratch: Path
) -> Command:
    """In a new home, so the prediction that it reports has learned from no trial or run."""
    home = tempfile.mkdtemp(dir=scratch)
    running = [workload.job.kind, workload.data, "--no-probe", "--out", Path(home, "out.jsonl")]
    planning = workload.planning_arguments(cap_mib, tuned)
    return vramplan(["run", *running, *planning], home, cut_off_seconds)


def vramplan(arguments: list[str | Path], home: str, cut_off_seconds: float) -> Command:
    """Homes share the cache of model shapes, which a user fills only once."""
    user_cache_dir().mkdir(parents=True, exist_ok=True)
    cache = Path(home, "cache")
    if not cache.exists():
        cache.symlink_to(user_cache_dir())
    command = [sys.executable, "-m", "vramplan", *arguments, "--json"]
    stdout, stderr, started = Path(home, "stdout"), Path(home, "stderr"), time.monotonic()
    with (
        stdout.open("wb") as out,
        stderr.open("wb") as err,
        Supervised(command, env={"VRAMPLAN_HOME": home}, stdout=out, stderr=err) as process,
    ):
        status = process.wait(cut_off_seconds)
        seconds = time.monotonic() - started
    if status == InputError.exit_status or "Traceback" in stderr.read_text():
        raise RuntimeError(f"Broken, not slow or out of memory: {stderr.read_text()}")
    return Command(
        seconds, json.loads(stdout.read_bytes()) if status == 0 else None, stderr.read_text()
    )
