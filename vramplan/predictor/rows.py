"""A table's row as a job on some hardware."""

import difflib
import logging
import os
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import DECLARATIONS, Hardware, InputError, Job, spelling
from vramplan.core.cards import find_card
from vramplan.core.settings import declare
from vramplan.inputs import column_key, plain_number

logger = logging.getLogger(__name__)

# Columns that say what runs where, and their other spellings.
_PLACES = {
    **{name: name for name in ("model", "algorithm", "framework", "nodes", "total_gib")},
    **dict.fromkeys(["device", "gpu", "card"], "device"),
    **dict.fromkeys(["gpu_count", "gpus"], "gpu_count"),
}
_BLANKS = frozenset({"", "nan", "null", "n/a", "na"})


class RowReader:
    """Reads the columns that it knows and ignores the others.

    `card` and `settings` (`--gpu` and `--set`) hold for every row, whatever its cells say. A
    model's folder is looked for in the working folder, then in the table's `folder`.
    """

    def __init__(
        self,
        columns: Iterable[Any],
        card: str | None,
        settings: Mapping[str, Any] | None,
        folder: Path = Path(),
    ) -> None:
        self._model = cache(partial(_model_named, folder))
        self._keys = {column: column_key(str(column)) for column in columns}
        self._setting_columns: dict[tuple[str, str], dict[Any, str]] = {}
        self._place_columns: dict[str, Any] = {}
        for column, key in self._keys.items():
            place = _PLACES.get(key)
            if place and (other := self._place_columns.setdefault(place, column)) != column:
                raise InputError(f"both {other!r} and {column!r} give the {place}. Keep one.")
        given = dict(settings or {}) | ({"device": card} if card else {})
        self._places = {_PLACES[key]: given.pop(key) for key in list(given) if key in _PLACES}
        self._settings = given
        if "model" not in self._place_columns | self._places:
            raise InputError("there is no `model` column. Add one, or give --set model=ID.")
        if "device" in self._places:
            self._place_columns.pop("total_gib", None)
        for name in self._places.keys() & self._place_columns.keys():
            _warn_replaced(self._place_columns[name])

    def read(self, fields: Mapping[Any, Any]) -> tuple[Job, Hardware]:
        cells = {name: cell(fields, column) for name, column in self._place_columns.items()}
        place = {name: value for name, value in cells.items() if value is not None} | self._places
        for name in ("model", "algorithm"):
            if name in cells and name not in place:
                raise InputError(f"the {name} is blank. Fill it in, or delete the row.")
        kind = place.get("algorithm") or self._usual_kind
        framework = place.get("framework") and str(place["framework"])
        job = Job(str(kind), self._model(str(place["model"])), framework)
        values = {
            self._keys[column]: _setting_cell(fields, column, name)
            for column, name in self._columns_for(job).items()
        }
        job = job.replace(**values, **self._settings)
        fewest_gpus = job.given.get("rollout_tp_size", 1) if job.kind == "serve" else None
        return job, self._hardware(place, fewest_gpus)

    @cached_property
    def _usual_kind(self) -> str:
        """For rows without an `algorithm`: serve where only an engine's settings are given."""
        spellings = spelling.spellings("grpo", Job("grpo", "").framework)
        keys = [*self._keys.values(), *self._settings]
        names = {spellings[key] for key in keys if key in spellings}
        kind = "serve" if names and all(map(Job("serve", "").applies, names)) else "grpo"
        logger.info(
            "No algorithm is given, so rows count as %s. --set algorithm= says another.", kind
        )
        return kind

    def _columns_for(self, job: Job) -> dict[Any, str]:
        """The columns that are settings of this kind of job, each with the setting's name."""
        if (job.kind, job.framework) not in self._setting_columns:
            spellings = spelling.spellings(job.kind, job.framework)
            pinned = {job.setting_name(key) for key in self._settings}
            columns: dict[Any, str] = {}
            for column, key in self._keys.items():
                if key not in spellings:
                    _warn_if_misspelt(column, key, job)
                elif spellings[key] in pinned:
                    _warn_replaced(column)
                elif key in (self._keys[other] for other in columns):
                    raise InputError(f"two columns are called {key}. Keep one.")
                else:
                    columns[column] = spellings[key]
            self._setting_columns[job.kind, job.framework] = columns
        return self._setting_columns[job.kind, job.framework]

    def _hardware(self, place: Mapping[str, Any], fewest_gpus: int | None) -> Hardware:
        figures = {
            name: read_number(place[name], name, whole=name != "total_gib")
            for name in ("gpu_count", "nodes", "total_gib")
            if name in place
        }
        if "gpu_count" not in figures and "gpu_count" in self._place_columns and not fewest_gpus:
            raise InputError("gpu_count is blank. Give the number of GPUs.")
        return _hardware(
            str(place["device"]) if "device" in place else None,
            int(figures.get("gpu_count", fewest_gpus or 1)),
            int(figures["nodes"]) if "nodes" in figures else None,
            figures.get("total_gib"),
        )


def cell(fields: Mapping[Any, Any], column: Any) -> Any:
    """A cell's value; None where it is blank, however spreadsheets and pandas write that."""
    value = fields.get(column)
    is_blank = value is None or str(value).strip().lower() in _BLANKS
    return None if is_blank else value


def read_number(value: Any, column: str, *, whole: bool = False) -> float:
    parse = declare.whole() if whole else declare.number(0)
    return declare.parsed(lambda raw: parse(plain_number(str(raw))), value, column)


def _model_named(folder: Path, name: str) -> str:
    is_beside = os.path.isdir(folder / name.strip()) and not os.path.isdir(name.strip())  # noqa: PTH112 (Path's can raise)
    return str(folder / name.strip()) if is_beside else name


def _setting_cell(fields: Mapping[Any, Any], column: Any, name: str) -> Any:
    value = cell(fields, column)
    if not isinstance(value, str) or "," not in value:
        return value
    try:
        return plain_number(value)
    except ValueError as error:
        raise InputError(f"{name}: {error}.") from error


@lru_cache(maxsize=256)
def _hardware(
    device: str | None, gpu_count: int, nodes: int | None, usable_gib: float | None
) -> Hardware:
    if device is None:
        from vramplan.devices import has_gpu, local_hardware

        if not has_gpu():
            raise InputError("no card is given. Add a `device` column, or give --gpu A100-40GB.")
        card = local_hardware(None).card
    else:
        card = find_card(device)
    if usable_gib:
        # vLLM logs CUDA's total, which moves with the driver.
        usable_mib = round(usable_gib * 1024)
        total_mib = max(card.total_mib, usable_mib)
        card = msgspec.structs.replace(card, usable_mib=usable_mib, total_mib=total_mib)
    return Hardware(card, gpu_count, nodes=nodes)


def _warn_replaced(column: Any) -> None:
    logger.warning("The column %r is not used: one value is given for every row.", column)


def _warn_if_misspelt(column: Any, key: str, job: Job) -> None:
    known = spelling.defaults(job.kind, job.framework)
    close = difflib.get_close_matches(key[:100], [*known, "gpu_count"], n=1, cutoff=0.88)
    if close and key not in DECLARATIONS and key not in _PLACES:
        logger.warning("The column %r is no setting, and is ignored. Is it %s?", column, close[0])
