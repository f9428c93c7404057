"""An Optuna sampler whose model of the search space is the memory predictor.

Optuna's own samplers need tens of trials to learn where memory ends. Here a trial costs minutes
on every GPU, and the predictor knows roughly where before the first one.
"""

from collections.abc import Callable, Sequence

import optuna
from optuna.trial import TrialState

from vramplan.core import Prediction

PARAMETER = "candidate"
MIN_CHANCE = 0.05
"""The chance of fitting under which a candidate is ruled out."""
MIN_CHANCE_TO_IMPROVE = 0.2
MIN_EXPECTED_SAVING = 0.01
"""The share of the run's time that one more launch must be expected to save."""
BACK_OFF = 0.9


class PredictorSampler(optuna.samplers.RandomSampler):
    """A sampler that picks the index of the candidate to try, or None if none is worth a launch.

    `costs` rises with the index. A complete trial kept the margin; a pruned one did not.
    Of its base it keeps only that parameters are sampled one by one; nothing is random.
    """

    def __init__(self, costs: Sequence[float], predict: Callable[[int], Prediction]) -> None:
        super().__init__()
        self._costs = costs
        self._predict = predict

    def sample_independent(self, study: optuna.Study, *_: object, **__: object) -> int | None:
        confirmed = _indices(study, TrialState.COMPLETE)
        missed = _indices(study, TrialState.PRUNED)
        untried = [i for i in range(len(self._costs)) if i not in confirmed and i not in missed]
        if confirmed:
            return self._best_bet(untried, self._costs[min(confirmed)])
        return self._safe_pick(untried, missed)

    def _safe_pick(self, untried: list[int], missed: list[int]) -> int | None:
        """The fastest candidate that the predictor approves, else the likeliest to fit.

        A failure tells only that the need is above the capacity, not by how much. So from the
        second one on, each step down is twice as long as the last.
        """
        ceiling_mib = float("inf")
        if len(missed) > 1:
            lowest_miss_mib = min(self._predict(index).peak_mib for index in missed)
            ceiling_mib = lowest_miss_mib * BACK_OFF ** (2 ** min(len(missed) - 1, 8))
        for index in untried:
            prediction = self._predict(index)
            if prediction.approved and prediction.peak_mib <= ceiling_mib:
                return index
        possible = [index for index in untried if self._predict(index).p_fit >= MIN_CHANCE]
        if not possible and len(missed) == 1:
            # One miss cannot tell which term was wrong, so it never rules out the smallest setting.
            miss_mib = self._predict(missed[0]).peak_mib
            possible = [index for index in untried if self._predict(index).peak_mib < miss_mib]
        safety = {i: (self._predict(i).p_fit, -self._predict(i).peak_mib) for i in possible}
        return max(safety, key=safety.__getitem__, default=None)

    def _best_bet(self, untried: list[int], confirmed_cost: float) -> int | None:
        """The candidate of most expected gain: its chance of fitting times the time saved."""
        choice, highest = None, MIN_EXPECTED_SAVING
        for index in untried:
            saving = 1 - self._costs[index] / confirmed_cost
            if saving <= highest:
                break
            p_fit = self._predict(index).p_fit
            if p_fit >= MIN_CHANCE_TO_IMPROVE and p_fit * saving > highest:
                choice, highest = index, p_fit * saving
        return choice


def _indices(study: optuna.Study, state: TrialState) -> list[int]:
    return [trial.params[PARAMETER] for trial in study.get_trials(False, (state,))]
