"""`python -m benchmarks`: run every benchmark with its peers, and print one table."""

import os
import platform
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import click
import msgspec

from benchmarks.harness import MissingInputError, Options
from benchmarks.table import Row, failed_row, format_table, overall_score, row_of

MODULES = (
    "accuracy",
    "fine_tuning",
    "timing",
    "learning",
    "replay",
    "recipes",
    "nemo_peaks",
    "trl_memory",
    "oracle",
    "trl_heads",
    "llama_factory_memory",
    "handoff",
    "startup",
    "speed",
    "score",
    "tuning",
)
_EXISTING = click.Path(exists=True, path_type=Path, resolve_path=True)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(MODULES))
@click.option("--workloads", type=_EXISTING, help="Has questions.txt, context.txt, pairs.jsonl.")
@click.option("--vllm-startups", type=_EXISTING, help="A table of vLLM start-ups.")
@click.option(
    "--vllm-python",
    type=click.Path(exists=True, path_type=Path),  # Resolved, it would leave its environment.
    help="An interpreter that has vLLM for the CPU.",
)
@click.option("--recipes", type=_EXISTING, help="A table of launch scripts: repo, commit, path.")
@click.option("--checkouts", type=_EXISTING, help="Has their repositories, as OWNER/NAME.")
@click.option("--model", default=Options.model, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=1, show_default=True)
@click.option("--quick", is_flag=True, help="Small inputs, only to see that everything runs.")
@click.option("--out", type=click.Path(path_type=Path), default="out/benchmarks.json")
def main(names: tuple[str, ...], out: Path, **given: object) -> None:
    """Run the named benchmarks, or all. Run nothing else on the machine meanwhile.

    \b
    Example:
      python -m benchmarks accuracy replay
    """
    options = Options(scratch=Path(), **given)
    rows = [row for name in names or MODULES for row in run_module(name, options)]
    click.echo(format_table(rows))
    machine = {"platform": platform.platform(), "cores": os.cpu_count()}
    versions = {name: version(name) for name in ("vramplan", "torch", "transformers")}
    report = {"version": 1, "quick": options.quick, "machine": machine | versions, "rows": rows}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(
        msgspec.json.format(msgspec.json.encode(report | {"score": overall_score(rows)}))
    )
    click.echo(f"Wrote {out}", err=True)
    sys.exit(any(row.fail for row in rows))


def run_module(name: str, options: Options) -> Iterator[Row]:
    """In a home of its own, so that the user's measurements neither help nor grow."""
    click.echo(f"== {name}", err=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "scratch")
        scratch.mkdir()
        os.environ["VRAMPLAN_HOME"] = str(Path(folder, "home"))
        try:
            measure = import_module(f"benchmarks.{name}").measure
            yield from map(row_of, measure(replace(options, scratch=scratch)))
        except MissingInputError as error:
            click.echo(f"Left out: {error}", err=True)
        except Exception:
            traceback.print_exc()
            yield failed_row(name)


if __name__ == "__main__":
    main()
