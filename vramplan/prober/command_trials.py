"""Trials of the user's own trainer: their command, with overrides for a few steps appended."""

import logging
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from vramplan import planner
from vramplan.core import CannotJudgeError, Hardware, Job
from vramplan.devices import trainer_env
from vramplan.launch import logs
from vramplan.launch.command import TimedStep, command_of
from vramplan.predictor import Predictor
from vramplan.prober.adoption import Adoption
from vramplan.prober.budget import Budget
from vramplan.prober.commands import trainer_monitor, trainers_in_tree
from vramplan.prober.observation import Ending, Observation
from vramplan.prober.speed import ONE_STEP_ERROR, Speed
from vramplan.prober.supervision import supervise

logger = logging.getLogger(__name__)


@dataclass
class CommandTrials:
    adoption: Adoption
    hardware: Hardware
    predictor: Predictor
    budget: Budget

    def __post_init__(self) -> None:
        hardware = self.hardware
        if not trainer_monitor(hardware, enforce=False).sees_devices:
            raise CannotJudgeError(
                f"The memory of {hardware.card.name} cannot be read from outside a trainer on "
                "this machine, so a trial could confirm nothing. See `vramplan devices`."
            )
        here = f"{', '.join(hardware.devices)} on {socket.gethostname()}"
        if hardware.nodes == 1:
            logger.info("Sampling memory of %s.", here)
        else:
            logger.warning(
                f"Sampling memory of {here} only: 1 of {hardware.nodes} nodes. On the others, "
                "only an out-of-memory error that reaches the log is seen."
            )

    def __call__(self, job: Job, scratch: Path) -> Observation:
        tool, hardware = command_of(job), self.hardware
        ending = supervise(
            self.arguments(job, scratch),
            {**trainer_env(hardware), **tool.trial_env},
            trainer_monitor(hardware, enforce=True),
            self.budget,
            scratch / "log",
            None if tool.trial().STEPS else tool.is_ready,
        )
        ending.peak_mib /= trainers_in_tree(hardware)
        return self.judged(ending, job, scratch)

    def arguments(self, job: Job, scratch: Path) -> list[str]:
        on_top = command_of(job).trial().config(job, self.hardware, scratch)
        return self.adoption.arguments(job, self.hardware, on_top)

    def judged(self, ending: Ending, job: Job, scratch: Path) -> Observation:
        """The outcome, by the evidence in the log and in the trial's folder."""
        trial, log = command_of(job).trial(), scratch / "log"
        if ending.out_of_memory:
            return self.out_of_memory(ending, job, log)
        if ending.exit_code != 0 and not ending.log.ready:  # A server counts once it is up.
            return ending.unfinished()
        if doubt := trial.doubt(job, log, scratch):
            if ending.log.is_raised:  # A script may hide a crash behind `| tee`.
                return self.out_of_memory(replace(ending, out_of_memory=True), job, log)
            return ending.error(f"It ended well, but that confirms nothing: {doubt.rstrip('.')}.")
        observation = self.measured(ending, job)
        if step := trial.timed(job, self.hardware, log, scratch):
            return observation.timed(self._speed(job, step), step.job, step_seconds=step.seconds)
        return observation

    def measured(self, ending: Ending, job: Job) -> Observation:
        return ending.measured(_short(job), self.hardware, self._growth_mib(job, _short(job)))

    def out_of_memory(self, ending: Ending, job: Job, log: Path) -> Observation:
        """The failure as its log explains it, since not each is a device's peak."""
        diagnosis = logs.diagnose(log)
        if diagnosis.is_of_host and not self.hardware.is_cpu:
            return ending.error(diagnosis.cause)
        return ending.measured(_short(job), self.hardware, 0.0, **diagnosis.observed)

    def _speed(self, job: Job, step: TimedStep) -> Speed:
        """The trial's step is a small one, so the predictor scales it to the job's."""
        scale = planner.cost(job, self.hardware) / planner.cost(step.job, self.hardware)
        run_seconds = job.settings.total_training_steps * scale * step.seconds
        return Speed(step.tokens and step.tokens / step.seconds, run_seconds, ONE_STEP_ERROR)

    def _growth_mib(self, job: Job, short_job: Job) -> float:
        """What a long run adds: the most of any stage, as sampling cannot tell which peaked."""
        long, short = (self.predictor.predict(each, self.hardware) for each in (job, short_job))
        return max(0.0, *(long.stages[stage] - mib for stage, mib in short.stages.items()))


def _short(job: Job) -> Job:
    if not job.applies("total_training_steps"):
        return job
    return job.replace(total_training_steps=command_of(job).trial().STEPS)
