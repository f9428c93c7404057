"""A job's stages with their uncertainty, and the verdict that follows from them."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from vramplan.core import Footprint, Hardware, Job, format_mib
from vramplan.core.carriage import as_launched
from vramplan.core.footprint import Admission, Stages, Terms
from vramplan.core.framework import Framework
from vramplan.core.hardware import GPU_MARGIN_MIB
from vramplan.core.prediction import HIGHEST_CHANCE, Basis, Label, Prediction
from vramplan.core.versions import version_notes
from vramplan.memory.terms import CACHED, OUTSIDE_TORCH, needed

NORMAL_90 = 1.645
"""Standard deviations in half of a 90% interval."""
# Errors have heavier tails than a normal's, so chances come from a logistic of the same interval.
_LOGISTIC_90 = math.log(0.95 / 0.05)

_BELOW_THE_INTERVALS_TOP = 0.95

# What approving costs, where running well gains 1. A policy: a crash must be under 2% likely.
_CRASH_COST = 50
_ABOVE_MARGIN_COST = 2
# How often a setting that was seen to fit, or to fail, does so again.
_P_REPEATS = 0.99


@dataclass(slots=True)
class Estimate:
    """Filled in step by step: by the physics, the fit, then the user's measurements."""

    terms: Stages
    deviations_mib: dict[str, float]
    """One standard deviation of each stage."""
    admissions: tuple[Admission, ...]
    kv_cache_mib: float | None
    host_mib: float | None
    notes: list[str]
    need_deviations_mib: dict[str, float] = field(default_factory=dict)
    """Of each stage without what a full GPU gives back, where that is less."""
    possible_mib: dict[str, float] = field(default_factory=dict)
    """Each stage's `Footprint.possible`."""
    basis: Basis = "analytic"
    seen: Label | None = None
    """The label that a measurement proves, whatever the figures say."""

    @classmethod
    def of(cls, footprint: Footprint, terms: Stages, deviations_mib: Terms) -> "Estimate":
        shared = (footprint.admissions, footprint.kv_cache_mib, footprint.host_mib)
        return cls(terms, deviations_mib, *shared, list(footprint.notes))

    def stages(self) -> dict[str, float]:
        return {stage: sum(terms.values()) for stage, terms in self.terms.items()}

    def shift(self, stage: str, by_mib: float, term: str = "learned") -> None:
        """Move a stage through a term of its own, so that the others keep their meaning."""
        terms = self.terms[stage]
        self.terms[stage] = terms | {term: terms.get(term, 0.0) + by_mib}


def analytic(footprint: Footprint) -> Estimate:
    """An unfitted formula, with the error that its author states."""
    error, stages = footprint.relative_error, footprint.terms
    deviations_mib = {stage: error * sum(terms.values()) for stage, terms in stages.items()}
    return Estimate.of(footprint, dict(stages), deviations_mib)


class _Demand(NamedTuple):
    """What a stage takes where there is room, and what it cannot do without."""

    mib: float
    deviation_mib: float
    need_mib: float
    need_deviation_mib: float

    def level_mib(self, full_mib: float, deviations: float = 0) -> float:
        """What the device shows, that many deviations off. Cache stops growing at `full_mib`."""
        need_mib = self.need_mib + deviations * self.need_deviation_mib
        return max(0.0, need_mib, min(self.mib + deviations * self.deviation_mib, full_mib))


