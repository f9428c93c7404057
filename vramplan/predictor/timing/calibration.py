"""The fitted model of time: its stored form, and how it is applied to a step."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from vramplan.core import Hardware, Job, Terms
from vramplan.core.cards import Card
from vramplan.core.carriage import as_launched
from vramplan.core.step import Step
from vramplan.memory.timing.terms import NOMINAL, ON_HOST, OVERLAP, TERMS, overlapped, phase_seconds

OF_CHIP = ("matmul", "fp32_matmul", "attention", "attention_scores", "elementwise", "adapters")
"""The kernels over a pass's tokens. Each chip reaches another share of its peaks in them."""
CHIP_DOUBT = 0.2
"""Chosen: one standard deviation of the log of that share, before the chip is timed."""


class StackFit(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One framework on one back end; or what all runs on CUDA say together."""

    factors: dict[str, float] = {}
    """On each term's nominal seconds."""
    doubts: dict[str, float] = {}
    """What the runs leave of each term's, and of each chip's."""
    chips: dict[str, float] = {}
    """On the kernels of each `chip` that was timed."""
    error: float | None = None
    """One standard deviation of the log of a left-out model's time, if there were models enough."""
    cards: tuple[str, ...] = ()
    """Those with more than a few runs."""
    ranges: dict[str, tuple[float, float]] = {}


class TimeFit(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    shared: StackFit = StackFit()
    stacks: dict[str, dict[str, StackFit]] = {}
    """By framework, then by back end."""

    def own(self, framework: str, card: Card) -> StackFit | None:
        return self.stacks.get(framework, {}).get(card.backend)

    def of(self, framework: str, card: Card) -> StackFit:
        """What GPUs taught says nothing of a CPU."""
        return self.own(framework, card) or (StackFit() if card.backend == "cpu" else self.shared)


class Scale(NamedTuple):
    """A fit, for one framework on one card."""

    factors: Mapping[str, float]
    is_cpu: bool

    @classmethod
    def of(cls, fit: StackFit, card: Card) -> "Scale":
        factors, of_chip = NOMINAL | fit.factors, fit.chips.get(chip(card), 1)
        factors |= {name: factors[name] * of_chip for name in OF_CHIP}
        return cls(factors, card.backend == "cpu")

    def stages(self, step: Step) -> dict[str, float]:
        """Seconds by stage. Of one in the background, only those that the others wait for it."""
        stages: dict[str, float] = {}
        for phase in step.phases:
            seconds = phase_seconds(phase, self.factors, self.is_cpu)
            stages[phase.stage] = stages.get(phase.stage, 0.0) + seconds
        if step.background in stages:
            beside = sum(stages.values()) - stages[step.background]
            stages[step.background] = overlapped(stages[step.background], beside) - beside
        return stages

    def seconds(self, step: Step) -> float:
        return sum(self.stages(step).values())

    def shares(self, step: Step) -> Terms:
        """Of the step's time, what each term decides. One that others hide decides little."""
        order, decided = 1 if self.is_cpu else OVERLAP, dict[str, float]()
        for phase in step.phases:
            terms = {name: self.factors[name] * each for name, each in phase.terms.items() if each}
            host = sum(seconds for name, seconds in terms.items() if name in ON_HOST)
            device = sum(terms.values()) - host
            whole = phase_seconds(phase._replace(repeats=1), self.factors, self.is_cpu)
            for name, seconds in terms.items():
                exposed = ((host if name in ON_HOST else device) / whole) ** (order - 1)
                decided[name] = decided.get(name, 0.0) + phase.repeats * seconds * exposed
        total = sum(decided.values())
        return {name: seconds / total for name, seconds in decided.items()}


def chip(card: Card) -> str:
    """Cards that differ only in their memory, as the H100 and the H200 do, are one chip."""
    return f"{card.tflops:g} TFLOPS" if card.has_known_speed else ""


def step_of(job: Job, hardware: Hardware) -> Step:
    """The step of the job as its command would launch it."""
    return job.tool.timing.step(as_launched(job)[0], hardware)


def traits_of(job: Job, hardware: Hardware, step: Step) -> dict[str, float]:
    """The framework's, and how much work there is in a step."""
    return job.tool.traits(job, hardware) | {"tokens in a step": step.tokens / hardware.gpu_count}


def doubt_of_terms(fit: StackFit, shares: Terms, card: Card, *, is_elsewhere: bool) -> float:
    """Of the log of a time, from the terms that no run has sized, or none on such a machine."""
    doubts = [
        share * math.hypot(fit.doubts.get(name, term.doubt), is_elsewhere * term.between_stacks)
        for name, share in shares.items()
        for term in [TERMS[name]]
    ]
    kernels = sum(shares.get(name, 0) for name in OF_CHIP)
    return math.hypot(*doubts, fit.doubts.get(chip(card), CHIP_DOUBT) * kernels)
