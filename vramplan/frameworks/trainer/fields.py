"""The flat mapping that a trainer built on transformers takes, from a YAML or from flags."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vramplan.core.epochs import Epochs, epochs_of
from vramplan.core.errors import InputError
from vramplan.core.files import is_file, read_text
from vramplan.core.settings import declare
from vramplan.launch.hydra import parse_value
from vramplan.launch.launches import Flag, Launch, split_flags
from vramplan.launch.shell.unknowns import is_known

LAUNCHER_FLAGS = (
    *("num_gpus", "num_nodes", "num_processes", "num_machines", "nproc_per_node", "nnodes"),
    "config_file",
)
LEFT_OPEN = {
    "model_name_or_path": "model",
    **dict.fromkeys(set(LAUNCHER_FLAGS) - {"config_file"}, "gpu_count"),
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "config_file"), "strategy"),
}
"""Fields that are no key of a setting and that bear on memory, each with what it decides."""
EPOCH_FIELDS = ("num_train_epochs", "max_samples", "val_size")
"""Those that decide a run's length. The second and third are LLaMA-Factory's."""
_USUAL_EPOCHS = 3
# `max_lenght` is this close to `max_length`, and `max_seq_len` to `max_seq_length` is not.
_MISSPELT_RATIO = 0.9


@dataclass(frozen=True)
class Fields:
    """A mapping from a user's file, whose values may be of any type."""

    values: dict[str, Any]
    folder: Path
    working_folder: Path = Path()

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def flag(self, key: str, default: bool = False) -> bool:
        return declare.parsed(declare.flag, self.get(key, default), key)

    def number(self, key: str, default: float) -> float:
        return declare.parsed(declare.number(-declare.MAX_COUNT), self.get(key, default), key)

    def count(self, key: str) -> int | None:
        value = self.get(key)
        return None if value is None else declare.parsed(declare.whole(), value, key)

    def words(self, key: str) -> list[str]:
        return list(declare.texts(self.get(key) or []))

    def is_on(self, key: str) -> bool:
        """Whether a field of any type asks for something."""
        return str(self.get(key)).lower() not in ("none", "false", "0", "0.0", "auto", "", "[]")

    def find(self, name: object) -> Path | None:
        """A file that is named from the working folder, from beside this one, or from above it.

        Projects name their files from their root, which holds the config a few folders down.
        """
        path = Path(str(name))
        above = self.folder.absolute().parents if len(path.parts) > 1 else ()
        folders = (self.working_folder, self.folder, *above)
        return next(filter(is_file, (folder / path for folder in folders)), None)

    def mapping(self, key: str) -> "Fields":
        """A nested mapping, which may also be given as JSON or as the path of a JSON file."""
        value = self.get(key, {})
        if isinstance(value, str):
            path = None if value.startswith("{") else self.find(value)
            try:
                value = json.loads(read_text(path) if path else value)
            except (json.JSONDecodeError, RecursionError) as error:
                what = f"{path} is not JSON" if path else "neither JSON nor an existing file"
                raise InputError(f"{key}={value[:200]!r}: {what}.") from error
        if not isinstance(value, dict):
            raise InputError(f"{key}={value!r}: expected a mapping.")
        return replace(self, values=value)

    @property
    def evaluates(self) -> bool:
        """Whether the trainer evaluates as it trains. YAML reads a bare `no` as false."""
        return self.get("eval_strategy", self.get("evaluation_strategy", "no")) not in ("no", False)

    @property
    def epochs(self) -> Epochs | None:
        """None where `max_samples` cuts each of several data sets, whose sizes are not known."""
        if self.get("max_samples") and "," in ",".join(self.words("dataset")):
            return None
        passes = self.get("num_train_epochs", _USUAL_EPOCHS)
        return epochs_of(passes, self.get("max_samples"), self.get("val_size"), yield_to_steps=True)

    def bare_no_problems(self) -> list[str]:
        return [
            f'YAML reads a bare no as false, which transformers refuses: write {key}: "no".'
            for key in ("eval_strategy", "save_strategy")
            if self.get(key) is False
        ]


def beside(launch: Launch, values: dict[str, Any]) -> Fields:
    """Fields whose files are looked for as the script's own command would."""
    script = launch.span.source.path or Path()
    return Fields(values, script.parent, launch.call.directory)


def launcher_flags(launch: Launch) -> list[Flag]:
    """Those of torchrun, accelerate or deepspeed that say how many GPUs, and how they shard."""
    own = (flag for flag in split_flags(launch.launcher)[1] if flag.name in LAUNCHER_FLAGS)
    return [
        replace(flag, values=flag.values[:1], arguments=flag.arguments[: _words_of(flag)])
        for flag in own
    ]


def flag_values(flags: Collection[Flag]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and why the others are not known."""
    values = {flag.name: _typed(flag) for flag in flags if not flag.doubt}
    negated = [name for name in values if name.startswith("no_") and values[name] is True]
    for name in negated:
        values[name.removeprefix("no_")] = not values.pop(name)
    return values, {flag.name: flag.doubt for flag in flags if flag.doubt}


def left_open(
    launch: Launch, doubts: Mapping[str, str], settings: Mapping[str, str]
) -> dict[str, str]:
    """A reading's `unresolved`, for the keys in `doubts`. `settings` has the setting of each."""
    names = LEFT_OPEN | dict(settings)
    unknown = {names[key]: f"{key}: {why}" for key, why in doubts.items() if key in names}
    if flags := {"--use_deepspeed", "--use_fsdp"}.intersection(launch.call.texts):
        unknown["strategy"] = f"accelerate's {flags.pop()} and the flags beside it are not read"
    return unknown


def visible_gpus(launch: Launch) -> int | None:
    devices = launch.call.devices
    return len(devices) if devices and all(map(is_known, devices)) else None


def misspelt(key: str, known: Iterable[str]) -> str | None:
    """The known key that an unknown one is a slip for, if any is."""
    plain = re.sub(r"[-. ]", "_", key[:200].lower())
    return next(iter(difflib.get_close_matches(plain, known, 1, _MISSPELT_RATIO)), None)


def _words_of(flag: Flag) -> int:
    return 1 if "=" in flag.arguments[0].text else 2


def _typed(flag: Flag) -> Any:
    if len(flag.values) != 1:
        return list(flag.values) or True
    if flag.values[0].startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(flag.values[0])
    return None if flag.values[0] == "None" else parse_value(flag.values[0])
