"""Trials of a command that builds a transformers Trainer, steered and timed inside its process."""

from collections.abc import Sequence
from pathlib import Path

from vramplan.core import InputError, Job, Plan, RunError
from vramplan.devices import local_hardware
from vramplan.launch.command import live_command
from vramplan.launch.logs import is_memory_failure
from vramplan.prober import step_timing
from vramplan.prober.budget import Budget
from vramplan.prober.command_trials import CommandTrials
from vramplan.prober.commands import check_stoppable, trainers_in_tree
from vramplan.prober.live_adoption import Script, adopt_script, check_flags_arrived
from vramplan.prober.observation import Ending, Observation
from vramplan.prober.script_launch import ScriptLaunch
from vramplan.prober.ways import Way

_NO_TRAINER = "It ended without training with a transformers Trainer, so it confirms nothing."
_ACCUMULATION = "gradient_accumulation_steps"


class ScriptTrials:
    """`by_flags` writes the flags, and judges a launch in which no Trainer shows itself."""

    def __init__(self, plan: Plan, by_flags: CommandTrials, way: Way) -> None:
        self._plan, self._by_flags, self._way = plan, by_flags, way
        self._hardware, self._budget = by_flags.hardware, by_flags.budget
        self._waiting: ScriptLaunch | None = None

    def read_script(self) -> None:
        """Start the first trial's process, and take its job into the plan before choosing one."""
        self._waiting = self._launch(None)
        if script := self._waiting.script():
            adopt_script(self._plan, script, self._hardware)

    def close(self) -> None:
        if self._waiting:
            with self._waiting:
                self._waiting = None

    def __call__(self, job: Job, _scratch: Path) -> Observation:
        waiting, self._waiting = self._waiting, None
        with waiting or self._launch(job) as launch:
            if (script := launch.script()) is None:
                return self._without_trainer(job, launch)
            self._answer(job, script, launch)
            timing = live_command().live().timing(job, self._hardware, script)
            report = launch.time_steps(timing)
            ending = self._end(launch)
            failure = launch.steering.channel.read("failure")
            if failure and is_memory_failure(failure):
                ending.log.feed(f"\n{failure}\n".encode())
                ending.out_of_memory = True
            if ending.out_of_memory:
                return self._by_flags.out_of_memory(ending, job, launch.log_path)
            if failure or not report:
                return (
                    ending.error(failure.partition("\n")[0]) if failure else _lost(launch, ending)
                )
            observation = self._by_flags.measured(ending, job)
            if timed := step_timing.speed_of(report, timing, self._hardware):
                return observation.timed(timed[0], timing.job, step_seconds=timed[1])
            return observation

    def _launch(self, job: Job | None) -> ScriptLaunch:
        def arguments(scratch: Path) -> Sequence[str]:
            if job is None or self._way is Way.INSIDE:
                return self._by_flags.adoption.command
            return self._by_flags.arguments(job, scratch)

        return ScriptLaunch(arguments, self._way, self._hardware, self._budget)

    def _answer(self, job: Job, script: Script, launch: ScriptLaunch) -> None:
        live, hardware, scratch = live_command().live(), self._hardware, launch.scratch
        if self._way is Way.INSIDE:
            before = self._plan.base_job
            names = adopt_script(self._plan, script, hardware)
            if self._plan.base_job.to_dict() != before.to_dict():
                raise RunError("The script's job differs from one launch to the next. Probe again.")
            kept = live.fields(job, hardware, names)
            on_top, row_tokens = live.trial_fields(job, hardware, scratch, names)
        else:
            flags = live_command().trial().config(job, hardware, scratch)
            check_flags_arrived(job, script, hardware, flags.get(_ACCUMULATION))
            kept, names = {}, frozenset(() if script["fields"]["deepspeed"] else [_ACCUMULATION])
            on_top, row_tokens = live.trial_fields(job, hardware, scratch, names)
            # The flags pad every row, for a trainer that cannot be reached. This one can.
            on_top |= {"pad_to_multiple_of": job.settings.pad_to_multiple_of} if row_tokens else {}
        launch.steering.answer(kept, on_top, row_tokens)

    def _without_trainer(self, job: Job, launch: ScriptLaunch) -> Observation:
        ending = self._end(launch)
        if launch.why_unsteered or (self._way is Way.INSIDE and not ending.out_of_memory):
            return _lost(launch, ending)
        return self._by_flags.judged(ending, job, launch.scratch)

    def _end(self, launch: ScriptLaunch) -> Ending:
        ending = launch.end()
        ending.peak_mib /= trainers_in_tree(self._hardware)
        return ending


def script_of(command: Sequence[str], budget: Budget) -> Script:
    """Start the command, and stop it as it builds its Trainer."""
    check_stoppable(command)
    with ScriptLaunch(lambda _: command, Way.INSIDE, local_hardware(), budget) as launch:
        script: Script | None = launch.script()
        if script is None and budget.left_seconds <= 0:
            raise RunError("The budget ended before the script built its Trainer. Raise --budget.")
        if script is None:
            why = _lost(launch, launch.end()).message
            raise InputError(f"The plan does not exist, and the command gives none. {why}")
        launch.end()
    return script


def _lost(launch: ScriptLaunch, ending: Ending) -> Observation:
    if why := launch.why_unsteered:
        return ending.error(f"The script cannot be steered, so it was stopped. {why}")
    return ending.error(_NO_TRAINER) if ending.exit_code == 0 else ending.unfinished()
