"""The public interface as plain data. `python -m tests.interface FILE` records a release's."""

import dataclasses
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

import click
from click.testing import CliRunner

import vramplan
from vramplan.cli.main import main

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = ["--model", "Qwen/Qwen2.5-1.5B-Instruct"]
JOBS = [
    *(
        f"{kind} --for {tool}"
        for kind in ("grpo", "dpo", "rm", "sft")
        for tool in ("trl", "nemo-rl")
    ),
    *("grpo", "ppo", "serve", "generate", "precompute"),
]


def interface():
    """Sets of names, by what they belong to. A later release may add to each."""
    return {name: sorted(set(names)) for part in _PARTS for name, names in part()}


def _commands():
    root = click.Context(main)
    found = {name: main.get_command(root, name) for name in main.list_commands(root)}
    for job in ("generate", "precompute"):
        found[f"run {job}"] = (
            found["run"].make_context("run", [job], resilient_parsing=True).command
        )
    for name, command in {"": main, **found}.items():
        options = [each for each in command.params if isinstance(each, click.Option)]
        yield f"flags of vramplan {name}", [flag for each in options for flag in each.opts]


def _python():
    from vramplan import handoff

    for module in (vramplan, handoff):
        yield f"{module.__name__}.__all__", module.__all__
        for name in module.__all__:
            thing = getattr(module, name)
            members = {name: thing}
            if isinstance(thing, type):
                public = {key: value for key, value in vars(thing).items() if key[0] != "_"}
                fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
                yield f"members of {name}", [*public, *(each.name for each in fields)]
                members |= {f"{name}.{key}": getattr(thing, key) for key in public}
            for title, member in members.items():
                if callable(member) and not (
                    isinstance(member, type) and issubclass(member, Exception)
                ):
                    yield f"arguments of {title}", _arguments(member)


def _arguments(function):
    """Each by name, with its place where it has one, and whether it may be left out."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield each.name
        if each.kind == each.POSITIONAL_OR_KEYWORD:
            yield f"{each.name} at {place}"
        if each.default is not each.empty:
            yield f"{each.name} optional"


def _settings():
    for job in JOBS:
        listed = _json("settings", *job.split())
        bare = vramplan.Job(listed["job"], "", listed["framework"])
        keys = [key for name, each in listed["settings"].items() for key in (name, *each["keys"])]
        tried = [*keys, *(key.rpartition(".")[2] for key in keys)]
        tried += ["gpu_memory_utilization", "tensor_parallel_size"]
        yield (
            f"spellings of {job}",
            [f"{key} {_name(bare, key)}" for key in tried if _name(bare, key)],
        )


def _name(job, key):
    try:
        return job.setting_name(key)
    except vramplan.InputError:
        return None


def _outputs():
    with tempfile.TemporaryDirectory() as folder:
        table, log = Path(folder, "table.csv"), Path(folder, "log")
        table.write_text(f"model,device,gpu_count,peak_mib\n{MODEL[1]},A100-40GB,2,30000\n")
        log.write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n")
        runs = {
            **{
                f"suggest {job}": ["suggest", *job.split(), *MODEL, "--gpu", "H200"] for job in JOBS
            },
            "suggest, several cards": ["suggest", "sft", *MODEL, "--gpu", "T4,H200"],
            "check": ["check", next(EXAMPLES.glob("*.sh")), "--gpu", "A100-40GB,H200"],
            "settings": ["settings", "serve"],
            "predict": ["predict", table, "--out", Path(folder, "out.csv")],
            "explain": ["explain", log],
            "learn": ["learn", table],
            "learn --list": ["learn", "--list"],
            "learn --remove": ["learn", "--remove", "all"],
            "an error": ["settings", "unknown"],
        }
        for title, arguments in runs.items():
            yield f"JSON of {title}", _fields(_json(*arguments))
        yield "columns of predict", Path(folder, "out.csv").read_text().splitlines()[0].split(",")


def _json(*arguments):
    return json.loads(CliRunner().invoke(main, [*map(str, arguments), "--json"]).stdout)


def _fields(value, path=""):
    """Dotted. Which terms a stage has, and which labels a table gets, are results."""
    if isinstance(value, list):
        for item in value[:1]:
            yield from _fields(item, path)
    elif isinstance(value, dict) and not path.endswith(("terms.", "labels.", "bases.", "fix.")):
        for name, item in value.items():
            yield path + name
            yield from _fields(item, f"{path}{name}.")


_PARTS = (_commands, _python, _settings, _outputs)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["VRAMPLAN_HOME"]:
        lines = [f"{json.dumps(name)}: {json.dumps(names)}" for name, names in interface().items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
