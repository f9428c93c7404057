"""`vramplan run`: a plan, or a built-in job with all three steps in one."""

from __future__ import annotations

import json
import logging
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vramplan.cli import options, render
from vramplan.core import DECLARATIONS, Hardware, InputError, Job, Plan, format_mib
from vramplan.core.files import read_text
from vramplan.core.settings.declare import BUILTIN

if TYPE_CHECKING:
    from vramplan.runner.pool import Pool
    from vramplan.workflow.run import RunResult

logger = logging.getLogger(__name__)

_run_options = options.stack(
    click.option("--no-probe", is_flag=True, help="Run on the prediction alone."),
    click.option(
        "--budget", metavar="TIME", help="For the probe: 90s, 5m. Default: 10% of the run's time."
    ),
    click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT or auto."),
    options.output_options,
)
_job_options = options.stack(
    options.setting_flags("column", "template", "split", "subset", "limit"),
    options.setting_flags("dtype", "adapter", "num_workers"),
    options.set_option,
    options.trust_option,
    options.devices_option,
    options.memory_option,
    options.margin_option,
    _run_options,
)
_input_and_model = options.stack(
    click.argument("data", metavar="INPUT", type=options.PATH),
    click.option(
        "--model",
        default="",
        metavar="ID|FOLDER",
        help="A model or an adapter. Default: --adapter's.",
    ),
)


@click.command()
@_input_and_model
@click.option("--out", required=True, type=options.PATH, help="The JSONL file to write.")
@click.option("--system-file", type=options.PATH, help="The system message, verbatim.")
@options.setting_flags("rollout_n", "max_response_length", "temperature", "top_p", "top_k")
@options.setting_flags("min_p", "repetition_penalty", "seed", "engine")
@click.option("--stop", multiple=True, metavar="TEXT", help="Ends a completion; may be repeated.")
@click.option("--no-thinking", is_flag=True, help="The template argument enable_thinking=false.")
@click.option(
    "--template-arg",
    "arguments",
    multiple=True,
    metavar="KEY=VALUE",
    help="An argument of the chat template; may be repeated. The value is JSON, or else text.",
)
@click.option(
    "--json-schema",
    type=options.PATH,
    metavar="FILE",
    callback=options.read_with(read_text),
    help=DECLARATIONS["json_schema"].doc,
)
@click.option("--raw", is_flag=True, help=DECLARATIONS["raw"].doc)
@click.option("--logprobs", is_flag=True, help=DECLARATIONS["logprobs"].doc)
@_job_options
def generate(
    system_file: Path | None, no_thinking: bool, arguments: tuple[str, ...], **given: Any
) -> None:
    """Generate completions for each row of INPUT (`-` is standard input).

    Defaults: --n 4 --max-new-tokens 120 --temperature 1.0 --top-p 0.95 --seed 0. The same
    command resumes a broken run.

    \b
    Example:
      vramplan run generate questions.txt --model Qwen/Qwen2.5-7B-Instruct --n 4 --out out.jsonl
    """
    system = None if system_file is None else read_text(system_file.expanduser())
    typed = options.read_assignments(arguments, "--template-arg")
    values = {name: _template_value(text) for name, text in typed.items()}
    values |= {"enable_thinking": False} if no_thinking else {}
    _plan_and_run("generate", system=system, chat_template_kwargs=values or None, **given)


def _template_value(text: str) -> object:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


@click.command()
@_input_and_model
@click.option("--out", required=True, type=options.PATH, help="The JSONL file to write.")
@options.judge_option
@_job_options
def score(**given: Any) -> None:
    """Add `scores` to each row that `run generate` wrote: a reward model's, or a judge's.

    A judge is a chat model, and its score is its expected rating from 1 to 5. The same command
    resumes a broken run.

    \b
    Example:
      vramplan run score out.jsonl --model Qwen/Qwen3-8B --judge rubric.txt --out scored.jsonl
    """
    _plan_and_run("score", **given)


@click.command()
@_input_and_model
@click.option("--out", required=True, type=options.PATH, help="The folder to write.")
@click.option("--eval", "eval_data", metavar="FILE", help="Pairs for eval.parquet.")
@click.option("--eval-split", metavar="NAME", help=DECLARATIONS["eval_split"].doc)
@options.setting_flags("max_length", "chosen_column", "rejected_column")
@_job_options
def precompute(**given: Any) -> None:
    """Compute DPO's reference log-probs for each pair of INPUT (`-` is standard input).

    Give the --max-length that training will use (default 1024). The same command resumes a
    broken run.

    \b
    Example:
      vramplan run precompute pairs.jsonl --model Qwen/Qwen2.5-7B-Instruct --out reference
    """
    _plan_and_run("precompute", **given)


