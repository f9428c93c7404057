"""Loading a job's model onto its devices."""

import copy
import importlib.util
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers

from vramplan.core import InputError, Job
from vramplan.engine.adapters import with_adapter
from vramplan.engine.backend import default_dtype, make_resident
from vramplan.engine.load_errors import explained
from vramplan.engine.model import Model
from vramplan.frameworks.builtin.passes import is_reward_model
from vramplan.inputs.named_models import adapter_config
from vramplan.inputs.pretrained import model_name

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
    with explained(f"the weights of {job.model}"):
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
        module = with_adapter(module, settings.adapter)
    model = Model(module.eval())
    make_resident(module)
    return model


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
    with explained(f"the config of {job.model}"):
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
    skeleton = _skeleton(job, auto_class, config)
    return {"device_map": split_evenly(skeleton, job.shape.layers, devices)}


def checkpoints_skeleton(job: Job) -> Any:
    """The class that the checkpoint names, which vLLM follows. Ours may be its text side alone."""
    auto_class, config = auto_class_and_config(job)
    own_class = getattr(transformers, (config.architectures or ["?"])[0], None)
    return _skeleton(job, auto_class, config, own_class)


def _skeleton(job: Job, auto_class: Any, config: Any, own_class: Any = None) -> Any:
    """The model without its weights."""
    build = partial(auto_class.from_config, trust_remote_code=job.settings.trust_remote_code)
    with explained(f"the config of {job.model}"), torch.device("meta"):
        return (own_class or build)(copy.deepcopy(config))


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
