"""Loading a job's model and adapter onto its devices."""

import copy
import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from vramplan.core import InputError, Job
from vramplan.engine.backend import default_dtype, is_out_of_memory, make_resident
from vramplan.engine.model import Model
from vramplan.frameworks.builtin.passes import is_reward_model
from vramplan.inputs.named_models import adapter_config
from vramplan.inputs.pretrained import model_name

_TEXT_SIDE = re.compile(r"\blanguage_model\.")
_HEAD = re.compile(r"\.(?:lm_head|score)\.")
# In the name of an adapter's tensor. Experts are one module or many, by the release that saved it.
_AROUND_A_MODULE = re.compile(r"^base_model\.model\.|\.(?:lora_|base_layer\.|experts\.).*")
_REWARD_CLASS = re.compile("SequenceClassification|Reward")
_BITSANDBYTES: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "int8": {"load_in_8bit": True},
}


def load_model(job: Job, devices: Sequence[str]) -> Model:
    settings, first = job.settings, torch.device(devices[0])
    dtype = default_dtype(first) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    auto_class, config = auto_class_and_config(job)
    options = _quantization(job, dtype) | _placement(job, devices, auto_class, config)
    transformers.logging.disable_progress_bar()
    with _explained(f"the weights of {job.model}"):
        module, report = auto_class.from_pretrained(
            model_name(job.model),
            config=config,
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    from_adapter = {"score.weight"} if settings.adapter else set()
    if missing := sorted(set(report["missing_keys"]) - from_adapter):
        raise InputError(
            f"The checkpoint of {job.model} lacks {len(missing)} of the model's weights, "
            f"such as {missing[0]}, which would be random. Give a complete checkpoint."
        )
    if settings.adapter:
        module = _with_adapter(module, settings.adapter)
    model = Model(module.eval())
    make_resident(module)
    return model


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loaders raise whatever they like on a file that is off.
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"Cannot load {what}: {cause} Running needs a complete folder, or a hub id that you "
            "have access to (see HF_TOKEN)."
        ) from error


def _quantization(job: Job, dtype: torch.dtype) -> dict[str, Any]:
    wanted = job.settings.quantization
    if wanted is None or wanted == job.shape.quantization:
        return {}
    if wanted not in _BITSANDBYTES or job.shape.quantization != "none":
        raise InputError(
            f"{job.model} cannot be turned into quantization={wanted} while loading. Give a "
            "checkpoint that is stored so, or use nf4 or int8 on an unquantised one."
        )
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(f"quantization={wanted} needs `pip install bitsandbytes`.")
    config = transformers.BitsAndBytesConfig(bnb_4bit_compute_dtype=dtype, **_BITSANDBYTES[wanted])
    return {"quantization_config": config}


def auto_class_and_config(job: Job) -> tuple[Any, Any]:
    """What loads the model. A reward model is refused where text is wanted, and the reverse."""
    trusted = job.settings.trust_remote_code
    with _explained(f"the config of {job.model}"):
        config = transformers.AutoConfig.from_pretrained(
            model_name(job.model), trust_remote_code=trusted
        )
    has_head = any(map(_REWARD_CLASS.search, config.architectures or ()))
    adapter = adapter_config(job.settings.adapter) if job.settings.adapter else {}
    rates = has_head or adapter.get("task_type") == "SEQ_CLS"
    wants_one = is_reward_model(job)
    if rates and not wants_one:
        raise InputError(
            f"{job.settings.adapter or job.model} is a reward model: it rates text, and predicts "
            "none. Use it with `vramplan run score`, without --judge."
        )
    if not wants_one:
        return _writer_class(config), config
    if not rates:
        raise InputError(
            f"{job.model} is not a reward model (sequence classification). To have it rate the "
            "answers as a judge, add --judge RUBRIC.txt."
        )
    if has_head and config.num_labels != 1:
        raise InputError(f"{job.model} has {config.num_labels} labels, and a score needs one.")
    config.num_labels = 1
    return transformers.AutoModelForSequenceClassification, config


def _writer_class(config: Any) -> Any:
    """Most multimodal models have no class for text alone, and are loaded whole."""
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _placement(job: Job, devices: Sequence[str], auto_class: Any, config: Any) -> dict[str, Any]:
    if len(devices) == 1:
        return {} if devices[0] == "cpu" else {"device_map": {"": devices[0]}}
    with _explained(f"the config of {job.model}"), torch.device("meta"):
        trusted = job.settings.trust_remote_code
        skeleton = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trusted)
    return {"device_map": split_evenly(skeleton, job.shape.layers, devices)}


