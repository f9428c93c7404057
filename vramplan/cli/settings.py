"""`vramplan settings`: what `--set` takes."""

import click

from vramplan.cli import render
from vramplan.cli.options import framework_option, json_option
from vramplan.core import DECLARATIONS, Job, spelling


@click.command("settings")
@click.argument("kind", metavar="JOB")
@framework_option
@json_option
def command(kind: str, framework: str | None, as_json: bool) -> None:
    """List a job's settings, their defaults and the framework's own keys.

    The planner may choose a tunable setting, unless you give it. It never changes the others.

    \b
    Example:
      vramplan settings dpo --for nemo-rl
    """
    job = Job(kind, "", framework)
    keys = {name: key.names for name, key in job.keys.items()}
    settings = {
        name: {
            "default": default,
            "tunable": DECLARATIONS[name].tunable,
            "keys": keys.get(name, ()),
            "doc": DECLARATIONS[name].doc,
        }
        for name, default in spelling.defaults(job.kind, job.framework).items()
    }
    if as_json:
        render.print_json({"job": job.kind, "framework": job.framework, "settings": settings})
        return
    for name, setting in settings.items():
        default = "" if setting["default"] in (None, ()) else f" = {setting['default']}"
        render.say(f"{name}{default}{'  (tunable)' if setting['tunable'] else ''}", style="bold")
        render.say(f"    {setting['doc']}")
        if other_keys := [key for key in keys.get(name, ()) if key != name]:
            render.say(f"    Also: {', '.join(other_keys)}", style="dim")
