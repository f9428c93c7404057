"""A PEFT adapter's tensors under the names of the model that is to take them.

A multimodal checkpoint has two classes, the whole and its language model alone, and an adapter
bears the names of the one that trained it. Both engines would skip the other's without a word.
"""

import importlib.util
import json
import re
from pathlib import Path
from typing import Any

import torch

from vramplan.core import InputError
from vramplan.engine.load_errors import explained
from vramplan.inputs.named_models import ADAPTER_CONFIG, adapter_config
from vramplan.inputs.pretrained import model_name

Tensors = dict[str, torch.Tensor]

_PREFIX = "base_model.model."
_TEXT_SIDE = re.compile(r"\blanguage_model\.")
_HEAD = re.compile(r"\.(?:lm_head|score)\.")
# In the name of a tensor. Experts are one module or many, by the release that saved it.
_WITHIN_A_MODULE = re.compile(r"\.(?:lora_|base_layer\.|experts\.).*")
_NAME_MODULES = (
    *("target_modules", "target_parameters", "feedforward_modules", "modules_to_save"),
    "trainable_token_indices",
)
_BY_MODULE = ("rank_pattern", "alpha_pattern")


def with_adapter(module: Any, adapter: str) -> Any:
    """The model with the adapter's layers in it. Merging would round differently from training."""
    renaming = _Renaming(adapter, module)
    tensors = renaming.tensors
    from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

    with explained(f"the adapter {adapter}"):
        config = PeftConfig.from_pretrained(model_name(adapter))
        reads_the_prompt = getattr(config, "alora_invocation_tokens", None)
        if config.is_prompt_learning or config.is_adaption_prompt or reads_the_prompt:
            raise InputError(
                f"The adapter {adapter} adds to the prompt or depends on it, which vramplan does "
                "not run. Use one that changes weights, such as LoRA."
            )
        vars(config).update(renaming.of_config(vars(config)))
        config.base_model_name_or_path = None  # PEFT warns where it is spelt otherwise.
        adapted = get_peft_model(module, config)
        unused = set_peft_model_state_dict(adapted, tensors).unexpected_keys
    _refuse(adapter, tensors, unused)
    return adapted.get_base_model()


def save_renamed(adapter: str, skeleton: Any, folder: Path) -> None:
    """Write a LoRA as if it had been trained on the skeleton's class, for vLLM to read."""
    from safetensors.torch import save_file

    renaming, config = _Renaming(adapter, skeleton), adapter_config(adapter)
    tensors = renaming.tensors
    modules = {name: _WITHIN_A_MODULE.sub("", name.removeprefix(_PREFIX)) for name in tensors}
    _refuse(adapter, tensors, [name for name in tensors if modules[name] not in renaming.modules])
    save_file(tensors, folder / "adapter_model.safetensors")
    renamed = json.dumps(config | renaming.of_config(config))
    (folder / ADAPTER_CONFIG).write_text(renamed, encoding="utf-8")


class _Renaming:
    """Two names are of one module if they differ only by `language_model.`."""

    def __init__(self, adapter: str, model: Any) -> None:
        self.modules: set[str] = {name for name, _ in model.named_modules()}
        self._own = {_TEXT_SIDE.sub("", name): name for name in self.modules}
        self._is_text_alone = self._own.keys() == self.modules
        self._new_names: dict[str, str] = {}
        saved = _load(adapter)
        if self._is_text_alone and any(map(_TEXT_SIDE.search, saved)):  # A tower reaches no text.
            saved = {n: t for n, t in saved.items() if _TEXT_SIDE.search(n) or _HEAD.search(n)}
        self.tensors = {self._of_tensor(name): tensor for name, tensor in saved.items()}

    def of_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The fields that name modules. A pattern gives way to the modules that it matched."""
        from peft.utils.other import get_pattern_key

        names, fields = dict(self._new_names), dict[str, Any]()
        if all(old == new for old, new in names.items()):
            return fields
        for field in filter(config.get, _NAME_MODULES):
            value = config[field]
            if isinstance(value, str):
                fields[field] = [names[old] for old in names if re.fullmatch(value, old)] or value
            elif isinstance(value, dict):
                fields[field] = {self._of_ending(name): value[name] for name in value}
            else:
                fields[field] = [self._of_ending(n) if isinstance(n, str) else n for n in value]
        for target in config.get("target_parameters") or ():
            owner, _, leaf = target.rpartition(".")
            owners = (old for old in self._new_names if old.endswith(owner))
            names |= {f"{old}.{leaf}": f"{names[old]}.{leaf}" for old in owners}
        for field in filter(config.get, _BY_MODULE):
            values = config[field]
            keys = {names[old]: get_pattern_key(list(values), old) for old in names}
            fields[field] = {new: values[key] for new, key in keys.items() if key in values}
        return fields

    def _of_ending(self, name: str) -> str:
        """Of the end of a module's or a parameter's name, as PEFT matches it."""
        plain = _TEXT_SIDE.sub("", name)
        if _TEXT_SIDE.match(name) and f"model.{plain}" in self._own:  # Alone, it may match more.
            plain = f"model.{plain}"
        owner, dot, leaf = plain.rpartition(".")
        return self._own.get(plain) or self._own.get(owner, owner) + dot + leaf

    def _of_tensor(self, name: str) -> str:
        """By the innermost module that the model has."""
        module = name.removeprefix(_PREFIX)
        while module and _TEXT_SIDE.sub("", module) not in self._own:
            module = module.rpartition(".")[0]
        own = self._new_names[module] = self._own[_TEXT_SIDE.sub("", module)]
        return name if own == module else _PREFIX + own + name.removeprefix(_PREFIX)[len(module) :]


def _load(adapter: str) -> Tensors:
    if importlib.util.find_spec("peft") is None:
        raise InputError("An adapter needs PEFT: `pip install 'vramplan[peft]'`.")
    from peft import load_peft_weights

    with explained(f"the adapter {adapter}"):
        return dict(load_peft_weights(model_name(adapter), device="cpu"))


def _refuse(adapter: str, tensors: Tensors, unused: list[str]) -> None:
    if unused:
        raise InputError(
            f"{len(unused)} of the {len(tensors)} tensors of the adapter {adapter} have no place "
            f"in this model, such as {unused[0]}. Give the one that it was trained on, or merge it."
        )
