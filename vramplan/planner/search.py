"""Searching a job's space with the predictor. Nothing here runs anything."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import takewhile
from operator import attrgetter

from vramplan.core import Hardware, InputError, Job, Prediction, Tuning
from vramplan.core.carriage import precision_problem
from vramplan.core.plan import Candidate
from vramplan.core.settings.declare import OFFLINE
from vramplan.predictor import Predictor

MAX_CANDIDATES = 4
# Approval is about crashes. A recommendation should also keep the margin, where any can.
LIKELY_FIT = 0.9
# Candidates that agree in these are too alike to be alternatives to each other.
_LAYOUT_SETTINGS = (
    "parameter_offload",
    "rollout_tp_size",
    "sequence_parallel_size",
    "strategy",
    "gradient_checkpointing",
    "precompute_ref_log_probs",
    "free_cache_engine",
    "devices_per_replica",
)
# Chosen margins of the ranking, which docs/plan.md explains.
_ROOMIER_BY_SHARE_OF_CAPACITY = 0.04
_UNMEASURED_MUST_GAIN = 0.15


def cost(job: Job, hardware: Hardware, predictor: Predictor | None = None) -> float:
    """The predicted seconds of a step or a row, with the small handicap that decides ties.

    By default it is the shipped fit's, without the user's measurements.
    """
    seconds = (predictor or _shipped_predictor()).step_seconds(job, hardware)
    return seconds * (1 + job.tool.space.handicap(job))


@cache
def _shipped_predictor() -> Predictor:
    return Predictor.load(learned=False)


def ladders(
    job: Job, hardware: Hardware, predictor: Predictor | None = None
) -> Sequence[Sequence[Tuning]]:
    """The framework's choices. Along one ladder, memory rises and time falls."""
    offered = job.tool.space.ladders(job, hardware)
    if not job.tool.takes_first_fit or len(offered) == 1:
        return offered
    predict = (predictor or Predictor.load()).predict_memory
    fitting = (each for each in offered if predict(job.replace(**each[0]), hardware).approved)
    return [next(fitting, offered[-1])]


def tunings(job: Job, hardware: Hardware, predictor: Predictor | None = None) -> list[Tuning]:
    """Every valid choice of the tunables that the job does not pin, fastest first."""
    rungs = (rung for ladder in ladders(job, hardware, predictor) for rung in ladder)
    tuned = [(rung, job.replace(**rung)) for rung in rungs]
    valid = [
        (cost(each, hardware, predictor), rung)
        for rung, each in tuned
        if not problems(each, hardware)
    ]
    return [rung for _, rung in sorted(valid, key=lambda pair: pair[0])]


class _Option:
    """One tuning. Most are never looked at, so everything about it is worked out on demand."""

    def __init__(self, search: "Search", tuning: Tuning) -> None:
        self._search = search
        self.tuning = tuning

    @cached_property
    def job(self) -> Job:
        return self._search.job.replace(**self.tuning)

    @cached_property
    def problems(self) -> list[str]:
        return problems(self.job, self._search.hardware)

    @cached_property
    def cost(self) -> float:
        return cost(self.job, self._search.hardware, self._search.predictor)

    @cached_property
    def prediction(self) -> Prediction:
        return self._search.predictor.predict_memory(self.job, self._search.hardware)

    @property
    def cost_with_risk(self) -> float:
        """A run that fails loses half of itself on average, so a tight fit must be faster. So
        must settings that were never measured, whose speed rests on formulas alone."""
        is_unmeasured = self.prediction.basis == "extrapolated"
        risk = (1 - self.prediction.p_fit_if_modelled) / 2 + is_unmeasured * _UNMEASURED_MUST_GAIN
        return self.cost * (1 + risk)

    @property
    def is_approved(self) -> bool:
        return not self.problems and self.prediction.approved

    def is_likely(self, least_p_fit: float) -> bool:
        return self.is_approved and self.prediction.p_fit_if_modelled >= least_p_fit

    @property
    def layout(self) -> tuple[object, ...]:
        return tuple(self.tuning.get(name) for name in _LAYOUT_SETTINGS)

    def candidate(self) -> Candidate:
        job, hardware = self.job, self._search.hardware
        why = job.tool.space.why(job, hardware) if self.is_approved else ""
        prediction = self._search.predictor.with_time(self.prediction, job, hardware)
        return Candidate(tuned=self.tuning, prediction=prediction, why=why)


