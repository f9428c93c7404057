"""The candidates as an Optuna study: a parameter for each setting, and memory as the constraint."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import optuna
from optuna.distributions import IntDistribution
from optuna.trial import FrozenTrial, TrialState

from vramplan.core import Tuning

_OVER_LIMIT = "share_over_the_memory_limit"


class Study:
    """A parameter's value is the setting's rank among its values, so that neighbours are near.

    `names` are the settings that tell the candidates apart: the accumulation follows from the
    micro-batch, so it is none.
    """

    def __init__(self, tunings: Sequence[Tuning]) -> None:
        self.names = _telling_names(tunings)
        values = {n: sorted({each.get(n) for each in tunings}, key=_order) for n in self.names}
        self._ranks = [{n: values[n].index(each.get(n)) for n in self.names} for each in tunings]
        self._space = {name: IntDistribution(0, len(values[name]) - 1) for name in self.names}
        with _quietly():
            sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=0)
            self._study = optuna.create_study(sampler=sampler, direction="maximize")

    @property
    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(states=(TrialState.COMPLETE,))

    def enqueued(self, index: int) -> optuna.Trial:
        """A trial of the candidate that the predictor picked."""
        with _quietly():
            self._study.enqueue_trial(self._ranks[index])
            return self._study.ask(dict(self._space))

    def sampled(self, allowed: Collection[int]) -> tuple[optuna.Trial, int]:
        """The sampler's choice among these. Each parameter ranges over what the last ones leave."""
        with _quietly():
            trial, left = self._study.ask(), list(allowed)
            for name in self.names:
                ranks = {self._ranks[index][name] for index in left}
                drawn = trial.suggest_int(name, min(ranks), max(ranks))
                nearest = min(sorted(ranks), key=lambda rank: abs(rank - drawn))
                left = [index for index in left if self._ranks[index][name] == nearest]
            if trial.params == self._ranks[left[0]]:
                return trial, left[0]
            self._study.tell(trial, state=TrialState.FAIL)  # It fell between two candidates.
        return self.enqueued(left[0]), left[0]

    def tell(self, trial: optuna.Trial, speed: float, share_over_limit: float) -> None:
        with _quietly():
            trial.set_constraint(_OVER_LIMIT, share_over_limit)
            self._study.tell(trial, speed)

    def drop(self, trial: optuna.Trial) -> None:
        with _quietly():
            self._study.tell(trial, state=TrialState.FAIL)


def _telling_names(tunings: Sequence[Tuning]) -> list[str]:
    names: list[str] = []
    groups = 1
    for name in dict.fromkeys(name for each in tunings for name in each):
        count = len({tuple(each.get(n) for n in (*names, name)) for each in tunings})
        names += [name] * (count > groups)
        groups = count
    return names


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (-1, str(value))


@contextmanager
def _quietly() -> Iterator[None]:
    """Without Optuna's announcements. The caller's own verbosity is put back."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
