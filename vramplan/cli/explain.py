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
    "wake_up": "vLLM's wake-up",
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

    LOG is the output of verl, vLLM, TRL or NeMo RL, of any size: plain, .gz, or - for standard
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
    out = render.console()
    steps = f" after step {diagnosis.steps}" if diagnosis.steps else ""
    if diagnosis.kind != "none":
        stage = diagnosis.stage
        where = f" in {_STAGES[stage]} (stage {stage})" if stage else ""
        out.print(
            f"{'Out of memory' if diagnosis.memory else 'Failed'}{where}{steps}", style="bold"
        )
    out.print(diagnosis.cause)
    if diagnosis.evidence:
        out.print(f"\nLine {diagnosis.line}: {diagnosis.evidence}", style="dim")
    if diagnosis.changes:
        out.print("\nWhat to change, the most promising first", style="bold")
    for change in diagnosis.changes:
        out.print(f"  - {_VERBS[change.direction]} {change.key} {change.detail}".rstrip())
