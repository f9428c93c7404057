"""The config that a verl program starts from: its own YAML, and verl's where that is at hand.

A program's source is searched as text, and never imported.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vramplan.core import CannotJudgeError, InputError
from vramplan.core.files import is_file, read_text
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.verl.history import CONFIG_FOLDER
from vramplan.frameworks.verl.settings import ACTOR, ROLLOUT
from vramplan.launch.hydra_config import HydraConfig, compose_config, find_config
from vramplan.launch.launches import Launch
from vramplan.launch.shell.unknowns import first_unknown, is_known, without_marks

_OWN_GPUS = {
    "rollout.nnodes": 1,
    "rollout.n_gpus_per_node": 8,
    f"{ROLLOUT}.checkpoint_engine.backend": "nccl",
    "algorithm.rollout_correction.bypass_mode": True,
}
_ASYNC = _OWN_GPUS | {"async_training.require_batches": 1, "rollout.total_rollout_steps": 100}
_ONE_STEP_OFF = _OWN_GPUS | {f"{ROLLOUT}.free_cache_engine": False}


class _Published(NamedTuple):
    """A config of verl's or of its recipes', for where the file is not at hand."""

    tree: str
    values: Mapping[str, Any] = {}
    own_keys: tuple[str, ...] = ()
    """How its other keys start. None of them moves memory."""


_DAPO_KEYS = ("data.gen_batch_size", "algorithm.filter_groups.", "reward.", "reward_model.")
_PUBLISHED = {
    "ppo_trainer": _Published("rl"),
    "ppo_megatron_trainer": _Published("rl_megatron"),
    "sft_trainer_engine": _Published("sft"),
    "sft_trainer": _Published("old_sft"),
    "dapo_trainer": _Published("rl", {}, _DAPO_KEYS),
    "dapo_megatron_trainer": _Published("rl_megatron", {}, _DAPO_KEYS),
    "fully_async_ppo_trainer": _Published("rl", _ASYNC, ("async_training.",)),
    "fully_async_ppo_megatron_trainer": _Published("rl_megatron", _ASYNC, ("async_training.",)),
    "one_step_off_ppo_trainer": _Published("rl", _ONE_STEP_OFF),
    "one_step_off_ppo_megatron_trainer": _Published("rl_megatron", _ONE_STEP_OFF),
}
_CONFIG_OF_MODULE = {
    r"fsdp_sft_trainer": "sft_trainer",
    r"sft_trainer": "sft_trainer_engine",
    r"fully_async_main": "fully_async_ppo_trainer",
    r"one_step_off_policy": "one_step_off_ppo_trainer",
    r"main_dapo": "dapo_trainer",
    r"": "ppo_trainer",
}
_HYDRA_MAIN = re.compile(r"(?m)^\s*@hydra\.main\(([^)]*)\)")
_SPLITS_GPUS = re.compile(r"trainer\.(?:n_gpus_per_node|nnodes) *//")
_VERLS_GROUP = re.compile(
    r"(?:actor|ref|critic|reward_model)/(?:dp|megatron)_|legacy_reward_impl|model_engine/|"
    r"data/legacy_data|rollout/rollout|model/hf_model|(?:reward|algorithm|distillation|\w*profile\w*"
    r"|transfer_queue)/"
)
_PPO_TRAINER = f"{CONFIG_FOLDER}/ppo_trainer.yaml"
_MOST_FOLDERS_UP = 6


@dataclass
class Origin:
    """What a program has before its overrides."""

    tree: str
    """The one of `history.TREES` that it is, or extends."""
    own: dict[str, Any] = field(default_factory=dict)
    """What its own YAML sets."""
    verls: dict[str, Any] | None = None
    """What verl's YAML sets. None where that is not at hand, so that a release's stands in."""
    folder: Path | None = None
    """Of the config, where all of it is at hand."""
    own_keys: tuple[str, ...] = ()
    choices: Mapping[str, str] = field(default_factory=dict)
    """The config groups that it has, each with its option."""
    notes: list[str] = field(default_factory=list)


def start_of(launch: Launch, flags: Mapping[str, str], overrides: Mapping[str, str]) -> Origin:
    """`flags` are Hydra's, by their long names. `overrides` may choose options of config groups."""
    roots = _roots(launch)
    program = _program(launch.entry, roots)
    source = _text(program)
    if _SPLITS_GPUS.search(source) and not launch.is_lenient:
        raise CannotJudgeError(f"{program} shares out the GPUs in its code, which is not modelled.")
    declared = _HYDRA_MAIN.search(source)
    stated = dict(re.findall(r"(\w+) *= *[\"']([^\"']*)", declared[1])) if declared else {}
    usual = next(name for sign, name in _CONFIG_OF_MODULE.items() if sign in launch.entry)
    name = flags.get("--config-name", stated.get("config_name", usual)).removesuffix(".yaml")
    if not is_known(name):
        raise InputError(f"{launch.span}: --config-name is not known: {first_unknown(name)}.")
    given = flags.get("--config-path", stated.get("config_path", "config"))
    places = [*_places(given, program, roots), *_places(flags.get("--config-dir"), None, roots)]
    checkout = [root / CONFIG_FOLDER for root in roots if is_file(root / _PPO_TRAINER)][:1]
    if path := find_config(name, places):
        folder = path.parents[name.count("/")]
        folders = [folder, *_search_path(path, overrides, roots), *checkout]
        start = _from_files(compose_config(name, folders, overrides), folder, checkout, launch)
    else:
        start = _from_published(name, checkout, overrides, launch)
    if not re.search(r"(?:^|/)verl[./](?:trainer|experimental)[./]", launch.entry):
        unseen = "in its code" if path else "in its code, or in a config of its own,"
        start.notes.append(
            f"{launch.entry} is judged as verl's own workers. What it adds {unseen} is not seen."
        )
    return start


