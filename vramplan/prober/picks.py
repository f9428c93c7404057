"""The predictor's part in the search: what to try first, and what is worth a launch at all.

Optuna's samplers need tens of trials to learn where memory ends. Here a trial costs minutes on
every GPU, and the predictor knows roughly where before the first one. Candidates go by their index,
with which the predicted time rises.
"""

from collections.abc import Callable, Sequence

from vramplan.core import Prediction
from vramplan.prober.outlook import Outlook

MIN_CHANCE = 0.05
"""The chance of fitting under which a candidate is ruled out."""
MIN_CHANCE_TO_IMPROVE = 0.2
"""Of fitting, once another is confirmed."""
MIN_CHANCE_PAST_NOISE = 0.1
MIN_EXPECTED_SAVING = 0.01
"""The share of the run's time that one more launch must be expected to save."""
SHARE_OF_BEST_BET = 0.6
"""A candidate that promises less than this much of another's saving waits for that one."""
BACK_OFF = 0.9

Predict = Callable[[int], Prediction]


def safe_pick(untried: list[int], missed: list[int], predict: Predict) -> int | None:
    """The fastest candidate that the predictor approves, else the likeliest to fit.

    A failure tells only that the need is above the capacity, not by how much. So from the
    second one on, each step down is twice as long as the last.
    """
    ceiling_mib = float("inf")
    if len(missed) > 1:
        lowest_miss_mib = min(predict(index).peak_mib for index in missed)
        ceiling_mib = lowest_miss_mib * BACK_OFF ** (2 ** min(len(missed) - 1, 8))
    for index in untried:
        prediction = predict(index)
        if prediction.approved and prediction.peak_mib <= ceiling_mib:
            return index
    possible = [index for index in untried if predict(index).p_fit >= MIN_CHANCE]
    if not possible and len(missed) == 1:
        # One miss cannot tell which term was wrong, so it never rules out the smallest setting.
        miss_mib = predict(missed[0]).peak_mib
        possible = [index for index in untried if predict(index).peak_mib < miss_mib]
    safety = {index: (predict(index).p_fit, -predict(index).peak_mib) for index in possible}
    return max(safety, key=safety.__getitem__, default=None)


def predicted_savings(untried: list[int], best: int, costs: Sequence[float]) -> dict[int, float]:
    """Shares of the best's time, where no trial was timed."""
    return {index: 1 - costs[index] / costs[best] for index in untried}


def measured_savings(untried: list[int], best: int, outlook: Outlook) -> dict[int, float]:
    """The same, of those that may be faster by more than the noise."""
    savings = {index: outlook.saving(index, best) for index in untried}
    return {
        index: saving.expected
        for index, saving in savings.items()
        if saving.chance_past_noise >= MIN_CHANCE_PAST_NOISE
    }


def best_bets(savings: dict[int, float], predict: Predict, least: float) -> dict[int, float]:
    """The candidates of most expected gain, the chance of fitting times the saving; best first."""
    gains: dict[int, float] = {}
    for index in sorted(savings, key=lambda index: -savings[index]):
        if savings[index] <= least:
            break
        p_fit = predict(index).p_fit
        if p_fit >= MIN_CHANCE_TO_IMPROVE and p_fit * savings[index] > least:
            gains[index] = p_fit * savings[index]
            least = max(least, SHARE_OF_BEST_BET * gains[index])
    ranked = sorted(gains, key=lambda index: -gains[index])
    return {index: gains[index] for index in ranked if gains[index] >= least}
