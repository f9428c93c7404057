"""The config that a verl command line composes, as far as it bears on memory."""

import re
from dataclasses import dataclass, field
from typing import Any

from vramplan.core.errors import CannotJudgeError, did_you_mean
from vramplan.frameworks.verl import keys
from vramplan.frameworks.verl.settings import ENTRY, VERSION
from vramplan.launch.hydra import parse_value, split_override
from vramplan.launch.launches import Launch
from vramplan.launch.shell.state import Argument
from vramplan.launch.shell.unknowns import first_unknown, is_known, is_unset, without_marks

_MODELLED_ENTRY = re.compile(r"(^|verl[./]trainer[./])main_ppo(\.py)?$")
_INTERPOLATION = re.compile(r"\$\{([\w.]+)\}")
_CONFIG_NAME_FLAGS = ("--config-name", "-cn")
_FOLDER_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd")


@dataclass
class Composed:
    values: dict[str, Any] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    """Keys whose value is not known, and why. The key "" is a whole argument."""
    foreign_keys: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def get(self, key: str) -> Any:
        return self.values.get(key, keys.DEFAULTS.get(key))


def compose(launch: Launch) -> Composed:
    """The launch's overrides. A job that the memory model does not describe is refused."""
    if not launch.is_lenient and not _MODELLED_ENTRY.search(launch.entry):
        raise CannotJudgeError(
            f"{launch.span} starts {launch.entry}, which has its own defaults and training loop. "
            f"Of verl {VERSION}, only {ENTRY} is modelled."
        )
    composed = Composed()
    for argument in _without_hydra_flags(launch):
        _apply(composed, argument)
    for key in composed.values:
        _interpolate(composed, key)
    for key, (modelled, what) in keys.REQUIRED_VALUES.items():
        value = composed.values.get(key)
        if value is not None and value not in modelled and not launch.is_lenient:
            raise CannotJudgeError(f"The script sets {key}={value}, and {what} are not modelled.")
    if composed.foreign_keys and not launch.is_lenient:
        _refuse_foreign(*dict.fromkeys(composed.foreign_keys))
    return composed


def _without_hydra_flags(launch: Launch) -> list[Argument]:
    arguments, remaining = [], iter(launch.arguments)
    for argument in remaining:
        flag, equals, value = argument.text.partition("=")
        if flag in (*_CONFIG_NAME_FLAGS, *_FOLDER_FLAGS) and not equals:
            value = next(remaining, Argument("")).text
        value = without_marks(value, "...")
        if flag in _CONFIG_NAME_FLAGS and "megatron" in value and not launch.is_lenient:
            raise CannotJudgeError(f"{flag}={value} trains with Megatron; only FSDP is modelled.")
        is_own_name = flag in _CONFIG_NAME_FLAGS and value.removesuffix(".yaml") != "ppo_trainer"
        is_own_folder = flag in _FOLDER_FLAGS and not re.search(r"(^|trainer/)config/?$", value)
        if (is_own_name or is_own_folder) and not launch.is_lenient:
            raise CannotJudgeError(
                f"{flag}={value} replaces verl's ppo_trainer config with one that is not read. "
                "Describe the job to `vramplan suggest` with --set instead."
            )
        if not flag.startswith("-"):
            arguments.append(argument)
    return arguments


def _apply(composed: Composed, argument: Argument) -> None:
    text = argument.text
    if is_unset(text):
        variable = first_unknown(text).variable
        composed.notes.append(f"${variable} is not set, so it adds no overrides.")
        return
    parts = split_override(text)
    if parts is None:
        if not is_known(text):
            composed.doubts[""] = str(first_unknown(text))
        else:
            composed.problems.append(
                f"{argument.span}: Hydra refuses the argument {text[:80]!r}, which is not "
                "key=value. Look for a stray space, also after a backslash."
            )
        return
    prefix, key, value = parts
    known = keys.known_keys()
    is_checked = key.split(".")[0] not in ("hydra", "model_engine")
    if not prefix and is_checked and key not in known and key not in composed.values:
        composed.foreign_keys.append(key)
    has_value = composed.values[key] is not None if key in composed.values else known.get(key)
    if prefix == "+" and has_value and is_known(value) and not value.startswith(("[", "{")):
        composed.problems.append(
            f"Hydra refuses +{key}, because verl {VERSION} already has that key. Drop the +."
        )
    composed.doubts.pop(key, None)
    composed.values[key] = parse_value(value) if prefix != "~" and is_known(value) else None
    if not is_known(value):
        composed.doubts[key] = str(first_unknown(value))


def _interpolate(composed: Composed, key: str) -> None:
    """Follows `key='${other.key}'`; a resolver or a circle leaves the key in doubt."""
    value = composed.values[key]
    for _ in range(10):
        reference = _INTERPOLATION.fullmatch(value) if isinstance(value, str) else None
        if not reference or composed.get(reference[1]) is None:
            break
        value = composed.get(reference[1])
    if isinstance(value, str) and "${" in value:
        composed.doubts[key] = f"the interpolation {value[:80]} is not followed"
        value = None
    composed.values[key] = value


def _refuse_foreign(first: str, *others: str) -> None:
    if ".megatron." in first:
        raise CannotJudgeError(f"The script sets {first}, and Megatron is not modelled.")
    also = f" (nor {', '.join(others[:5])})" if others else ""
    ending = first.rpartition(".")[2]
    section = [key for key in keys.known_keys() if key.split(".")[0] == first.split(".")[0]]
    moved = [key for key in section if key.endswith(f".{ending}")]
    raise CannotJudgeError(
        f"verl {VERSION} has no key {first}{also}. Either it is misspelt, or the script is "
        f"for another version of verl, whose keys are not read."
        f"{did_you_mean(first, moved or keys.known_keys())}"
    )
