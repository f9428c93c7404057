"""Trials of the user's own trainer: their command, with overrides for a few steps appended."""

import logging
import socket
from dataclasses import dataclass
from pathlib import Path

from vramplan.core import CannotJudgeError, Hardware, Job
from vramplan.devices import trainer_env
from vramplan.launch import logs
from vramplan.launch.command import command_of
from vramplan.predictor import Predictor
from vramplan.prober.adoption import Adoption
from vramplan.prober.budget import Budget
from vramplan.prober.commands import trainer_monitor, trainers_in_tree
from vramplan.prober.observation import Ending, Observation
from vramplan.prober.supervision import supervise

logger = logging.getLogger(__name__)

_HOST_FAILURES = ("host_oom", "host_allocation")
_SMALL_POOL_FAILURES = ("empty_kv_pool", "context_too_long")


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
        tool, hardware, log = command_of(job), self.hardware, scratch / "log"
        trial = tool.trial()
        ending = supervise(
            self.adoption.arguments(job, hardware, trial.config(job, hardware, scratch)),
            {**trainer_env(hardware), **tool.trial_env},
            trainer_monitor(hardware, enforce=True),
            self.budget,
            log,
            None if trial.STEPS else tool.is_ready,
        )
        ending.peak_mib /= trainers_in_tree(hardware)
        short_job = job
        if job.applies("total_training_steps"):
            short_job = job.replace(total_training_steps=trial.STEPS)
        if ending.out_of_memory:
            return self._out_of_memory(ending, short_job, log)
        if ending.exit_code != 0 and not ending.log.ready:  # A server counts once it is up.
            return ending.unfinished()
        if doubt := trial.doubt(job, log, scratch):
            return ending.error(f"It ended well, but that confirms nothing: {doubt.rstrip('.')}.")
        return ending.measured(short_job, hardware, self._growth_mib(job, short_job))

    def _out_of_memory(self, ending: Ending, job: Job, log: Path) -> Observation:
        """The failure as its log explains it, since not each is a device's peak."""
        diagnosis = logs.diagnose(log)
        if diagnosis.kind in _HOST_FAILURES and not self.hardware.is_cpu:
            return ending.error(diagnosis.cause)
        kv_cache_mib = 0.0 if diagnosis.kind in _SMALL_POOL_FAILURES else None
        stage = diagnosis.stage if diagnosis.memory else None
        return ending.measured(job, self.hardware, failure_stage=stage, kv_cache_mib=kv_cache_mib)

    def _growth_mib(self, job: Job, short_job: Job) -> float:
        """What a long run adds: the most of any stage, as sampling cannot tell which peaked."""
        long, short = (self.predictor.predict(each, self.hardware) for each in (job, short_job))
        return max(0.0, *(long.stages[stage] - mib for stage, mib in short.stages.items()))
