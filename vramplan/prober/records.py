"""A plan's side of a search: earlier trials go into it, and each new one comes back out."""

import logging
from collections.abc import Sequence

from vramplan import devices, planner
from vramplan.core import store
from vramplan.core.hardware import Hardware
from vramplan.core.measurement import now
from vramplan.core.plan import Candidate, Confirmation, Plan, Trial
from vramplan.core.settings import Tuning
from vramplan.predictor import Predictor
from vramplan.prober.context import context_digest
from vramplan.prober.observation import LABELS, Observation
from vramplan.prober.search import Search

logger = logging.getLogger(__name__)

MAX_TRIALS = 100
"""In one plan, which must stay under its size limit. The oldest go first."""
MAX_CANDIDATES = 8
CONFIRMED = "The fastest setting that a trial confirmed."
UNTRIED = "The likeliest choice after the trials so far; not confirmed."


class Records:
    def __init__(
        self, plan: Plan, hardware: Hardware, predictor: Predictor, command: Sequence[str]
    ) -> None:
        self._plan = plan
        self._hardware = hardware
        self._context = context_digest(plan, hardware, command)
        self.earlier = [trial for trial in plan.trials if trial.context == self._context]
        self.trials: list[Trial] = []
        self.search = self._resumed_search(predictor)
        if self.search.best is not None:
            self._update_plan()

    def add(self, tuned: Tuning, observation: Observation) -> None:
        trial = Trial(
            tuned=tuned,
            outcome=observation.outcome,
            peak_mib=round(observation.peak_mib, 1) if observation.peak_mib else None,
            seconds=round(observation.seconds, 2),
            context=self._context,
            message=observation.message,
        )
        self.trials.append(trial)
        self._plan.trials = [*self._plan.trials, trial][-MAX_TRIALS:]
        if observation.measurement is not None:
            store.append(observation.measurement)
        if observation.outcome in LABELS:
            self._update_plan()
        if tuned == self.search.best:
            self._plan.timeline = observation.timeline

    def _resumed_search(self, predictor: Predictor) -> Search:
        """Where earlier trials ruled everything out, it starts over: a neighbour may have left."""
        judged = [trial for trial in self.earlier if trial.outcome in LABELS]
        job, first = self._plan.base_job, self._unpinned(self._plan.best.tuned)
        tunings = planner.tunings(job, self._hardware)
        for tuned in (first, *(trial.tuned for trial in judged)):
            if tuned not in tunings:  # Edited by hand, or planned for another card.
                tunings = [*tunings, tuned]
        if judged:
            search = Search(job, self._hardware, tunings, predictor)
            for trial in judged:
                search.recall(trial.tuned, LABELS[trial.outcome])
            if search.best is not None or search.peek() is not None:
                logger.info("Resuming after %d earlier trial(s).", len(judged))
                return search
        search = Search(job, self._hardware, tunings, predictor)
        if self._hardware.card.name == self._plan.hardware.card.name or search.peek() is None:
            search.queue(first)
        return search

    def _update_plan(self) -> None:
        """The confirmed setting goes first; failing that, the one that would be tried next."""
        plan, best = self._plan, self.search.best
        reasons = {_key(self._unpinned(each.tuned)): each.why for each in plan.candidates}
        if (leader := self.search.peek() if best is None else best) is not None:
            why = reasons.pop(_key(leader), "")
            if best is not None or not why:
                why = UNTRIED if best is None else CONFIRMED
            others = {
                key: "" if old in (CONFIRMED, UNTRIED) else old for key, old in reasons.items()
            }
            reasons = {_key(leader): why} | others
        plan.candidates = [
            Candidate(tuned=dict(key), prediction=self.search.prediction(dict(key)), why=why)
            for key, why in list(reasons.items())[:MAX_CANDIDATES]
        ]
        plan.hardware = self._hardware
        plan.confirmed = None if best is None else self._confirmation(best)

    def _confirmation(self, tuned: Tuning) -> Confirmation:
        old = self._plan.confirmed
        if old is not None and (old.context, old.tuned) == (self._context, tuned):
            return old
        trials = [trial for trial in (*self.earlier, *self.trials) if trial.tuned == tuned]
        return Confirmation(
            tuned=tuned,
            peak_mib=next(t.peak_mib or 0.0 for t in trials if t.outcome == "within_margin"),
            context=self._context,
            environment=devices.environment(self._hardware),
            created=now(),
        )

    def _unpinned(self, tuned: Tuning) -> Tuning:
        """The user may have pinned a setting since the candidate was written."""
        return {name: value for name, value in tuned.items() if name not in self._plan.job.given}


def _key(tuned: Tuning) -> tuple[tuple[str, object], ...]:
    return tuple(sorted(tuned.items()))
