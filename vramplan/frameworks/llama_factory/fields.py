"""LLaMA-Factory's fields: which it refuses together, and which are not modelled."""

from vramplan.core import CannotJudgeError, spelling
from vramplan.core.errors import did_you_mean
from vramplan.frameworks.llama_factory import history
from vramplan.frameworks.trainer import own_keys
from vramplan.frameworks.trainer.fields import LAUNCHER_FLAGS, Fields, misspelt
from vramplan.frameworks.trainer.unmodelled import UNBOUNDED, Unmodelled

KIND_OF_STAGE = {"pt": "sft", "sft": "sft", "dpo": "dpo", "rm": "rm"}
METHODS = ("lora", "full", "freeze")
# Each saves so much that a verdict without it would fail jobs that run.
_OTHER_METHODS = {
    "use_galore": "GaLore",
    "use_apollo": "APOLLO",
    "use_badam": "BAdam",
    "use_unsloth": "Unsloth",
    "use_kt": "KTransformers",
    "use_hyper_parallel": "HyperParallel",
    "use_asft_loss": "ASFT's loss and reference model",
}
_OF_MEGATRON = {
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")),
    "use_distributed_optimizer",
}
_OF_TRAINING = ("do_train", "stage", "dataset", "output_dir", "per_device_train_batch_size")
_MEMORY_FIELDS = (
    *("model_name_or_path", "stage", "deepspeed", "fsdp", "fsdp_config", "neat_packing"),
    *("quantization_method", *_OTHER_METHODS),
)
_GROWTH = {
    **dict.fromkeys(("use_adam_mini", "use_muon", "use_dft_loss", "ref_model_quantization_bit"), 0),
    "freeze_language_model": 0,
    # A router in each layer, or the SVD of one matrix at a time.
    **dict.fromkeys(("mixture_of_depths", "pissa_init"), 0.05),
    # One more fp32 copy of the logits, at a moment that holds two of the three at the peak.
    **dict.fromkeys(("use_eaft_loss", "compute_accuracy", "upcast_lmhead_output"), 0.1),
    # Wider or shifted copies of a few of a layer's tensors.
    **dict.fromkeys(("upcast_layernorm", "shift_attn"), 0.15),
    **dict.fromkeys(("fp8", "predict_with_generate", "use_v1_kernels"), UNBOUNDED),
}
# Their tokens count within `cutoff_len`, so only the encoder's own pass is left out.
_FROZEN_TOWER, _TRAINED_TOWER = 0.1, 0.5


def listed(fields: Fields, key: str) -> list[str]:
    """A list, which LLaMA-Factory also takes as text with commas."""
    return [name.strip() for text in fields.words(key) for name in text.split(",") if name.strip()]


def refuse_unmodelled(fields: Fields, name: str) -> None:
    stage, method = fields.get("stage", "sft"), fields.get("finetuning_type", "lora")
    if why := _trains_nothing(fields):
        raise CannotJudgeError(f"{name} {why}. Of LLaMA-Factory, only training is modelled.")
    if stage in ("ppo", "kto"):
        raise CannotJudgeError(f"LLaMA-Factory's {stage} stage is not modelled.")
    if not _OF_MEGATRON.isdisjoint(fields.values):
        raise CannotJudgeError("LLaMA-Factory's Megatron back ends are not modelled.")
    others = [title for key, title in _OTHER_METHODS.items() if fields.flag(key)]
    others += ["OFT"] * (method == "oft")
    if fields.get("quantization_bit") and fields.get("quantization_method") in ("hqq", "eetq"):
        others.append(f"{fields.get('quantization_method')} quantisation")
    if others:
        raise CannotJudgeError(f"LLaMA-Factory is not modelled with {others[0]}.")
    own_keys.refuse_deciding(fields, _own_keys(fields), "LLaMA-Factory")


def refuse_inference(fields: Fields, name: str) -> None:
    """A YAML alone, which has nothing that training needs."""
    if not _trains_nothing(fields) and fields.values.keys().isdisjoint(_OF_TRAINING):
        raise CannotJudgeError(f"{name} is for chat. Of LLaMA-Factory, only training is modelled.")


def problems(fields: Fields, at: history.Release) -> list[str]:
    """The rules about fields that are no settings of ours; the planner has the others."""
    unknown = [
        f"{key} is no field of LLaMA-Factory. Did you mean {meant}?"
        for key in _foreign_keys(fields)
        if (meant := _misspelt(key))
    ]
    unknown += [
        f"No release of LLaMA-Factory has {key} beside this file's other keys."
        + did_you_mean(key, [each for each in history.spans() if history.has_field(each, at)])
        for key in fields.values
        if key in history.spans() and not history.has_field(key, at)
    ]
    broken = [message for message, is_broken in _rules(fields, at).items() if is_broken]
    return unknown[: own_keys.MOST_NAMED] + broken + fields.bare_no_problems()


