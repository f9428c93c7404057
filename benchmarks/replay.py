"""The probe's own search, with RLVRAMBench's recorded GPU runs as its trials.

A trial reveals what a real probe would see of one run: its outcome, peak and failing stage.
"""

import csv
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean

import optuna

from benchmarks.harness import Options, Result
from vramplan import planner
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.measurement import Measurement
from vramplan.core.settings import Tuning
from vramplan.predictor import Predictor
from vramplan.predictor.calibration import SHIPPED_TABLES
from vramplan.predictor.tables import named_measurements
from vramplan.prober.budget import Budget
from vramplan.prober.observation import LABELS, Observation
from vramplan.prober.search import TrialSearch

TUNABLE = (
    "actor_micro_batch",
    "rollout_logprob_micro_batch",
    "ref_logprob_micro_batch",
    "vllm_gpu_memory_utilization",
    "parameter_offload",
    "optimizer_offload",
    "free_cache_engine",
)
OBSERVED = ("mean_prompt_length", "mean_response_length")
"""Results of a run, which differ a little between runs of one workload."""
FEWEST_SETTINGS = 6
ATTEMPTS = 2
DRAWS = 3
"""Each setting has at least three recorded runs; draw k reveals the k-th."""
PEER_SEEDS = 20

STAGE_NAMES = {"init": "startup", "rollout": "rollout", "actor": "update", "sync": "weight_sync"}

Run = dict[str, str]
Ranking = Callable[[Job, Hardware], float]


@dataclass
class Setting:
    tuned: Tuning
    runs: list[Run] = field(default_factory=list)
    """What a trial can reveal."""
    usable: bool = True


@dataclass
class Group:
    job: Job
    hardware: Hardware
    settings: list[Setting]
    ranking: Ranking = planner.cost

    def cost(self, tuned: Tuning) -> float:
        return self.ranking(self.job.replace(**tuned), self.hardware)

    def ranked_by(self, ranking: Ranking) -> "Group":
        """Fastest setting first."""
        group = replace(self, ranking=ranking)
        return replace(group, settings=sorted(self.settings, key=lambda s: group.cost(s.tuned)))

    def setting(self, tuned: Tuning) -> Setting:
        return next(each for each in self.settings if each.tuned == tuned)

    def search(self, predictor: Predictor) -> TrialSearch:
        tunings = [each.tuned for each in self.settings]
        return TrialSearch(self.job, self.hardware, tunings, predictor, self.ranking)

    def trials(self, draw: int) -> Callable[[Tuning], Observation]:
        def reveal(tuned: Tuning) -> Observation:
            runs = self.setting(tuned).runs
            run = runs[draw % len(runs)]
            peak_mib = float(run["peak_mib"]) if run["peak_mib"] else None
            measurement = Measurement.of(
                self.job.replace(**tuned),
                self.hardware,
                run["outcome"],
                peak_mib=peak_mib,
                failure_stage=STAGE_NAMES.get(run["failure_stage"]),
            )
            return Observation(run["outcome"], 0.0, peak_mib, measurement=measurement)

        return reveal


def read_table(name: str) -> list[dict[str, str]]:
    with (SHIPPED_TABLES / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def runs_by_config() -> dict[str, list[Run]]:
    runs = defaultdict(list)
    for run in read_table("runs.csv"):
        if run["outcome"] in LABELS:
            runs[run["config"]].append(run)
    return runs


def tuning_of(measurement: Measurement) -> Tuning:
    return {name: measurement.settings[name] for name in TUNABLE}


def group_of(example: Measurement, settings: list[Setting]) -> Group:
    return Group(example.job(), example.hardware.build(), settings)


def published_cases(measurements: dict[str, Measurement]) -> list[Group]:
    """Settings are in the published query order. Truth is the evaluation runs."""
    runs, cases = runs_by_config(), defaultdict(list)
    for row in sorted(read_table("decision_cases.csv"), key=lambda row: row["query_order"]):
        cases[row["case"]].append(row["config"])

    def setting(config: str) -> Setting:
        screen = [run for run in runs[config] if run["role"] == "screen"]
        truth = {run["outcome"] for run in runs[config] if run["role"] == "evaluation"}
        return Setting(tuning_of(measurements[config]), screen, truth == {"within_margin"})

    return [group_of(measurements[each[0]], list(map(setting, each))) for each in cases.values()]


def published_score(
    cases: list[Group], predictors: list[Predictor], attempts: int
) -> tuple[float, int]:
    """The mean share of usable candidates approved, and the count of wrong approvals."""
    recalls, wrong = [], 0
    for case, predictor in zip(cases, predictors, strict=True):
        search = case.search(predictor)
        for setting in case.settings:
            search.queue(setting.tuned)
        list(search.run(case.trials(0), Budget(attempts=attempts)))
        approved = [each for each in case.settings if search.prediction(each.tuned).approved]
        usable = sum(each.usable for each in case.settings)
        recalls.append(sum(each.usable for each in approved) / usable)
        wrong += sum(not each.usable for each in approved)
    return fmean(recalls), wrong


def tunable_groups(measurements: dict[str, Measurement]) -> list[Group]:
    """A setting is usable only if every run of it, in any study, was."""
    workloads = {
        row["config"]: row["workload"] for row in read_table("configs.csv") if row["label"]
    }
    runs = runs_by_config()
    examples, members = {}, defaultdict(dict)
    for config, workload in workloads.items():
        measurement = measurements[config]
        fixed = [item for item in measurement.settings.items() if item[0] not in TUNABLE + OBSERVED]
        key = (measurement.kind, measurement.model, measurement.hardware, workload, *fixed)
        examples.setdefault(key, measurement)
        tuned = tuning_of(measurement)
        setting = members[key].setdefault(tuple(tuned.values()), Setting(tuned))
        setting.runs += runs[config]
        setting.usable &= measurement.outcome == "within_margin"
    groups = [group_of(examples[key], list(settings.values())) for key, settings in members.items()]
    return [group for group in groups if len(group.settings) >= FEWEST_SETTINGS]


Fits = Callable[[int], bool]
"""Spends an attempt on the setting at an index, and tells whether it kept the margin."""


def bisection(count: int, fits: Fits, seed: int) -> None:
    fastest, slowest = 0, count - 1
    for _ in range(ATTEMPTS):
        middle = (fastest + slowest) // 2
        fastest, slowest = (fastest, middle - 1) if fits(middle) else (middle + 1, slowest)


def random_order(count: int, fits: Fits, seed: int) -> None:
    for index in random.Random(seed).sample(range(count), ATTEMPTS):
        fits(index)


def plain_optuna(count: int, fits: Fits, seed: int) -> None:
    """Its default sampler, which has no prior: the first ten trials are random."""

    def rank(trial: optuna.Trial) -> float:
        index = trial.suggest_int("rank", 0, count - 1)
        return index if fits(index) else count

    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)).optimize(rank, ATTEMPTS)


