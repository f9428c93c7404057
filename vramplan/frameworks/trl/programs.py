"""Which of TRL's trainers a config, or a program of the user's own, is for."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, InputError
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.trainer.fields import Fields, beside, flag_values
from vramplan.frameworks.trl import history
from vramplan.frameworks.trl.fields import every_field
from vramplan.frameworks.trl.settings import COMMANDS
from vramplan.launch.command import commands
from vramplan.launch.launches import Launch, split_flags

_KIND_BY_WORD = {"dpo": "dpo", "grpo": "grpo", "sft": "sft", "reward": "rm", "rm": "rm"}
_OTHER_TRAINERS = re.compile(
    "kto|simpo|rloo|gkd|bco|prm|online|nash|gold|distillation|sdft|ssd"
    # Most new algorithms are some "PO". Those that are left out run on DPO's or GRPO's trainer.
    "|(?!dpo|ipo|apo|mpo|grpo|gspo|dapo|repo|typo|expo)[a-z]{1,2}po"
)
_IN_A_FILES_NAME = {"ppo", "kto", "orpo", "cpo", "simpo", "rloo", "gkd", "bco", "xpo"}
_OTHER_MODEL_KEYS = ("model", "base_model", "model_name", "model_id", "model_path", "pretrain")
_DPO_LOSSES = {"sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down"}
# accelerate's config, which is often kept beside a trainer's, has these fields too.
_OF_ACCELERATE = {"debug", "use_cpu", "fsdp_config", "parallelism_config"}
_OF_TRAINING = {
    *("per_device_train_batch_size", "gradient_accumulation_steps", "gradient_checkpointing"),
    *("learning_rate", "num_train_epochs", "max_steps"),
}
# Of the fields that all of TRL's trainers have, those that scripts for transformers' own lack.
_OF_TRL = {"use_peft", "lora_r", "dataset_num_proc", "dataset_train_split", "dataset_config"}
# And of the fields that only some have, those that such scripts take too.
_OF_ANY_SCRIPT = {"max_length", "max_seq_length", "temperature", "top_p", "top_k", "pad_token"}
_NO_TRAINING = re.compile("eval|infer|generate|merge|predict|test|prep|convert|annotat|score|serve")


def is_config(loaded: Any) -> bool:
    """Whether it has a field of TRL's, and is not that of another trainer built on transformers."""
    if not isinstance(loaded, dict) or (every_field() - _OF_ACCELERATE).isdisjoint(loaded):
        return False
    return not any(tool.claims(loaded) for tool in commands())


def config_before_flags(launch: Launch) -> Path | None:
    """The YAML that some programs take as their first argument."""
    words = [argument.text for argument in split_flags(launch.arguments)[0]]
    if len(words) != 1 or not words[0].endswith((".yaml", ".yml")):
        return None
    return beside(launch, {}).find(words[0]) or Path(words[0])


def takes(program: Launch) -> bool:
    """Whether it trains, names its model as TRL does, and says in some way that it is TRL's."""
    values, doubts = flag_values(split_flags(program.arguments)[1])
    path = config_before_flags(program) or beside(program, {}).find(values.get("config"))
    try:
        loaded = load_yaml(path) if path else {}
    except InputError:
        return False
    keys = {*values, *doubts, *(loaded if isinstance(loaded, dict) else ())}
    if "model_name_or_path" not in keys or not is_config(dict.fromkeys(keys)):
        return False
    words = program_words(program)
    name = " ".join(words)
    if keys.isdisjoint(_OF_TRAINING) and _NO_TRAINING.search(name):
        return False
    is_named = not _KIND_BY_WORD.keys().isdisjoint(words) or bool(other_trainer(words))
    trains = bool(keys & _OF_TRAINING) or bool(re.search("train|finetun", name))
    return is_named or (trains and (has_trls_own(keys) or bool(_named(values, path, COMMANDS))))


def other_trainer(words: Iterable[str]) -> str | None:
    return next(filter(_OTHER_TRAINERS.fullmatch, words), None)


def refuse_anothers_config(fields: Fields, path: Path) -> None:
    """A YAML alone, whose keys or whose names say that none of the modelled trainers reads it."""
    named = [key for key in _OTHER_MODEL_KEYS if fields.get(key)]
    if named and not fields.get("model_name_or_path"):
        raise CannotJudgeError(
            f"{path} names its model by `{named[0]}`, so it is for a trainer that is not modelled. "
            "Describe the job to `vramplan suggest`."
        )
    for name in (path.stem, path.parent.name):
        words = re.findall("[a-z]+", name.lower())
        if not _KIND_BY_WORD.keys().isdisjoint(words):
            return
        # Folders and files are named for much else, so only an algorithm's own name counts.
        if other := next((word for word in words if word in _IN_A_FILES_NAME), None):
            raise CannotJudgeError(f"By its name, {path} is for {other.upper()}: not modelled.")


def has_trls_own(keys: Iterable[str]) -> bool:
    """Whether some are fields that a script for transformers' plain trainer would not take."""
    of_all = frozenset.intersection(*map(history.fields_ever, COMMANDS))
    return not ((every_field() - of_all - _OF_ANY_SCRIPT) | _OF_TRL).isdisjoint(keys)


def program_words(program: Launch) -> list[str]:
    name = program.entry.removesuffix(".py")
    return re.findall("[a-z]+", re.split(r"[/.]", name)[-1].lower())


def kind_of(fields: Fields, path: Path | None, program: Launch | None = None) -> str | None:
    """By the program's name, a field that only one trainer has, or names that the user chose."""
    if program and (named := _only_kind(program_words(program), COMMANDS)):
        return named
    votes = {kind: len(history.fields_ever(kind) & fields.values.keys()) for kind in COMMANDS}
    likeliest = [kind for kind, count in votes.items() if count == max(votes.values())]
    if len(likeliest) == 1:
        return likeliest[0]
    if fields.get("lora_task_type") == "SEQ_CLS":
        return "rm"
    if _DPO_LOSSES & set(fields.words("loss_type")):
        return "dpo"
    return _named(fields.values, path, likeliest) or (None if "dpo" in likeliest else likeliest[0])


def _named(values: dict[str, Any], path: Path | None, among: Iterable[str]) -> str | None:
    names = [path and path.stem, values.get("output_dir"), values.get("run_name")]
    for name in [*names, path and path.parent.name]:
        if kind := _only_kind(re.findall("[a-z]+", Path(str(name)).name.lower()), among):
            return kind
    return None


def _only_kind(words: Iterable[str], among: Iterable[str]) -> str | None:
    named = {_KIND_BY_WORD.get(word) for word in words} & set(among)
    return named.pop() if len(named) == 1 else None
