"""What a folder of reference log-probs was computed with."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core import InputError
from vramplan.core.files import check_version, read_text
from vramplan.inputs.columns import find_column
from vramplan.inputs.examples import Pair, column_with_value, pair_of, with_system
from vramplan.inputs.layouts import RowLayout

PROVENANCE_FILE = "provenance.json"
PROVENANCE_VERSION = 2
CHOSEN_COLUMN = "ref_chosen_logps"
REJECTED_COLUMN = "ref_rejected_logps"


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    version: int = PROVENANCE_VERSION
    model: str
    adapter: str | None
    dtype: str
    quantization: str
    max_length: int
    column: str | None
    chosen_column: str | None = None
    rejected_column: str | None = None
    template: str | None = None
    tokenizer: str
    chat_template: str
    """This and `tokenizer` are SHA-256 digests."""
    has_eval: bool
    computed_on: datetime.date
    """The day of the run, since some chat templates write today's date into the prompt."""
    packages: dict[str, str]

    def pair_of(self, row: Mapping[str, Any]) -> Pair:
        """A row's pair as it was scored. A script may have renamed the columns to TRL's since."""
        named = {
            name: getattr(self, name) for name in ("column", "chosen_column", "rejected_column")
        }
        kept = {
            name: each for name, each in named.items() if each and column_with_value(row, [each])
        }
        if self.version == 1:  # Its rows were read in TRL's layout alone.
            return pair_of(row, kept.get("column"))
        layout = RowLayout(**kept, template=self.template)
        if not all(find_column(row, [name]) for name in layout.columns()):
            layout = RowLayout(**kept)
        fields = layout.restate(row)
        return with_system(pair_of(fields, layout.column), fields)


def read_provenance(path: str | Path) -> Provenance | None:
    """The provenance of a precompute folder, or of a split in one; None for any other path."""
    path = Path(path).expanduser()
    folder = path.parent if path.name in ("train.parquet", "eval.parquet") else path
    file = folder / PROVENANCE_FILE
    if not file.is_file():
        return None
    try:
        content = msgspec.json.decode(read_text(file), type=dict)
        check_version(content.get("version"), PROVENANCE_VERSION, str(file))
        return msgspec.convert(content, Provenance)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged ({error}). Run the precompute again.") from None


def train_argv(folder: str | Path) -> list[str]:
    """What stands in for `trl dpo` to train from the folder's values."""
    name = str(folder)
    return ["vramplan", "train-dpo", f"./{name}" if name.startswith("-") else name]
