"""`vramplan learn`: import, list, export and remove the user's own measurements."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import msgspec

from vramplan.cli import render
from vramplan.cli.options import PATH, output_options, set_option
from vramplan.core import Measurement, format_mib, guard, store
from vramplan.core.errors import InputError, did_you_mean
from vramplan.core.files import refuse_existing

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 20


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
        result = _import(files, card, model, assignments)
    elif export:
        result = _export(export, overwrite)
    else:
        result = _remove(remove) if remove else _list(with_table=not as_json)
    render.print_result(as_json, *result)


def _import(
    files: Sequence[Path], card: str | None, model: str | None, settings: Mapping[str, str]
) -> tuple[object, str]:
    from vramplan.workflow.learn import import_files

    imported = import_files(files, card, model, settings)
    _warn([each.message for each in imported.set_aside])
    known = imported.read - imported.added - len(imported.set_aside)
    counts = {"known already": known, "set aside": len(imported.set_aside)}
    rest = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    return imported, f"Learned {_counted(imported.added)}{f' ({rest})' if rest else ''}."


def _warn(messages: Sequence[str]) -> None:
    for message in messages[:_MOST_WARNINGS]:
        logger.warning("%s", _printable(message))
    if rest := messages[_MOST_WARNINGS:]:
        logger.warning("%d more are set aside. --json names them all.", len(rest))


def _export(out: Path, overwrite: bool) -> tuple[object, str]:
    guard.will_read(store.path())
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
    from vramplan.workflow.learn import verdicts

    measurements, path = store.load(), store.path()
    judged = verdicts(measurements)
    if measurements and with_table:
        render.say(render.table(list(map(_row, measurements))), "")
        _warn([each.message() for each in judged if each.doubts])
    rows = [
        {"id": store.identify(row), **msgspec.structs.asdict(row), "set_aside": verdict.reason}
        for row, verdict in zip(measurements, judged, strict=True)
    ]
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
    return {title: _printable(cell) for title, cell in cells.items()}


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _names(measurement: Measurement) -> set[str]:
    return {"all", store.identify(measurement), measurement.source} - {""}


def _counted(count: int) -> str:
    return f"{count:,} measurement{'' if count == 1 else 's'}"
