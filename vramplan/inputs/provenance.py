"""What a folder of reference log-probs was computed with."""

import datetime
from pathlib import Path

import msgspec

from vramplan.core import InputError
from vramplan.core.files import check_version, read_text

PROVENANCE_FILE = "provenance.json"
PROVENANCE_VERSION = 1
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
    tokenizer: str
    chat_template: str
    """This and `tokenizer` are SHA-256 digests."""
    has_eval: bool
    computed_on: datetime.date
    """The day of the run, since some chat templates write today's date into the prompt."""
    packages: dict[str, str]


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
