"""`vramplan explain`: why a run failed, from its log."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from vramplan.cli import checking, options, render
from vramplan.cli.options import PATH, PlanningOptions, json_option
from vramplan.core import VramplanError
from vramplan.launch.logs import Diagnosis, read_log
from vramplan.workflow import explain
from vramplan.workflow.check import Check
from vramplan.workflow.check_input import CheckedFile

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
@click.option("--script", type=PATH, help="The job's launch script, YAML or plan.")
@options.planning_options
@checking.env_option
@json_option
def command(log: Path, script: Path | None, env: list[str], as_json: bool, **shared: Any) -> None:
    """Say where a run failed, why, and what to change.

    LOG is the output of a trainer, vLLM or SGLang, of any size: plain, gzipped, or - for standard
    input. Where it holds the job's config, as verl's does, or with --script, the planner gives
    the smallest fix. The other options are `check`'s; the log often gives the card's size.

    \b
    Examples:
      vramplan explain slurm-81234.out
      vramplan explain train.log --script train.sh
    """
    given = PlanningOptions.take(shared)
    diagnosis, text = read_log(log)
    file = script and checking.read(script, options.read_assignments(env, "--env"), given)
    check, fix = None, None
    try:
        logged = explain.job_in_log(log, text) if diagnosis.memory else None
        notes = explain.differences(file, logged) if file and not given.assignments else []
        if diagnosis.memory and not notes and (file := file or logged):
            check = _check(file, given, text)
            diagnosis = replace(diagnosis, changes=explain.still_open(diagnosis.changes, check.job))
            fix = explain.fix_after(diagnosis, check)
            notes = explain.notes(diagnosis, check)
    except VramplanError as error:
        notes = [f"No fix was planned. {error}"]
    if as_json:
        planned = checking.fix_fields(fix) if fix else {}
        return render.print_json(asdict(diagnosis) | planned | {"notes": notes})
    _print(diagnosis)
    render.print_list("Notes", notes)
    if check and fix:
        checking.print_fix(fix, has_problems=bool(check.problems))
    return None


def _check(file: CheckedFile, given: PlanningOptions, log: str) -> Check:
    names_card = given.cards or given.devices or file.plan or file.reading.card
    if not names_card and (card := explain.card_in_log(log)):
        given = replace(given, cards=(card,))
    return checking.checks_of(file, given)[0][0]


def _print(diagnosis: Diagnosis) -> None:
    steps = f" after step {diagnosis.steps}" if diagnosis.steps else ""
    if diagnosis.kind != "none":
        stage = diagnosis.stage
        where = f" in {_STAGES[stage]} (stage {stage})" if stage else ""
        failure = "Out of memory" if diagnosis.memory else "Failed"
        failure = "Perhaps out of memory" if diagnosis.kind == "unknown_memory" else failure
        render.say(f"{failure}{where}{steps}", style="bold")
    render.say(diagnosis.cause)
    if diagnosis.evidence:
        render.say(f"\nLine {diagnosis.line}: {diagnosis.evidence}", style="dim")
    changes = [f"{_VERBS[each.direction]} {each.key} {each.detail}" for each in diagnosis.changes]
    render.print_list("What to change, the most promising first", map(str.rstrip, changes))
