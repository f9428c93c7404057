"""The files of one split: in a folder, behind a glob, or in a data set of the hub."""

import glob
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from vramplan.core import InputError, guard
from vramplan.core.paths import is_hub_id
from vramplan.inputs.source import InputFile, locate

logger = logging.getLogger(__name__)

# A data set may be there in several formats. The first of these is read.
_FORMATS = ((".parquet",), (".arrow",), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".txt",))
_NOT_ROWS = {"config", "dataset_info", "dataset_infos", "dataset_dict", "state", "provenance"}
_FILES_SHOWN = 5
_FOLDER_PATTERNS = ("*", "*/*", "*/*/*")
# The words and the pattern by which the `datasets` library knows a split.
_SPLIT_WORD = re.compile(
    r"(?i)(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)"
    r"(set|data)?(?![a-z])"
)
_UNNAMED = "other"
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")
_NUMBER = re.compile(r"[-_. ]*(part|shard|chunk)?[-_. ]*\d+$")


def find_files(
    path: str | Path, split: str | None, subset: str | None
) -> tuple[InputFile, list[InputFile]]:
    """The input as a whole, and its files in order."""
    name, place = str(path), Path(path).expanduser()
    whole = InputFile(place, name)
    if is_hub_id(name):
        files = _of_hub(whole, split, subset)
    elif re.search(r"[*?[]", name) and not glob.glob(glob.escape(str(place))):  # noqa: PTH207
        matches = map(Path, glob.glob(str(place), recursive=True))  # noqa: PTH207 (it is absolute)
        files = _one_split(whole, [file for file in matches if file.is_file()], split, subset)
    elif (whole := locate(path)).path.is_dir():
        files = _of_folder(whole, split, subset)
    elif split or subset:
        raise whole.error("one file has no splits or subsets; drop the option, or name its folder")
    else:
        return whole, [whole]
    return whole, [InputFile(file, str(file)) for file in files]


def _of_folder(folder: InputFile, split: str | None, subset: str | None) -> list[Path]:
    path = folder.path
    if (path / "dataset_dict.json").exists():
        saved = sorted(state.parent.name for state in path.glob("*/state.json"))
        path, split = path / _choose(folder, saved, split), None
    if not (path / "state.json").exists():
        found = (file for pattern in _FOLDER_PATTERNS for file in path.glob(pattern))
        files = [file for file in found if _holds_rows(file.relative_to(path)) and file.is_file()]
        return _one_split(folder, files, split, subset)
    if split or subset:
        raise folder.error("this saved dataset has no splits or subsets; drop the option")
    try:
        state = json.loads((path / "state.json").read_bytes())
        return [path / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError):
        raise folder.error("its state.json is damaged; save the dataset again") from None


def _holds_rows(file: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in file.parts)
    is_known = _format_of(file) < len(_FORMATS) - 1  # A folder's .txt is a licence or a context.
    return is_known and not is_hidden and _stem(file) not in _NOT_ROWS


def _one_split(
    whole: InputFile, files: list[Path], split: str | None, subset: str | None
) -> list[Path]:
    if not files:
        raise whole.error(
            "it holds no saved dataset and no Parquet, JSON or CSV file; check the path"
        )
    files = [file.absolute() for file in files]
    root = Path(os.path.commonpath([file.parent for file in files]))
    for file in files:
        if _split_of(file.relative_to(root)) != _UNNAMED:  # Read or not, it is the data set's.
            guard.will_read(file)
    if subset:
        files = [file for file in files if subset in file.relative_to(root).parts[:-1]]
        if not files:
            raise whole.error(f"it has no folder {subset!r} with rows")
    splits = defaultdict(list)
    for file in sorted(files, key=_natural_order):
        splits[_split_of(file.relative_to(root))].append(file)
    name = _choose(whole, splits, split)
    first_format = min(map(_format_of, splits[name]))
    read = [file for file in splits[name] if _format_of(file) == first_format]
    folders = sorted({file.parent for file in read})
    if name != _UNNAMED and len(folders) > 1:
        above = os.path.commonpath(folders)
        names = ", ".join(sorted({str(f.relative_to(above)).partition("/")[0] for f in folders}))
        raise whole.error(f"{name} is in several subsets; choose with --subset from {names}")
    if (len(read) < len(files) and not split) or (name == _UNNAMED and len(read) > 1):
        shown = ", ".join(file.name for file in read[:_FILES_SHOWN])
        more = f" and {len(read) - _FILES_SHOWN:,} more" if len(read) > _FILES_SHOWN else ""
        logger.info("%s: reading %s%s.", whole.name, shown, more)
    return read


def _choose(whole: InputFile, splits: Collection[str], wanted: str | None) -> str:
    """The split that is asked for; else the only one, `train`, or the only one for training."""
    for_training = [name for name in splits if "train" in name.lower()]
    fitting = [wanted] if wanted else list(splits) if len(splits) == 1 else for_training
    fitting = ["train"] if "train" in fitting else fitting
    if len(fitting) == 1 and fitting[0] in splits:
        return fitting[0]
    named = ", ".join(sorted(splits))
    if wanted:
        raise whole.error(f"it has no split {wanted!r}; its splits are {named}")
    raise whole.error(f"splits are never merged; choose with --split from {named}")


def _split_of(file: Path) -> str:
    """The split that the file's name gives, or else the nearest of its folders'."""
    stem = _stem(file)
    if _SPLIT_WORD.search(stem):
        return _NUMBER.sub("", _SHARD.sub("", stem))
    for folder in reversed(file.parts[:-1]):
        if _SPLIT_WORD.match(name := folder.removeprefix("split=")):
            return name
    return _SHARD.sub("", stem) if _SHARD.search(stem) else _UNNAMED


def _stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


def _format_of(file: Path) -> int:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    return next((at for at, suffixes in enumerate(_FORMATS) if suffix in suffixes), len(_FORMATS))


def _natural_order(file: Path) -> list[str]:
    """So that part-10 follows part-9."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]


def _of_hub(whole: InputFile, split: str | None, subset: str | None) -> list[Path]:
    """The Arrow files that `datasets` caches for the split."""
    no_file = "no such file or folder"
    try:
        import datasets
    except ImportError:
        way_out = "if it is a data set of the hub, `pip install datasets`"
        raise whole.error(f"{no_file}; {way_out}") from None
    try:
        name = _choose(whole, datasets.get_dataset_split_names(whole.name, subset), split)
        dataset = datasets.load_dataset(whole.name, subset, split=name)
    except InputError:
        raise
    except Exception as error:  # The hub's client and each loader have errors of their own.
        cause = f"{' '.join(str(error).split()):.300}".rstrip(".")
        hint = "; choose with --subset" if "Config name is missing" in cause else ""
        raise whole.error(f"{no_file}, and the hub gave no data set ({cause}){hint}") from None
    return [Path(each["filename"]) for each in dataset.cache_files]