def split_evenly(skeleton: Any, layers: int, devices: Sequence[str]) -> dict[str, str]:
    """A device map with equal shares of the layers, and so of the KV cache, as the plan assumes.

    Everything else is on the first device, but for an untied output head, which is on the last.
    """
    stacks = {
        name: sum(tensor.numel() for tensor in module.parameters())
        for name, module in skeleton.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == layers
    }
    stack = max(stacks, key=stacks.__getitem__)
    placed = {f"{stack}.{n}": devices[n * len(devices) // layers] for n in range(layers)}
    head = skeleton.get_output_embeddings() or skeleton.score
    is_tied = head.weight is skeleton.get_input_embeddings().weight
    parent, prefix = skeleton, ""
    for step in stack.split("."):
        for name, module in parent.named_children():
            if name != step:
                placed[prefix + name] = devices[-1 if module is head and not is_tied else 0]
        parent, prefix = getattr(parent, step), f"{prefix}{step}."
    return placed


def _with_adapter(module: Any, adapter: str) -> Any:
    """The model with the adapter's layers in it. Merging would round differently from training."""
    tensors = _tensors_of(adapter)
    from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

    with _explained(f"the adapter {adapter}"):
        config = PeftConfig.from_pretrained(model_name(adapter))
        reads_the_prompt = getattr(config, "alora_invocation_tokens", None)
        if config.is_prompt_learning or config.is_adaption_prompt or reads_the_prompt:
            raise InputError(
                f"The adapter {adapter} adds to the prompt or depends on it, which vramplan does "
                "not run. Use one that changes weights, such as LoRA."
            )
        if not any(_TEXT_SIDE.search(f"{name}.") for name, _ in module.named_modules()):
            tensors = _of_the_text_side(tensors)
            config.target_modules = _on_the_text_side(config.target_modules)
        config.base_model_name_or_path = None  # PEFT warns where it is spelt otherwise.
        adapted = get_peft_model(module, config)
        unused = set_peft_model_state_dict(adapted, tensors).unexpected_keys
    if unused:
        raise InputError(
            f"{len(unused)} of the {len(tensors)} tensors of the adapter {adapter} have no place "
            f"in this model, such as {unused[0]}. Give the one that it was trained on, or merge it."
        )
    return adapted.get_base_model()


def refuse_misplaced(job: Job) -> None:
    """Refuse an adapter with tensors for modules that the checkpoint's own class lacks.

    vLLM skips those without a word, and would generate as the base model.
    """
    adapter, (auto_class, config) = job.settings.adapter or "", auto_class_and_config(job)
    tensors, own_class = (
        _tensors_of(adapter),
        getattr(transformers, (config.architectures or ["?"])[0], None),
    )
    with _explained(f"the config of {job.model}"), torch.device("meta"):
        trusted = job.settings.trust_remote_code
        skeleton = (
            own_class(config)
            if own_class
            else auto_class.from_config(config, trust_remote_code=trusted)
        )
    modules = {name for name, _ in skeleton.named_modules()}
    if unused := [name for name in tensors if _AROUND_A_MODULE.sub("", name) not in modules]:
        raise InputError(
            f"vLLM would ignore {len(unused)} of the {len(tensors)} tensors of the adapter "
            f"{adapter}, such as {unused[0]}. Use --engine builtin, or merge it."
        )


def _tensors_of(adapter: str) -> dict[str, torch.Tensor]:
    if importlib.util.find_spec("peft") is None:
        raise InputError("An adapter needs PEFT: `pip install 'vramplan[peft]'`.")
    from peft import load_peft_weights

    with _explained(f"the adapter {adapter}"):
        return dict(load_peft_weights(model_name(adapter), device="cpu"))


def _of_the_text_side(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """For a language model that is loaded alone. A tower's tensors cannot reach the text."""
    if not any(map(_TEXT_SIDE.search, tensors)):
        return tensors
    kept = [name for name in tensors if _TEXT_SIDE.search(name) or _HEAD.search(name)]
    return {_TEXT_SIDE.sub("", name): tensors[name] for name in kept}


def _on_the_text_side(targets: Any) -> Any:
    """A pattern or names of modules, for a multimodal checkpoint's language model alone."""
    if isinstance(targets, str):
        return re.sub(r"language_model(\\\.)?", "", targets)
    return targets and {_TEXT_SIDE.sub("", name) for name in targets}
