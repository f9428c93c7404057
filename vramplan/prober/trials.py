"""One probe of a plan: earlier trials go into the search, and each new one back into the plan."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from vramplan import devices, planner
from vramplan.core import InputError, Job, Tuning, store
from vramplan.core.measurement import now
from vramplan.core.plan import Candidate, Confirmation, Plan, Trial
from vramplan.launch.command import Steerable
from vramplan.predictor import Predictor
from vramplan.prober.adoption import Adoption, adopt
from vramplan.prober.budget import Budget, warn_if_too_short
from vramplan.prober.command_trials import CommandTrials
from vramplan.prober.commands import check_command
from vramplan.prober.context import context_digest, hardware_here
from vramplan.prober.engine_trials import EngineTrials
from vramplan.prober.observation import LABELS, Observation
from vramplan.prober.script_trials import ScriptTrials
from vramplan.prober.search import TrialSearch
from vramplan.prober.speed import ONE_STEP_ERROR, Speed
from vramplan.prober.ways import Way

logger = logging.getLogger(__name__)

MAX_TRIALS = 100
"""The most that a plan keeps, to stay under its size limit. The oldest go first."""
MAX_CANDIDATES = 8
CONFIRMED = "The fastest setting that a trial confirmed."
UNTRIED = "The likeliest choice after the trials so far; not confirmed."


class Probe:
    """A plan bound to this machine. It resumes the `earlier` trials, and adds its own `trials`."""

    def __init__(self, plan: Plan, budget: Budget, command: Sequence[str] = ()) -> None:
        way = check_command(plan, command) if command or not plan.job.tool.runs_here else None
        hardware, self._predictor = hardware_here(plan), Predictor.load()
        if hardware.card.name != plan.hardware.card.name:
            logger.warning(f"The plan was made for {plan.hardware}; it is probed for {hardware}.")
        self._plan, self._hardware, self._budget = plan, hardware, budget
        self._command, self._way = command, way
        self._try_job = self._trials_of_its_kind()
        self.trials: list[Trial] = []
        self._resume()

    @property
    def confirmed(self) -> bool:
        return self.search.best is not None

    @property
    def error(self) -> str | None:
        return next((trial.message for trial in self.trials if trial.outcome == "error"), None)

    def run(self, save: Callable[[], None] = lambda: None) -> "Probe":
        """Try candidates until the search stops. `save` is called whenever the plan changes."""
        with ExitStack() as launches:
            if isinstance(trials := self._try_job, ScriptTrials) and self._must_read_script():
                save()
                logger.info("Starting the script, to read its job.")
                launches.callback(trials.close)
                trials.read_script()
                self._resume()
            if self.earlier:
                logger.info("Resuming after %d earlier trial(s).", len(self.earlier))
            if self.confirmed:
                self._update_plan()
            save()  # A plan that cannot be written is better found before a launch.
            for tuned, observation in self.search.run(self._attempt, self._budget):
                self._record(tuned, observation)
                save()
                logger.info("  %s", observation.summary())
        return self

    def _trials_of_its_kind(self) -> Callable[[Job, Path], Observation]:
        plan, hardware, command = self._plan, self._hardware, self._command
        if self._way is None:
            return EngineTrials(plan, hardware, self._budget)
        is_inside = self._way is Way.INSIDE
        adoption = (
            Adoption(command, ()) if is_inside else adopt(plan, command, hardware, self._predictor)
        )
        by_flags = CommandTrials(adoption, hardware, self._predictor, self._budget)
        is_steerable = isinstance(plan.job.tool, Steerable)
        return ScriptTrials(plan, by_flags, self._way) if is_steerable else by_flags

    def _must_read_script(self) -> bool:
        """Its job shows only once it runs. That launch goes on as the first trial."""
        has_work = not self.confirmed or self.search.peek() is not None
        return self._way is Way.INSIDE and has_work and self._budget.attempts != 0

    def _resume(self) -> None:
        self._context = context_digest(self._plan, self._hardware, self._command)
        self.earlier = [trial for trial in self._plan.trials if trial.context == self._context]
        self.search = self._resumed_search(self._predictor)

    def _attempt(self, tuned: Tuning) -> Observation:
        if not self.trials:
            warn_if_too_short(self._plan.job, self._budget, self.earlier)
        settings = ", ".join(f"{name}={value}" for name, value in tuned.items())
        logger.info("Trial %d: %s", len(self.trials) + 1, settings or "the pinned settings")
        with tempfile.TemporaryDirectory(prefix="vramplan-", ignore_cleanup_errors=True) as scratch:
            return self._try_job(self._plan.job_with(tuned), Path(scratch))

    def _record(self, tuned: Tuning, observation: Observation) -> None:
        trial = Trial(
            tuned=tuned,
            outcome=observation.outcome,
            peak_mib=round(observation.peak_mib, 1) if observation.peak_mib else None,
            seconds=round(observation.seconds, 2),
            context=self._context,
            message=observation.message,
        )
        if speed := observation.speed:
            trial.rate = speed.tokens_per_second and round(speed.tokens_per_second, 1)
            trial.run_seconds = float(f"{speed.run_seconds:.4g}")
            trial.speed_error = round(speed.error, 3)
        self.trials.append(trial)
        without_log = msgspec.structs.replace(trial, message=trial.message.partition("\n")[0])
        self._plan.trials = [*self._plan.trials, without_log][-MAX_TRIALS:]
        if observation.measurement is not None:
            store.append(observation.measurement)
        if observation.outcome in LABELS:
            self._update_plan()
        if tuned == self.search.best:
            self._plan.timeline = observation.timeline

    def _resumed_search(self, predictor: Predictor) -> TrialSearch:
        """The search after the earlier trials; a new one if they ruled everything out.

        A neighbour that held memory then may have left.
        """
        job, hardware = self._plan.base_job, self._hardware
        judged = [trial for trial in self.earlier if trial.outcome in LABELS]
        listed = [candidate.tuned for candidate in self._valid_candidates()]
        tunings = planner.tunings(job, hardware, predictor)
        for tuned in (*listed, *(trial.tuned for trial in judged)):
            if tuned not in tunings:  # With larger side batches, or edited by hand.
                tunings.append(tuned)
        if not tunings:
            problems = planner.problems(self._plan.tuned_job, hardware)
            raise InputError(f"The plan cannot run. {' '.join(problems)}")
        if judged:
            search = TrialSearch(job, hardware, tunings, predictor)
            for trial in judged:
                search.recall(trial.tuned, _as_observed(trial))
            if search.best is not None or search.peek() is not None:
                return search
        search = TrialSearch(job, hardware, tunings, predictor)
        if listed and hardware.card.name == self._plan.hardware.card.name:
            search.queue(listed[0])
        elif search.peek() is None:  # A probe always tries, even against the prediction.
            search.queue(min(tunings, key=lambda tuned: search.prediction(tuned).peak_mib))
        return search

    def _update_plan(self) -> None:
        """Put the confirmed setting first; failing that, the one that would be tried next."""
        plan, best = self._plan, self.search.best
        leader = self.search.peek() if best is None else best
        choices = [
            (each.tuned, "" if each.why in (CONFIRMED, UNTRIED) else each.why)
            for each in self._valid_candidates()
            if each.tuned != leader
        ]
        if leader is not None:
            choices.insert(0, (leader, UNTRIED if best is None else CONFIRMED))
        plan.candidates = [
            Candidate(tuned=tuned, prediction=self.search.prediction(tuned), why=why)
            for tuned, why in choices[:MAX_CANDIDATES] or [(self.trials[-1].tuned, "")]
        ]
        plan.hardware = self._hardware
        plan.confirmed = None if best is None else self._confirmation(best)
        if plan.fits:
            plan.ways_out = []

    def _confirmation(self, tuned: Tuning) -> Confirmation:
        old = self._plan.confirmed
        if old is not None and (old.context, old.tuned) == (self._context, tuned):
            return old
        trials = [trial for trial in (*self.earlier, *self.trials) if trial.tuned == tuned]
        return Confirmation(
            tuned=tuned,
            peak_mib=next(t.peak_mib or 0.0 for t in trials if t.outcome == "within_margin"),
            settings=self._plan.job_with(tuned).to_dict(),
            context=self._context,
            environment=devices.environment(self._hardware),
            created=now(),
        )

    def _valid_candidates(self) -> list[Candidate]:
        """The plan's candidates that can run, without the settings that were pinned since."""
        plan, valid = self._plan, []
        for each in plan.candidates:
            tuned = {name: each.tuned[name] for name in each.tuned if name not in plan.job.given}
            if not planner.problems(plan.job_with(tuned), self._hardware):
                valid.append(msgspec.structs.replace(each, tuned=tuned))
        return valid


def _as_observed(trial: Trial) -> Observation:
    speed = None
    if trial.run_seconds:
        speed = Speed(trial.rate, trial.run_seconds, trial.speed_error or ONE_STEP_ERROR)
    return Observation(trial.outcome, trial.seconds, trial.peak_mib, speed=speed)