class _PlanOrJob(click.Command):
    """A command whose first argument is a plan, unless it names a built-in job."""

    def make_context(self, info_name: str | None, args: list[str], *rest: Any, **extra: Any) -> Any:
        if args and (
            job := {each.name: each for each in (generate, score, precompute)}.get(args[0])
        ):
            return job.make_context(f"{info_name} {args[0]}", args[1:], *rest, **extra)
        return super().make_context(info_name, args, *rest, **extra)


@click.command("run", cls=_PlanOrJob)
@click.argument("plan_file", metavar="PLAN.yaml", type=options.PATH)
@click.argument("trainer", metavar="[-- COMMAND...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--out", type=options.PATH, help="The output. Default: named after the input.")
@_run_options
def command(
    plan_file: Path, trainer: tuple[str, ...], no_probe: bool, as_json: bool, **how: Any
) -> None:
    """Execute a plan; or plan, probe and run a built-in job in one go.

    A generate, score or precompute plan runs on its own data. Any other plan launches your
    COMMAND with the plan's settings. Each built-in job has its own help, such as
    `vramplan run score --help`.

    \b
    Examples:
      vramplan run plan.yaml --out out.jsonl
      vramplan run plan.yaml -- bash train.sh
      vramplan run generate questions.txt --model Qwen/Qwen2.5-7B-Instruct --out out.jsonl
      vramplan run precompute pairs.jsonl --model Qwen/Qwen2.5-7B-Instruct --out reference
    """
    from vramplan.workflow.run import run

    plan = Plan.load(plan_file)
    as_loaded = (plan.last_run, len(plan.trials))
    if plan.job.kind not in BUILTIN and (how["out"] or how["ray"] or how["budget"]):
        raise InputError("--out, --ray and --budget are for the built-in jobs. Drop them.")
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = run(plan, command=trainer, probe=not no_probe, **how)
    finally:
        if (plan.last_run, len(plan.trials)) != as_loaded:
            try:
                plan.save(plan_file)
            except InputError as error:  # The run's own result matters more.
                logger.warning("The run is not recorded in the plan. %s", error)
    _finish(result, plan.tuned_job, as_json)


def _plan_and_run(kind: str, model: str, no_probe: bool, as_json: bool, **given: Any) -> None:
    from vramplan.inputs.named_models import with_its_model
    from vramplan.workflow.run import run_batch

    where = {name: given.pop(name) for name in ("devices", "memory_mib", "margin", "ray")}
    how = {name: given.pop(name) for name in ("data", "out", "overwrite", "budget")}
    job = with_its_model(options.apply_settings(Job(kind, model), **given), how["data"])
    result = run_batch(job, start_pool=partial(_start_pool, **where), probe=not no_probe, **how)
    _finish(result, job, as_json)


def _start_pool(
    devices: str | None, memory_mib: int | None, margin: str | None, ray: str | None
) -> tuple[Pool, Hardware]:
    from vramplan.devices import local_hardware
    from vramplan.runner.local import LocalPool

    if ray is None:
        hardware = options.with_margin(local_hardware(devices, memory_mib), margin)
        return LocalPool(hardware), hardware
    if devices is not None and not devices.strip().lower().startswith("cpu"):
        raise InputError("--ray uses every GPU of the cluster. Drop --devices, or give cpu:N.")

    from vramplan.runner.cluster import join_cluster

    cpu_workers = None if devices is None else local_hardware(devices).gpu_count
    pool, node = join_cluster(ray, cpu_workers, memory_mib)
    return pool, options.with_margin(node, margin)


def _finish(result: RunResult, job: Job, as_json: bool) -> None:
    """Print the summary and exit. It goes to stderr where JSON or a command owns stdout."""
    lines = [_summary(result)]
    if job.kind == "precompute" and result.out and result.failed != result.rows:
        from vramplan.handoff import training_hint

        lines.append(training_hint(result.out, job))
    click.echo("\n\n".join(lines), err=as_json or result.out is None)
    if as_json:
        known = {name for name, value in vars(result).items() if value is not None} | {"peak_mib"}
        render.print_json({name: value for name, value in vars(result).items() if name in known})
    raise click.exceptions.Exit(result.exit_status)


def _summary(result: RunResult) -> str:
    predicted = f"predicted {format_mib(result.predicted_peak_mib)}"
    peak = f"; peak {format_mib(result.peak_mib)} ({predicted})" if result.peak_mib else ""
    if result.out is None:
        return f"Ended with status {result.exit_status} after {result.seconds:,.0f} s{peak}."
    failed = f" ({result.failed:,} with an `error`)" if result.failed else ""
    return f"Wrote {result.rows:,} rows{failed} to {result.out} in {result.seconds:,.1f} s{peak}."
