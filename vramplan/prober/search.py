"""The search for the fastest candidate that keeps the margin.

It does not know what a trial is: the built-in engine, the user's command or a recorded run.
"""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import msgspec
import optuna

from vramplan import planner
from vramplan.core import Hardware, Job, Prediction, Tuning
from vramplan.predictor import Predictor
from vramplan.prober import picks
from vramplan.prober.budget import Budget
from vramplan.prober.observation import LABELS, Observation
from vramplan.prober.outlook import Outlook
from vramplan.prober.study import Study

_LEAST_EXCESS = 0.01
"""A miss is over the limit, though a failure's last reading may be under it."""


class TrialSearch:
    """A search over `tunings` of the job. `cost` predicts their time; their order breaks ties."""

    def __init__(
        self,
        job: Job,
        hardware: Hardware,
        tunings: Sequence[Tuning],
        predictor: Predictor,
        cost: Callable[[Job, Hardware], float] = planner.cost,
    ) -> None:
        self._job = job
        self._hardware = hardware
        self._predictor = predictor
        costs = [cost(job.replace(**tuned), hardware) for tuned in tunings]
        order = sorted(range(len(tunings)), key=costs.__getitem__)
        self._tunings = [tunings[index] for index in order]
        self._costs = [costs[index] for index in order]
        self._predictions: dict[int, Prediction] = {}
        self._seen: dict[int, Observation] = {}
        self._queue: list[int] = []
        self._outlook: Outlook | None = None
        self.study = Study(self._tunings)
        self.stop_reason = ""

    @property
    def best(self) -> Tuning | None:
        """The fastest candidate that a trial confirmed."""
        return None if self._best is None else self._tunings[self._best]

    def prediction(self, tuned: Tuning) -> Prediction:
        """The prediction, corrected by the trials. A tried candidate has its trial's label."""
        return self._predict(self._tunings.index(tuned))

    def queue(self, tuned: Tuning) -> None:
        """Try this candidate before any other."""
        self._queue.append(self._tunings.index(tuned))

    def recall(self, tuned: Tuning, observation: Observation) -> None:
        """Take in a trial of an earlier probe, whose measurement the predictor has already."""
        index = self._tunings.index(tuned)
        self._tell(self.study.enqueued(index), index, observation)

    def peek(self) -> Tuning | None:
        """The most promising of the candidates that are worth a trial, if any is."""
        return next((self._tunings[index] for index in self._worth_trying()), None)

    def run(
        self, attempt: Callable[[Tuning], Observation], budget: Budget
    ) -> Iterator[tuple[Tuning, Observation]]:
        """Yield each trial as it ends. Afterwards `stop_reason` says why there was no other."""
        observations: list[Observation] = []
        while not (reason := _reason_to_stop(observations, budget)):
            if not (allowed := self._worth_trying()):
                reason = self._why_none()
                break
            trial, index = self._ask(allowed)
            observations.append(attempt(self._tunings[index]))
            self._tell(trial, index, observations[-1])
            yield self._tunings[index], observations[-1]
        self.stop_reason = reason

    @property
    def _best(self) -> int | None:
        confirmed = [i for i in sorted(self._seen) if self._seen[i].outcome == "within_margin"]
        return min(confirmed, key=self._seconds, default=None)

    def _seconds(self, index: int) -> float:
        return self._outlook.run_seconds(index) if self._outlook else self._costs[index]

    def _worth_trying(self, must_pay: bool = True) -> list[int]:
        untried = [index for index in range(len(self._tunings)) if index not in self._seen]
        if queued := [index for index in self._queue if index in untried]:
            return queued[:1]
        if (best := self._best) is None:
            pick = picks.safe_pick(untried, list(self._seen), self._predict)
            return [] if pick is None else [pick]
        least = picks.MIN_EXPECTED_SAVING
        if self._outlook is None:
            savings = picks.predicted_savings(untried, best, self._costs)
            return list(picks.best_bets(savings, self._predict, least))[:1]
        if must_pay:
            trial_seconds = fmean(each.seconds for each in self._seen.values() if each.speed)
            least = max(least, trial_seconds / self._seconds(best))
        savings = picks.measured_savings(untried, best, self._outlook)
        return list(picks.best_bets(savings, self._predict, least))

    def _ask(self, allowed: list[int]) -> tuple[optuna.Trial, int]:
        """What the predictor takes for faster goes first. Among the rest, Optuna chooses."""
        if self._best is None or allowed[0] < self._best or len(allowed) == 1:
            return self.study.enqueued(allowed[0]), allowed[0]
        return self.study.sampled(allowed)

    def _why_none(self) -> str:
        if self._best is None:
            return "nothing else is likely to fit"
        if self._worth_trying(must_pay=False):
            return "the time that another trial may save would not pay for it"
        return "nothing else is likely to be faster and fit"

    def _tell(self, trial: optuna.Trial, index: int, observation: Observation) -> None:
        if observation.outcome not in LABELS:
            return self.study.drop(trial)
        self._seen[index] = observation
        if speeds := {index: each.speed for index, each in self._seen.items() if each.speed}:
            self._outlook = Outlook(self._tunings, self.study.names, self._costs, speeds)
        excess = (observation.peak_mib or 0) / self._hardware.limit_mib - 1
        fits = observation.outcome == "within_margin"
        runs_a_second = 1 / observation.speed.run_seconds if observation.speed else 0.0
        self.study.tell(
            trial, runs_a_second, min(excess, 0) if fits else max(excess, _LEAST_EXCESS)
        )
        if observation.measurement is not None:
            self._predictor = self._predictor.with_measurements([observation.measurement])
            self._predictions.clear()
        return None

    def _predict(self, index: int) -> Prediction:
        if index not in self._predictions:
            job = self._job.replace(**self._tunings[index])
            self._predictions[index] = self._predictor.predict(job, self._hardware)
        if index not in self._seen:
            return self._predictions[index]
        label = self._seen[index].outcome
        return msgspec.structs.replace(
            self._predictions[index], label=label, approved=label == "within_margin"
        )


def _reason_to_stop(observations: list[Observation], budget: Budget) -> str:
    outcomes = [observation.outcome for observation in observations]
    if "error" in outcomes:
        return "a trial failed, and not for lack of device memory"
    if "timeout" in outcomes or budget.left_seconds <= 0:
        return "the budget is spent"
    if budget.attempts is not None and len(observations) >= budget.attempts:
        return "the attempts are spent"
    finished = [each.seconds for each in observations if each.outcome != "memory_failure"]
    if budget.left_seconds < min(finished, default=0):
        return "the rest of the budget cannot hold another trial"
    return ""
