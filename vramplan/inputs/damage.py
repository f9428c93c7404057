"""A table of measurements without the lines that would keep the rest from being read."""

import atexit
import tempfile
from collections.abc import Callable
from pathlib import Path

from vramplan.core import InputError
from vramplan.inputs.formats.detect import detect
from vramplan.inputs.source import InputFile, locate
from vramplan.inputs.table import Table, open_table


def open_undamaged(path: Path, skip: Callable[[InputError], None]) -> Table:
    """The whole table; failing that, a CSV file's sound lines. `skip` is told of each other one."""
    try:
        table = open_table(path)
        table.count()
        return table
    except InputError:
        source = locate(path)
        if not {".csv", ".tsv"} & set(map(str.lower, path.suffixes)):
            raise
        with source.open() as file:
            faults = {number: _fault(line) for number, line in enumerate(file, 1) if _fault(line)}
        if not faults or 1 in faults:
            raise
    for number, fault in faults.items():
        skip(source.error(fault, number))
    with source.open() as file, tempfile.NamedTemporaryFile(delete=False) as copy:
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        copy.writelines(b"\n" if at in faults else line for at, line in enumerate(file, 1))
    sound = InputFile(Path(copy.name), source.name)
    return Table(sound, [sound], detect([sound], None, keeps_nulls=False), limit=None)


def _fault(line: bytes) -> str:
    if b"\0" in line:
        return "a NUL byte, which is no text"
    if line.decode(errors="ignore").encode() != line:
        return "this is not UTF-8 text"
    return "a quote is left open" if line.count(b'"') % 2 else ""
