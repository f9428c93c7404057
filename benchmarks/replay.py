"""The probe's own search, with RLVRAMBench's recorded GPU runs as its trials.

A trial reveals what a real probe would see of one run: its outcome, peak and failing stage.
A pick is judged by its recorded time, which no search sees.
"""

import csv
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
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


def step_times(runs: list[Run]) -> list[float]:
    return [float(run["step_seconds"]) for run in runs if run["step_seconds"]]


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
    confirmed: Tuning | None
    unusable: bool
    attempts: int

    @classmethod
    def of(cls, group: Group, confirmed: Tuning | None, attempts: int) -> "Ending":
        unusable = confirmed is not None and not group.setting(confirmed).usable
        return cls(confirmed, unusable, attempts)


def timed_groups(groups: list[Group]) -> list[Group]:
    """Those with a choice of timed settings, without the usable ones whose time is unpublished."""

    def is_timed(setting: Setting) -> bool:
        return len(step_times(setting.runs)) >= DRAWS

    return [
        replace(group, settings=[s for s in group.settings if is_timed(s) or not s.usable])
        for group in groups
        if sum(each.usable and is_timed(each) for each in group.settings) > 1
    ]


def slowdown(group: Group, pick: Tuning | None, draw: int) -> float:
    """The pick's time in that draw over the fastest usable one's. A miss counts as the slowest."""
    usable = [each for each in group.settings if each.usable]
    seconds = [step_times(each.runs)[draw] for each in usable]
    picked = (own for own, each in zip(seconds, usable, strict=True) if each.tuned == pick)
    return next(picked, max(seconds)) / min(seconds)


def pick_by_other_seeds(group: Group, draw: int) -> Tuning:
    """What one would choose who had run every setting, and knew which are usable."""

    def mean_of_others(setting: Setting) -> float:
        seconds = step_times(setting.runs)
        return fmean(seconds[:draw] + seconds[draw + 1 :])

    return min((each for each in group.settings if each.usable), key=mean_of_others).tuned


def predicted_pick(group: Group, predictor: Predictor) -> Tuning | None:
    """Without any trial: the fastest that is approved."""
    jobs = ((each.tuned, group.job.replace(**each.tuned)) for each in group.settings)
    return next((t for t, job in jobs if predictor.predict(job, group.hardware).approved), None)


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


def edge_cost(job: Job, hardware: Hardware, predictor: Predictor) -> float:
    """As if a tenth more for vLLM saved 5% of a step, which puts the best at memory's very edge.

    In these small steps a higher utilization gains nothing, so the best mostly has room to spare.
    """
    share = job.settings.vllm_gpu_memory_utilization
    return planner.cost(job, hardware, predictor) * (1 - 0.5 * share)


def ranked(groups: list[Group], left_out: dict[str, Predictor], cost: Callable) -> list[Group]:
    """By a time that has not seen the group's model either."""
    return [group.ranked_by(partial(cost, predictor=left_out[group.job.model])) for group in groups]


def endings_of(group: Group, predictor: Predictor) -> dict[str, list[Ending]]:
    endings = {"probe": [replay_ours(group, predictor, draw) for draw in range(DRAWS)]}
    for policy in (bisection, random_order, plain_optuna):
        endings[policy.__name__] = [replay_peer(group, policy, seed) for seed in range(PEER_SEEDS)]
    return endings


def speed_replay(groups: list[Group], left_out: dict[str, Predictor]) -> Iterator[Result]:
    """Every pick is scored in every draw."""
    slowdowns = defaultdict(list)
    for group in ranked(timed_groups(groups), left_out, planner.cost):
        predictor = left_out[group.job.model]
        picks = {
            name: [e.confirmed for e in own] for name, own in endings_of(group, predictor).items()
        }
        picks["no trial"] = [predicted_pick(group, predictor)]
        for draw in range(DRAWS):
            for name, own in (picks | {"other seeds": [pick_by_other_seeds(group, draw)]}).items():
                slowdowns[name] += [slowdown(group, pick, draw) for pick in own]
    print(f"replay: {len(timed_groups(groups))} groups have times", file=sys.stderr)
    for name, own in slowdowns.items():
        most = fmean(slowdowns["other seeds"]) if name in ("probe", "no trial") else None
        yield Result(f"replay: time over the fastest, {name}", (fmean(own),), "ratio", most, False)


def safety_replay(
    groups: list[Group], left_out: dict[str, Predictor], cost: Callable
) -> Iterator[Result]:
    title = "replay" if cost is planner.cost else "replay at the edge"
    by_group = [
        endings_of(each, left_out[each.job.model]) for each in ranked(groups, left_out, cost)
    ]
    for name in by_group[0]:
        own = [ending for endings in by_group for ending in endings[name]]
        unusable, none = fmean(e.unusable for e in own), fmean(e.confirmed is None for e in own)
        print(
            f"{title}, {len(groups)} groups, {name}: unusable {unusable:.1%}, none {none:.1%}, "
            f"{fmean(each.attempts for each in own):.2f} attempts",
            file=sys.stderr,
        )
        if name == "probe":
            least = 1.0 if cost is planner.cost else None
            yield Result(f"{title}: never unusable", (1 - unusable,), "share", least)


def measure(options: Options) -> Iterator[Result]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    measurements = dict(named_measurements(SHIPPED_TABLES))
    groups = tunable_groups(measurements)
    left_out = {
        model: Predictor.fit(each for each in measurements.values() if each.model != model)
        for model in dict.fromkeys(group.job.model for group in groups)
    }
    yield from published_replay(measurements, left_out)
    yield from speed_replay(groups, left_out)
    yield from safety_replay(groups, left_out, planner.cost)
    yield from safety_replay(groups, left_out, edge_cost)
