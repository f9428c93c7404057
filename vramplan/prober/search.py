"""The search for the fastest candidate that keeps the margin.

It does not know what a trial is: the built-in engine, the user's command or a recorded run.
"""

from collections.abc import Callable, Iterator, Sequence

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from vramplan import planner
from vramplan.core import Hardware, Job, Prediction, Tuning
from vramplan.core.plan import Outcome
from vramplan.predictor import Predictor
from vramplan.prober.budget import Budget
from vramplan.prober.observation import LABELS, Observation
from vramplan.prober.sampler import PARAMETER, PredictorSampler

_STATES: dict[Outcome, TrialState] = {
    "within_margin": TrialState.COMPLETE,
    "above_margin": TrialState.PRUNED,
    "memory_failure": TrialState.PRUNED,
    "timeout": TrialState.FAIL,
    "error": TrialState.FAIL,
}


class TrialSearch:
    """A search over `tunings` of the job for the lowest `cost`. Their order breaks ties."""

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
        self._labels: dict[int, Outcome] = {}
        self._space: dict[str, BaseDistribution] = {
            PARAMETER: CategoricalDistribution([*range(len(order)), None])
        }
        self._study = _quiet_study(PredictorSampler(self._costs, self._predict))
        self.stop_reason = ""

    @property
    def best(self) -> Tuning | None:
        """The fastest candidate that a trial confirmed."""
        confirmed = [index for index, label in self._labels.items() if label == "within_margin"]
        return self._tunings[min(confirmed)] if confirmed else None

    def prediction(self, tuned: Tuning) -> Prediction:
        """The prediction, corrected by the trials. A tried candidate has its trial's label."""
        return self._predict(self._tunings.index(tuned))

    def queue(self, tuned: Tuning) -> None:
        """Try this candidate before the sampler has a say."""
        self._study.enqueue_trial({PARAMETER: self._tunings.index(tuned)})

    def recall(self, tuned: Tuning, outcome: Outcome) -> None:
        """Take in a trial of an earlier probe, whose measurement the predictor has already."""
        self.queue(tuned)
        self._tell(self._study.ask(self._space), Observation(outcome, seconds=0))

    def peek(self) -> Tuning | None:
        """The candidate that would be tried next. Not for use while some are queued."""
        trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)
        index = trial.params[PARAMETER]
        return None if index is None else self._tunings[index]

    def run(
        self, attempt: Callable[[Tuning], Observation], budget: Budget
    ) -> Iterator[tuple[Tuning, Observation]]:
        """Yield each trial as it ends. Afterwards `stop_reason` says why there was no other."""
        observations: list[Observation] = []
        while not (reason := _reason_to_stop(observations, budget)):
            trial = self._study.ask(self._space)
            if (index := trial.params[PARAMETER]) is None:
                self._study.tell(trial, state=TrialState.FAIL)
                aim = "fit" if self.best is None else "be faster and fit"
                reason = f"nothing else is likely to {aim}"
                break
            observations.append(attempt(self._tunings[index]))
            self._tell(trial, observations[-1])
            yield self._tunings[index], observations[-1]
        self.stop_reason = reason

    def _tell(self, trial: optuna.Trial, observation: Observation) -> None:
        index, state = trial.params[PARAMETER], _STATES[observation.outcome]
        self._study.tell(trial, self._costs[index] if state == TrialState.COMPLETE else None, state)
        if observation.outcome in LABELS:
            self._labels[index] = observation.outcome
        if observation.measurement is not None:
            self._predictor = self._predictor.with_measurements([observation.measurement])
            self._predictions.clear()

    def _predict(self, index: int) -> Prediction:
        if index not in self._predictions:
            job = self._job.replace(**self._tunings[index])
            self._predictions[index] = self._predictor.predict(job, self._hardware)
        if (label := self._labels.get(index)) is None:
            return self._predictions[index]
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


def _quiet_study(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    """A study that Optuna does not announce. The caller's own verbosity is put back."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)