@dataclass(frozen=True)
class Ending:
    best: bool
    unusable: bool
    attempts: int

    @classmethod
    def of(cls, group: Group, confirmed: Tuning | None, attempts: int) -> "Ending":
        if confirmed is None:
            return cls(False, False, attempts)
        usable = group.setting(confirmed).usable
        lowest_cost = min(group.cost(each.tuned) for each in group.settings if each.usable)
        return cls(usable and group.cost(confirmed) <= lowest_cost, not usable, attempts)


def replay_ours(group: Group, predictor: Predictor, draw: int) -> Ending:
    search = group.search(predictor)
    trials = list(search.run(group.trials(draw), Budget(attempts=ATTEMPTS)))
    return Ending.of(group, search.best, len(trials))


def replay_peer(group: Group, policy: Callable[[int, Fits, int], None], seed: int) -> Ending:
    reveal, confirmed = group.trials(seed % DRAWS), []

    def fits(index: int) -> bool:
        if reveal(group.settings[index].tuned).outcome == "within_margin":
            confirmed.append(index)
        return index in confirmed

    policy(len(group.settings), fits, seed)
    return Ending.of(group, group.settings[min(confirmed)].tuned if confirmed else None, ATTEMPTS)


def published_replay(
    measurements: dict[str, Measurement], left_out: dict[str, Predictor]
) -> Iterator[Result]:
    cases = published_cases(measurements)
    asked = {row["config"] for row in read_table("decision_cases.csv")}
    with_donors = Predictor.fit(each for name, each in measurements.items() if name not in asked)
    fits = {
        "": [with_donors] * len(cases),
        ", model left out": [left_out[case.job.model] for case in cases],
    }
    for suffix, predictors in fits.items():
        recalls, wrong = zip(
            *(published_score(cases, predictors, n) for n in range(4)), strict=True
        )
        print(f"published{suffix}, 0-3 attempts: recall {recalls}, wrong {wrong}", file=sys.stderr)
        name, is_target = f"published replay{suffix}", not suffix
        yield Result(f"{name}: recall", (fmean(recalls),), "share", 1.0 if is_target else None)
        right = 1 - sum(wrong) / (4 * sum(not s.usable for case in cases for s in case.settings))
        yield Result(f"{name}: unusable refused", (right,), "share", 1.0 if is_target else None)


def edge_cost(job: Job, hardware: Hardware) -> float:
    """As if a tenth more for vLLM saved 5% of a step, which puts the best at memory's very edge.

    The planner gives utilization no credit, so its best setting mostly has room to spare.
    """
    return planner.cost(job, hardware) * (1 - 0.5 * job.settings.vllm_gpu_memory_utilization)


def group_replay(
    groups: list[Group], left_out: dict[str, Predictor], ranking: Ranking
) -> Iterator[Result]:
    groups = [group.ranked_by(ranking) for group in groups]
    title = "replay" if ranking is planner.cost else "replay at the edge"
    endings = {
        "probe": [
            replay_ours(group, left_out[group.job.model], draw)
            for group in groups
            for draw in range(DRAWS)
        ]
    }
    for policy in (bisection, random_order, plain_optuna):
        endings[policy.__name__] = [
            replay_peer(group, policy, seed) for group in groups for seed in range(PEER_SEEDS)
        ]
    for name, each in endings.items():
        best, unusable = fmean(one.best for one in each), fmean(one.unusable for one in each)
        print(
            f"{title}, {len(groups)} groups, {name}: best {best:.1%}, unusable {unusable:.1%}, "
            f"{fmean(one.attempts for one in each):.2f} attempts",
            file=sys.stderr,
        )
        has_target = name == "probe" and ranking is planner.cost
        yield Result(f"{title}: best in 2, {name}", (best,), "share", 0.9 if has_target else None)
        if name == "probe":
            safe = (1 - unusable,)
            yield Result(f"{title}: never unusable", safe, "share", 1.0 if has_target else None)


def measure(options: Options) -> Iterator[Result]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    measurements = dict(named_measurements(SHIPPED_TABLES))
    groups = tunable_groups(measurements)
    left_out = {
        model: Predictor.fit(each for each in measurements.values() if each.model != model)
        for model in dict.fromkeys(group.job.model for group in groups)
    }
    yield from published_replay(measurements, left_out)
    yield from group_replay(groups, left_out, planner.cost)
    yield from group_replay(groups, left_out, edge_cost)
