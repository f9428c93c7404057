"""Putting the page together. Jinja escapes every value, so users' text stays text."""

import logging
import shlex

import jinja2

from vramplan.core import Plan, Prediction, VramplanError
from vramplan.core.prediction import BASES
from vramplan.core.units import format_amount, format_chance, format_mib, format_seconds
from vramplan.inputs import train_argv
from vramplan.launch.command import command_of
from vramplan.planner.totals import totals
from vramplan.predictor import Predictor
from vramplan.report.charts import stage_chart, time_chart
from vramplan.report.fit_map import FitMap, fit_map
from vramplan.report.names import plain
from vramplan.version import __version__

logger = logging.getLogger(__name__)


def render_page(plan: Plan, plan_name: str = "plan.yaml") -> str:
    """The plan's page, whose commands name the plan's file as `plan_name`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(mib=format_mib, chance=format_chance, tone=_tone, value=_value)
    templates.filters.update(seconds=format_seconds, amount=format_amount, plain=plain)
    prediction = plan.best.prediction
    return templates.get_template("page.html").render(
        plan=plan,
        hardware=plan.hardware,
        prediction=prediction,
        bases=BASES,
        confirmed=plan.confirmed if _confirms_the_pick(plan) else None,
        stages=stage_chart(prediction, plan.hardware),
        totals=totals(plan.tuned_job, plan.hardware, prediction, plan.price, plan.epochs),
        map=_map_if_possible(plan),
        over_time=time_chart(plan),
        commands=_commands(plan, plan_name),
        notes=list(dict.fromkeys([*plan.notes, *prediction.notes])),
        version=__version__,
    )


def _confirms_the_pick(plan: Plan) -> bool:
    """Whether the confirmation is of the pick, which pinning another value in the file ends."""
    pick, confirmed = plan.tuned_job, plan.confirmed
    if confirmed is None:
        return False
    return pick.replace(**confirmed.settings | confirmed.tuned).settings == pick.settings


def _map_if_possible(plan: Plan) -> FitMap | None:
    """The map, or None without the model's config, which the rest of the page does not need."""
    try:
        return fit_map(plan, Predictor.load())
    except VramplanError as error:
        logger.warning("The report has no map of what fits. %s", error)
        return None


def _commands(plan: Plan, plan_name: str) -> dict[str, str]:
    job = plan.tuned_job
    name = shlex.quote(plan_name)
    if job.tool.runs_here:
        out = {"generate": "completions.jsonl", "score": "scored.jsonl"}.get(job.kind, "reference")
        title = "Run the plan" if plan.data else "Once the plan names its input (data: FILE)"
        return {title: f"vramplan run {name} --out {out}"}
    if plan.data is not None and job.settings.ref_logps_given:
        overrides = command_of(job).overrides(job, plan.hardware)
        return {"From the precomputed log-probs": shlex.join([*train_argv(plan.data), *overrides])}
    launch = command_of(job).export.launch_text(job, plan.hardware)
    own = f"vramplan run {name} -- bash {'serve' if job.kind == 'serve' else 'train'}.sh"
    return {f"With {job.framework}": launch, "Or add the settings to a script of your own": own}


def _tone(prediction: Prediction) -> str:
    """The prediction's class in the style sheet."""
    is_close = prediction.label == "within_margin" and not prediction.approved
    return "close" if is_close else prediction.label


def _value(setting: object) -> str:
    if isinstance(setting, tuple | list):
        return ", ".join(map(str, setting))
    return str(setting).lower() if isinstance(setting, bool) else str(setting)