def judge(estimate: Estimate, job: Job, hardware: Hardware) -> Prediction:
    """The verdict: a label, the chance of fitting, and whether that is safe to recommend.

    The estimate of host RAM errs high, so it only warns, unless the job offloads into it.
    """
    settings, demands = job.settings, _demands(estimate, hardware)
    # A device whose allocator gives cache back ends somewhere between these two.
    capacity_mib = hardware.capacity_mib
    nearly_full_mib = max(hardware.limit_mib, capacity_mib - GPU_MARGIN_MIB)
    full_mib = (nearly_full_mib + capacity_mib) / 2
    stages = {stage: each.level_mib(full_mib) for stage, each in demands.items()}
    terms = {
        stage: each | _left_a_full_device(each, stages[stage] - demands[stage].mib)
        for stage, each in estimate.terms.items()
    }
    paged_mib = -min(each.get("paged_out", 0) for each in terms.values())
    if paged_mib:
        estimate.host_mib = (estimate.host_mib or 0) + paged_mib * hardware.gpus_per_node
        estimate.notes.append(
            f"The paged optimizer moves {format_mib(paged_mib)} to host RAM and back in each step, "
            "which is slow."
        )
    highest = max(stages, key=lambda stage: (stages[stage], demands[stage].need_mib))
    peak_mib = stages[highest]
    broken = (rule for rule in estimate.admissions if _excess_mib(rule) > 0)
    refusal = max(broken, key=_excess_mib, default=None)
    label = estimate.seen or ("memory_failure" if refusal else label_of(peak_mib, hardware))
    p_fit, p_crash = _chances(estimate, demands.values(), hardware)
    risk = _CRASH_COST * p_crash + _ABOVE_MARGIN_COST * (1 - p_fit - p_crash)
    low_mib = max(each.level_mib(nearly_full_mib, -NORMAL_90) for each in demands.values())
    high_mib = max(
        each._replace(mib=each.mib + estimate.possible_mib.get(stage, 0)).level_mib(
            capacity_mib, NORMAL_90
        )
        for stage, each in demands.items()
    )
    if high_mib > hardware.limit_mib and hardware.margin_mib and not estimate.seen:
        p_fit = min(p_fit, _BELOW_THE_INTERVALS_TOP)
    shortfall_mib = max(0, peak_mib - hardware.limit_mib, _excess_mib(refusal) if refusal else 0)
    host_warnings = _host_warnings(estimate, hardware)
    offloads = settings.parameter_offload or settings.optimizer_offload
    steps_on_host = settings.offload_policy or settings.optimizer_cpu_fraction
    lacks_host = host_warnings and (offloads or steps_on_host or settings.activation_offload)
    allocated_mib, reserved_mib = (None, None) if hardware.is_cpu else _counters(terms, job.tool)
    return Prediction(
        label=label,
        approved=label == "within_margin" and risk < p_fit and not lacks_host,
        p_fit=round(p_fit * (1 if estimate.seen else HIGHEST_CHANCE.get(estimate.basis, 1)), 4),
        peak_mib=round(peak_mib, 1),
        peak_low_mib=round(low_mib, 1),
        peak_high_mib=round(high_mib, 1),
        limiting_stage=refusal.stage if refusal else highest,
        stages={stage: round(mib, 1) for stage, mib in stages.items()},
        basis=estimate.basis,
        allocated_mib=allocated_mib,
        reserved_mib=reserved_mib,
        kv_cache_mib=None if estimate.kv_cache_mib is None else round(estimate.kv_cache_mib, 1),
        host_mib=None if estimate.host_mib is None else round(estimate.host_mib, 1),
        refusal=refusal.message if refusal else None,
        shortfall_mib=round(float(shortfall_mib), 1),
        terms=terms,
        notes=host_warnings + estimate.notes,
    )


def _left_a_full_device(terms: Terms, change_mib: float) -> Terms:
    """What a stage gives up, as negative terms. Pages go first: torch's counters never saw them."""
    paged_mib = max(change_mib, -terms.get("paged_optimizer_state", 0))
    parts = {"paged_out": paged_mib, "given_back": change_mib - paged_mib}
    return {name: mib for name, mib in parts.items() if mib < 0}


def counted(terms: Terms, tool: Framework, counter: str) -> Terms:
    """The terms that torch's `reserved` or `allocated` counter shows."""
    unseen = _unseen(tool, counter)
    return {name: mib for name, mib in terms.items() if name not in unseen}


def _unseen(tool: Framework, counter: str) -> frozenset[str]:
    cached = CACHED | tool.cached if counter == "allocated" else frozenset()
    return OUTSIDE_TORCH | tool.outside_torch | cached


