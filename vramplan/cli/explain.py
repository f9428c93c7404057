"""`vramplan explain`: why a run failed, from its log."""

from pathlib import Path

import click

from vramplan.cli import render
from vramplan.cli.options import PATH, json_option
from vramplan.launch.logs import Diagnosis, diagnose

_STAGES = {
    "startup": "start-up",
    "rollout": "generation",
    "log_prob": "a log-prob pass",
    "update": "the training update",
    "optimizer_step": "the optimizer's step",
    "wake_up": "the engine's wake-up",
    "critic": "the critic's pass",
    "weight_sync": "the weight sync to vLLM",
    "checkpoint": "saving a checkpoint",
    "validation": "validation",
}
_VERBS = {"lower": "Lower", "raise": "Raise", "on": "Turn on", "off": "Turn off"}


@click.command("explain")
@click.argument("log", type=PATH)
@json_option
def command(log: Path, as_json: bool) -> None:
    """Say where a run failed, why, and what to change.

    LOG is the output of a trainer, vLLM or SGLang, of any size: plain, gzipped, or - for standard
    input.

    \b
    Example:
      vramplan explain slurm-81234.out
    """
    diagnosis = diagnose(log)
    if as_json:
        render.print_json(diagnosis)
    else:
        _print(diagnosis)


def _print(diagnosis: Diagnosis) -> None:
    steps = f" after step {diagnosis.steps}" if diagnosis.steps else ""
    if diagnosis.kind != "none":
        stage = diagnosis.stage
        where = f" in {_STAGES[stage]} (stage {stage})" if stage else ""
        failure = "Out of memory" if diagnosis.memory else "Failed"
        render.say(f"{failure}{where}{steps}", style="bold")
    render.say(diagnosis.cause)
    if diagnosis.evidence:
        render.say(f"\nLine {diagnosis.line}: {diagnosis.evidence}", style="dim")
    changes = [f"{_VERBS[each.direction]} {each.key} {each.detail}" for each in diagnosis.changes]
    render.print_list("What to change, the most promising first", map(str.rstrip, changes))