def notes(fields: Fields) -> list[str]:
    own, method = _own_keys(fields), fields.get("finetuning_type", "lora")
    is_switched_off = not fields.flag("gradient_checkpointing", True)
    found = {
        f"No field of LLaMA-Factory, so taken for a fork's own and ignored: {own_keys.listing(own)}"
        ". LLaMA-Factory itself would fail on that.": own,
        "Without do_train, LLaMA-Factory trains nothing. It is judged as if that were set.": (
            not fields.flag("do_train")
        ),
        "LLaMA-Factory checkpoints unless disable_gradient_checkpointing is set, whatever "
        "gradient_checkpointing says.": (
            is_switched_off and not fields.flag("disable_gradient_checkpointing")
        ),
        "max_length only limits generation: training rows are cut at cutoff_len.": (
            "max_length" in fields.values
        ),
        f"lora_rank has no effect with finetuning_type {method}.": (
            "lora_rank" in fields.values and method != "lora"
        ),
        "Without bf16 or fp16, LLaMA-Factory trains these weights in float32.": (
            method != "lora" and not any(map(fields.flag, ("bf16", "fp16", "pure_bf16")))
        ),
    }
    return [note for note, applies in found.items() if applies]


def add_unmodelled(found: Unmodelled, fields: Fields) -> None:
    found.add_those_on(fields, _GROWTH)
    method = fields.get("finetuning_type", "lora")
    if method == "freeze":
        found.add_those_on(fields, {"freeze_extra_modules": UNBOUNDED})
        if fields.get("freeze_trainable_modules", "all") != "all":
            found.add("freeze_trainable_modules", fields.get("freeze_trainable_modules"), 0)
    if method == "lora":
        # It adapts fewer layers, and a model from scratch is built in fp32.
        found.add_those_on(fields, {"use_llama_pro": 0, "train_from_scratch": 1})
        others = [name for name in listed(fields, "additional_target") if _is_in_layers(name)]
        if others:
            found.add("additional_target", ",".join(others))
    if not fields.flag("freeze_vision_tower", True):
        found.add("freeze_vision_tower", False, _TRAINED_TOWER)
    elif pixels := next(filter(fields.is_on, ("image_max_pixels", "image_resolution")), None):
        found.add(pixels, fields.get(pixels), _FROZEN_TOWER)
    own_keys.add_sizing(found, fields, _own_keys(fields))


def _is_in_layers(module: str) -> bool:
    """Whether it is neither of the vocabulary's two tables, which are modelled, nor a norm."""
    parts = ("embed", "lm_head", "output_layer", "wte", "norm")
    return not any(part in module for part in parts)


def _trains_nothing(fields: Fields) -> str | None:
    if fields.flag("do_train"):
        return None
    if fields.get("export_dir"):
        return "exports a model"
    if fields.flag("do_predict") or fields.flag("do_eval") or fields.get("task"):
        return "evaluates a model"
    return "has do_train off, and so only loads a model" if "do_train" in fields.values else None


def _rules(fields: Fields, at: history.Release) -> dict[str, bool]:
    stage, method = fields.get("stage", "sft"), fields.get("finetuning_type", "lora")
    is_quantised, streams = fields.is_on("quantization_bit"), fields.flag("streaming")
    has_split = fields.number("val_size", 0) > 0
    of_sft = ("predict_with_generate", "neat_packing", "train_on_prompt", "mask_history")
    of_lora = ("adapter_name_or_path", "loraplus_lr_ratio", "use_rslora", "use_dora", "pissa_init")
    evaluates = fields.evaluates or fields.flag("do_eval")
    return {
        **{f"{key} is only for stage sft.": fields.is_on(key) and stage != "sft" for key in of_sft},
        **{
            f"{key} is only for finetuning_type lora.": fields.is_on(key) and method != "lora"
            for key in of_lora
        },
        **{
            f"{key} does not go with quantization_bit.": is_quantised and fields.is_on(key)
            for key in ("pissa_init", "resize_vocab", "fp8")
        },
        "A quantised model cannot be trained with quantization_device_map auto.": (
            fields.get("quantization_device_map") == "auto"
        ),
        "streaming needs max_steps.": streams and fields.number("max_steps", -1) <= 0,
        "streaming does not go with max_samples.": streams and fields.is_on("max_samples"),
        "Give val_size or eval_dataset, not both.": has_split and fields.is_on("eval_dataset"),
        "Evaluation needs val_size or eval_dataset.": (
            evaluates and not (has_split or fields.is_on("eval_dataset"))
        ),
        "Stage rm refuses load_best_model_at_end.": (
            stage == "rm" and fields.flag("load_best_model_at_end")
        ),
        "neat_packing with flash_attn fa2 needs per_device_train_batch_size 1.": (
            at >= (0, 9, 5)
            and fields.flag("neat_packing")
            and fields.get("flash_attn") == "fa2"
            and fields.number("per_device_train_batch_size", 8) > 1
        ),
    }


def _foreign_keys(fields: Fields) -> list[str]:
    known = {*history.spans(), *LAUNCHER_FLAGS}
    return [key for key in fields.values if key not in known]


def _own_keys(fields: Fields) -> list[str]:
    return [key for key in _foreign_keys(fields) if not _misspelt(key)]


def _misspelt(key: str) -> str | None:
    table = (
        each for kind in ("sft", "dpo") for each in spelling.keys(kind, "llama-factory").values()
    )
    known = {name for each in table for name in (*each.names, *each.followers)}
    return misspelt(key, sorted({*known, *_MEMORY_FIELDS}))