class Search:
    """The predictor's search over one job's space."""

    def __init__(self, job: Job, hardware: Hardware, predictor: Predictor) -> None:
        self.job, self.hardware, self.predictor = job, hardware, predictor
        offered = filter(None, ladders(job, hardware, predictor))
        self._ladders = [[_Option(self, rung) for rung in ladder] for ladder in offered]
        if job.kind in OFFLINE and job.settings.mean_length:
            self._ladders = list(map(_up_to_fastest, self._ladders))

    def anything_fits(self) -> bool:
        return any(_fastest(ladder, None, least_p_fit=0) for ladder in reversed(self._ladders))

    def candidates(self) -> list[Candidate]:
        """The fastest approved tuning and real alternatives to it; else the nearest misses."""
        return [option.candidate() for option in self._approved() or self._nearest_misses()]

    def least_mib(self) -> dict[str, float]:
        """Each stage at its lowest, over all tunings that start."""
        valid = [ladder[0].prediction for ladder in self._ladders if not ladder[0].problems]
        least: dict[str, float] = {}
        for prediction in [each for each in valid if not each.refusal] or valid:
            least |= {at: min(mib, least.get(at, mib)) for at, mib in prediction.stages.items()}
        return least

    def _approved(self) -> list[_Option]:
        by_layout = self._fastest_of_each_layout(LIKELY_FIT) or self._fastest_of_each_layout(0)
        by_rank = attrgetter("cost_with_risk")
        refined = (self._raise_side_batches(self._top_up_engine(each)) for each in by_layout)
        chosen = _first_of_each_layout(sorted(refined, key=by_rank))
        while chosen and len(chosen) < MAX_CANDIDATES and (roomier := self._roomier_than(chosen)):
            chosen.append(roomier)
        return sorted(chosen, key=by_rank)

    def _fastest_of_each_layout(self, least_p_fit: float) -> list[_Option]:
        fastest: dict[tuple[object, ...], _Option] = {}
        # The most promising first, so that most of the others need no prediction.
        for ladder in sorted(self._ladders, key=lambda ladder: ladder[-1].cost):
            layout = (*ladder[0].layout, ladder[0].tuning.get("optimizer_offload"))
            if option := _fastest(ladder, to_beat=fastest.get(layout), least_p_fit=least_p_fit):
                fastest[layout] = option
        return list(fastest.values())

    def _roomier_than(self, chosen: Sequence[_Option]) -> _Option | None:
        """The winner's layout with clearly more to spare: a fallback if the winner is too tight."""
        layout = chosen[0].layout
        lowest_mib = min(each.prediction.peak_mib for each in chosen if each.layout == layout)
        step_mib = _ROOMIER_BY_SHARE_OF_CAPACITY * min(self.hardware.capacity_mib, 2 * lowest_mib)
        best = None
        for ladder in self._ladders:
            if ladder[0].layout == layout:
                best = _fastest(ladder, to_beat=best, most_mib=lowest_mib - step_mib) or best
        return best

    def _top_up_engine(self, option: _Option) -> _Option:
        """Between the grid's steps: where the weights take most of vLLM's share, 1% is a lot."""
        name = "vllm_gpu_memory_utilization"
        if name not in option.tuning or self.job.kind == "serve":
            return option
        shares = (round(option.tuning[name] + percent / 100, 2) for percent in range(1, 5))
        raised = [_Option(self, option.tuning | {name: share}) for share in shares]
        faster = takewhile(lambda each: each.cost < option.cost, raised)
        safe = [each for each in faster if each.is_likely(LIKELY_FIT)]
        return min([option, *safe], key=attrgetter("cost_with_risk"))

    def _raise_side_batches(self, option: _Option) -> _Option:
        """The option with its side batches raised.

        The gain is small, so past half the memory they stay under the peak of the other stages.
        """
        for ladder in self.job.tool.space.side_ladders(self.job, self.hardware, option.tuning):
            raised = [_Option(self, option.tuning | rung) for rung in ladder]
            most_mib = max(option.prediction.peak_mib, self.hardware.limit_mib / 2)
            option = _fastest(raised, to_beat=option, most_mib=most_mib) or option
        return option

    def _nearest_misses(self) -> list[_Option]:
        smallest = [ladder[0] for ladder in self._ladders]
        valid = [option for option in smallest if not option.problems]
        if not valid:
            closest = min(smallest, key=lambda option: len(option.problems))
            raise InputError(" ".join(closest.problems))
        return _first_of_each_layout(sorted(valid, key=_distance_from_fitting))


def _up_to_fastest(ladder: list[_Option]) -> list[_Option]:
    """Rows of varying length are padded to a pass's longest, so past some size time rises again."""
    return ladder[: 1 + ladder.index(min(ladder, key=attrgetter("cost")))]


def _first_of_each_layout(ranked: Sequence[_Option]) -> list[_Option]:
    """The best few, with a place left for a roomier one."""
    first: dict[tuple[object, ...], _Option] = {}
    for option in ranked:
        first.setdefault(option.layout, option)
    return list(first.values())[: MAX_CANDIDATES - 1]


def _fastest(
    ladder: Sequence[_Option],
    to_beat: _Option | None,
    most_mib: float = float("inf"),
    least_p_fit: float = LIKELY_FIT,
) -> _Option | None:
    """The fastest rung that is likely to fit, if it is faster than `to_beat`.

    Only the peak is sure to rise along a ladder: far from the data, a small batch is uncertain too.
    """

    def is_too_large(option: _Option) -> bool:
        if option.problems:
            return True
        return option.prediction.label != "within_margin" or option.prediction.peak_mib > most_mib

    bar = to_beat.cost if to_beat else float("inf")
    if not ladder or ladder[-1].cost >= bar:
        return None
    first = bisect_left(ladder, True, key=lambda option: option.cost < bar) if to_beat else 0
    if is_too_large(ladder[first]):
        return None
    end = bisect_left(ladder, True, lo=first + 1, key=is_too_large)
    # Stable, so of rungs that each hold the whole batch, the smallest comes first.
    by_cost = sorted(ladder[first:end], key=attrgetter("cost"))
    return next((option for option in by_cost if option.is_likely(least_p_fit)), None)


def _distance_from_fitting(option: _Option) -> tuple[float, bool, float, float]:
    prediction = option.prediction
    # A refusal that a higher utilization would lift must not hide the stage that blocks.
    is_refused = prediction.refusal is not None
    return -round(prediction.p_fit, 2), is_refused, prediction.shortfall_mib, option.cost


def problems(job: Job, hardware: Hardware) -> list[str]:
    """Every rule that these settings break, whatever the memory."""
    of_card = precision_problem(job, hardware)
    return [*job.tool.rules.problems(job, hardware), *filter(None, [of_card])]