def _from_published(
    name: str, checkout: list[Path], overrides: Mapping[str, str], launch: Launch
) -> Origin:
    if name not in _PUBLISHED and not launch.is_lenient:
        raise CannotJudgeError(
            f"{launch.span} starts from the Hydra config {name}, which is not here. Run `check` in "
            "the folder from which the script is started."
        )
    published = _PUBLISHED.get(name, _PUBLISHED["ppo_trainer"])
    base = next(each for each, its in _PUBLISHED.items() if its.tree == published.tree)
    config = compose_config(base, checkout, overrides)
    start = _from_files(config, next(iter(checkout), None), checkout, launch)
    start.own, start.own_keys = dict(published.values), published.own_keys
    start.folder = start.folder if name == base else None
    return start


def _from_files(
    config: HydraConfig, folder: Path | None, checkout: list[Path], launch: Launch
) -> Origin:
    own = {
        key: value
        for key, value in config.values.items()
        if not any(config.files[key].resolve().is_relative_to(each.resolve()) for each in checkout)
    }
    if not config.absent:
        is_rl = _tree_of(config.values).startswith("rl")
        if is_rl and f"{ACTOR}.ppo_mini_batch_size" not in config.values and not launch.is_lenient:
            raise CannotJudgeError(
                f"The config of {launch.entry} is not one of verl's trainer, so neither are its "
                "workers. They are not modelled."
            )
        verls = {key: value for key, value in config.values.items() if key not in own}
        return Origin(_tree_of(config.values), own, verls, folder, choices=config.choices)
    if extended := next((_PUBLISHED[name] for name in config.absent if name in _PUBLISHED), None):
        values = {**extended.values, **own}
        return Origin(extended.tree, values, None, None, extended.own_keys, config.choices)
    # A copy of verl's own defaults list, whose groups are in the installed package.
    tree = "rl_megatron" if any("megatron" in name for name in config.absent) else "rl"
    foreign = [name for name in config.absent if not _VERLS_GROUP.match(name)]
    if foreign and not launch.is_lenient:
        raise CannotJudgeError(
            f"{launch.span} needs the Hydra config {foreign[0]}, which is not here."
        )
    return Origin(tree, own, choices=config.choices)


def _tree_of(values: Mapping[str, Any]) -> str:
    if "model.partial_pretrain" in values:
        return "old_sft"
    if "model.path" in values and f"{ACTOR}.strategy" not in values:
        return "sft"
    return "rl_megatron" if values.get(f"{ACTOR}.strategy") == "megatron" else "rl"


def _roots(launch: Launch) -> list[Path]:
    """Where a module may be: the working folder, and the folders around the script."""
    script = launch.span.source.path
    around = script.resolve().parents[:_MOST_FOLDERS_UP] if script else ()
    return list(dict.fromkeys([launch.call.directory, *around]))


def _program(entry: str, roots: list[Path]) -> Path | None:
    """Its file. A repository of recipes is the package `recipe`, whatever its folder is called."""
    relative = entry if entry.endswith(".py") else f"{entry.replace('.', '/')}.py"
    paths = (root / each for root in roots for each in (relative, relative.removeprefix("recipe/")))
    return next(filter(is_file, paths), None)


def _text(program: Path | None) -> str:
    try:
        return read_text(program) if program else ""
    except InputError:
        return ""


def _places(folder: str | None, program: Path | None, roots: list[Path]) -> Iterator[Path]:
    """Hydra's place for it, and then its ending under each root, as its start may be elsewhere."""
    if folder is None:
        return
    path = Path(without_marks(folder, "?"))
    if program or path.is_absolute():
        yield program.parent / path if program else path
    if len(path.parts) > 1 or not program:
        endings = (path.parts[at:] for at in range(path.is_absolute(), max(1, len(path.parts) - 1)))
        yield from (root.joinpath(*ending) for ending in endings for root in roots)


def _search_path(config: Path, overrides: Mapping[str, str], roots: list[Path]) -> Iterator[Path]:
    raw = load_yaml(config)
    hydra = raw.get("hydra") if isinstance(raw, dict) else None
    listed = overrides.get("hydra.searchpath") or (
        isinstance(hydra, dict) and hydra.get("searchpath")
    )
    for scheme, place in re.findall(r"(file|pkg)://([^\s,'\"\]]+)", without_marks(str(listed))):
        yield from (
            root / (place.replace(".", "/") if scheme == "pkg" else place) for root in roots
        )