def _counters(stages: Stages, tool: Framework) -> tuple[float, float]:
    """The highest allocated and reserved MiB. Corrections use up the cache first."""
    allocated_mib, reserved_mib = (
        max(
            0.0,
            *(
                sum(mib for name, mib in each.items() if name not in unseen)
                for each in stages.values()
            ),
        )
        for unseen in (_unseen(tool, "allocated"), _unseen(tool, "reserved"))
    )
    return round(min(allocated_mib, reserved_mib), 1), round(reserved_mib, 1)


def _demands(estimate: Estimate, hardware: Hardware) -> dict[str, _Demand]:
    """The CPU gives nothing back, and neither did a setting that was seen to fail."""
    gives_back = not hardware.is_cpu and estimate.seen != "memory_failure"
    demands = {}
    for stage, terms in estimate.terms.items():
        mib, deviation_mib = sum(terms.values()), estimate.deviations_mib[stage]
        need_mib = sum(needed(terms).values()) if gives_back else mib
        of_need_mib = estimate.need_deviations_mib.get(stage, math.inf) if gives_back else math.inf
        demands[stage] = _Demand(mib, deviation_mib, need_mib, min(deviation_mib, of_need_mib))
    return demands


def label_of(peak_mib: float, hardware: Hardware) -> Label:
    if peak_mib <= hardware.limit_mib:
        return "within_margin"
    return "above_margin" if peak_mib <= hardware.capacity_mib else "memory_failure"


def p_admitted(admission: Admission) -> float:
    return _p_below(admission.need_mib, admission.available_mib, admission.error_mib)


def _host_warnings(estimate: Estimate, hardware: Hardware) -> list[str]:
    """A lack of host RAM, which the label leaves out. A run seen to finish had enough."""
    need_mib, have_mib = estimate.host_mib, hardware.host_memory_mib
    if not need_mib or not have_mib or need_mib <= have_mib or estimate.seen == "within_margin":
        return []
    return [
        f"Needs about {format_mib(need_mib)} of host RAM on a node that has "
        f"{format_mib(have_mib)}. Offload less, use fewer GPUs on each node, or ask for more RAM."
    ]


def _chances(
    estimate: Estimate, demands: Iterable[_Demand], hardware: Hardware
) -> tuple[float, float]:
    """The chances of finishing within the margin, and of a memory failure.

    The stages share most of their terms, so the worst of them decides; their errors do not add.
    """
    p_fit = p_finish = min(map(p_admitted, estimate.admissions), default=1.0)
    for mib, deviation_mib, need_mib, need_deviation_mib in demands:
        p_fit = min(p_fit, _p_below(need_mib, hardware.limit_mib, need_deviation_mib))
        if hardware.margin_mib:
            p_fit = min(p_fit, _p_below(mib, hardware.limit_mib, deviation_mib))
        p_finish = min(p_finish, _p_below(need_mib, hardware.capacity_mib, need_deviation_mib))
    if estimate.seen == "within_margin":
        p_fit, p_finish = max(p_fit, _P_REPEATS), max(p_finish, _P_REPEATS)
    elif estimate.seen:
        p_fit = min(p_fit, 1 - _P_REPEATS)
    return p_fit, 1 - p_finish


def _p_below(mib: float, bound_mib: float, deviation_mib: float) -> float:
    if not deviation_mib:
        return float(mib <= bound_mib)
    logit = (bound_mib - mib) * _LOGISTIC_90 / (NORMAL_90 * deviation_mib)
    return 0.5 + 0.5 * math.tanh(logit / 2)


def _excess_mib(admission: Admission) -> float:
    return admission.need_mib - admission.available_mib


def footprint(job: Job, hardware: Hardware) -> Footprint:
    """The footprint of the job as its command would launch it."""
    launched, notes = as_launched(job)
    own = job.tool.memory.footprint(launched, hardware)
    others = {"other_processes": float(hardware.occupied_mib)} if hardware.occupied_mib else {}
    return dataclasses.replace(
        own,
        terms={stage: each | others for stage, each in own.terms.items()},
        notes=[*notes, *version_notes(job), *own.notes],
    )
