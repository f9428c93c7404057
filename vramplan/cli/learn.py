"""`vramplan learn`: import, list, export and remove the user's own measurements."""

from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from vramplan.cli import render
from vramplan.cli.options import PATH, output_options, set_option
from vramplan.core import Measurement, format_mib, store
from vramplan.core.errors import InputError, did_you_mean
from vramplan.core.files import refuse_existing


@click.command("learn")
@click.argument("files", nargs=-1, metavar="FILE...", type=PATH)
@click.option("--gpu", "card", metavar="CARD", help="The card, where a file does not name it.")
@click.option("--model", metavar="ID|FOLDER", help="The model, where a file does not name it.")
@set_option
@click.option("--list", "lists", is_flag=True, help="Show your measurements.")
@click.option("--export", type=PATH, metavar="FILE.jsonl", help="Write them for a colleague.")
@click.option(
    "--remove", multiple=True, metavar="ID|SOURCE|all", help="Delete some, as --list names them."
)
@output_options
def command(
    files: tuple[Path, ...],
    card: str | None,
    model: str | None,
    assignments: dict[str, str],
    lists: bool,
    export: Path | None,
    remove: tuple[str, ...],
    overwrite: bool,
    as_json: bool,
) -> None:
    """Teach the predictor from measurement tables, vLLM start-up logs and exported files.

    Probes and runs are kept without asking. Nothing leaves this machine.

    \b
    Examples:
      vramplan learn configs.csv runs.csv
      vramplan learn vllm.log --gpu H100-80GB
      vramplan learn --export ours.jsonl
    """
    if sum(map(bool, (files, lists, export, remove))) != 1:
        raise click.UsageError("Give files to import, or one of --list, --export and --remove.")
    if not files and (card or model or assignments):
        raise click.UsageError("--gpu, --model and --set describe files to import; give the files.")
    if files:
        from vramplan.workflow.learn import read_measurements

        result = _import(read_measurements(files, card, model, assignments))
    elif export:
        result = _export(export, overwrite)
    else:
        result = _remove(remove) if remove else _list(with_table=not as_json)
    render.print_result(as_json, *result)


def _import(read: list[Measurement]) -> tuple[object, str]:
    added = len(store.merge(read))
    known = f" ({len(read) - added:,} known already)" if added < len(read) else ""
    return {"read": len(read), "added": added}, f"Learned {_counted(added)}{known}."


def _export(out: Path, overwrite: bool) -> tuple[object, str]:
    refuse_existing(out, overwrite)
    measurements = store.load()
    if not measurements:
        raise InputError("There is nothing to export yet. Probe or run a plan, or import a file.")
    store.export(measurements, out)
    message = f"Wrote {_counted(len(measurements))} to {out}. `vramplan learn` reads that file."
    return {"exported": len(measurements), "out": out}, message


def _remove(names: Sequence[str]) -> tuple[object, str]:
    known = {"all"}.union(*map(_names, store.load()))
    for name in names:
        if name not in known:
            raise InputError(
                f"No measurement has the id or source {name!r}.{did_you_mean(name, known)} "
                "`vramplan learn --list` shows them."
            )
    removed = store.remove(lambda measurement: not _names(measurement).isdisjoint(names))
    return {"removed": removed}, f"Removed {_counted(removed)}."


def _list(*, with_table: bool) -> tuple[object, str]:
    measurements, path = store.load(), store.path()
    if measurements and with_table:
        render.say(render.table(list(map(_row, measurements))), "")
    rows = [{"id": store.identify(row), **msgspec.structs.asdict(row)} for row in measurements]
    return {"path": path, "measurements": rows}, f"{_counted(len(measurements))} in {path}"


def _row(measurement: Measurement) -> dict[str, str]:
    """Its cells for --list, with terminal escapes spelled out."""
    sizes = {
        "at least" if measurement.outcome == "memory_failure" else "peak": measurement.peak_mib,
        "KV pool": measurement.kv_cache_mib,
    }
    cells = {
        "id": store.identify(measurement),
        "date": measurement.created[:10],
        "source": measurement.source,
        "job": measurement.kind,
        "model": measurement.model,
        "hardware": f"{measurement.hardware.gpu_count} x {measurement.hardware.card.name}",
        "outcome": measurement.outcome,
        "measured": ", ".join(f"{name} {format_mib(mib)}" for name, mib in sizes.items() if mib),
    }
    return {title: cell if cell.isprintable() else repr(cell) for title, cell in cells.items()}


def _names(measurement: Measurement) -> set[str]:
    return {"all", store.identify(measurement), measurement.source} - {""}


def _counted(count: int) -> str:
    return f"{count:,} measurement{'' if count == 1 else 's'}"
