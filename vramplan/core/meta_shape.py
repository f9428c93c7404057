"""A model's shape, read off transformers' own modules on torch's meta device (no weights)."""

from collections import Counter
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.settings import DTYPE_BYTES
from vramplan.core.shape import Linear, ModelShape

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
_WITHOUT_KV = {"mamba", "conv", "mlp", "moe", "recurrent"}


def shape_of_folder(model: str, trust_remote_code: bool) -> ModelShape:
    """The shape of a hub id, or of a folder with a `config.json`."""
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
        return shape_of_config(config, trust_remote_code)
    except CannotJudgeError:
        raise
    except Exception as error:  # Model code raises whatever it likes on a config that is off.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{model} comes with its own code. If you trust it, add --trust-remote-code."
            ) from error
        cause = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise InputError(
            f"transformers {transformers.__version__} cannot build {model} as a causal language "
            f"model: {cause}"
        ) from error


def shape_of_config(config: Any, trust_remote_code: bool = False) -> ModelShape:
    text = config.get_text_config()
    layers = text.num_hidden_layers
    experts = _first(text, "num_experts", "num_local_experts", "n_routed_experts")
    if not 0 < layers <= MAX_LAYERS or experts > MAX_EXPERTS:
        raise ValueError(f"the limits are 1 to {MAX_LAYERS} layers and {MAX_EXPERTS} experts")
    if not hasattr(text, "num_attention_heads"):
        raise CannotJudgeError(f"{config.model_type} has no attention, and is not modelled.")
    model = _build(config, trust_remote_code)
    blocks = _decoder_blocks(model, layers)
    parameters = _count(model)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    experts_per_token = _first(text, "num_experts_per_tok", "top_k_experts") if experts else 0
    of_experts = (tensor for name, tensor in model.named_parameters() if ".experts." in name)
    expert_parameters = sum(tensor.numel() for tensor in of_experts)
    idle_parameters = expert_parameters * (experts - experts_per_token) // max(experts, 1)
    heads = text.num_attention_heads
    attention_layers, sliding_layers = _attention_layers(text)
    dtype = str(text.dtype or config.dtype).removeprefix("torch.")
    return ModelShape(
        model_type=config.model_type,
        parameters=parameters,
        active_parameters=parameters - idle_parameters,
        embedding_parameters=embedding.numel() + (0 if head is embedding else head.numel()),
        largest_layer_parameters=max(_count(block) for block in blocks),
        largest_tensor_parameters=max(tensor.numel() for tensor in model.parameters()),
        hidden_size=text.hidden_size,
        intermediate_size=_mlp_width(text, experts_per_token),
        layers=layers,
        attention_layers=attention_layers,
        attention_heads=heads,
        kv_heads=_kv_heads(text),
        head_dim=_first(text, "qk_head_dim", "head_dim") or text.hidden_size // heads,
        vocab_size=embedding.shape[0],
        tied_embeddings=head is embedding,
        max_positions=_first(text, "max_position_embeddings") or None,
        linears=_linears(blocks),
        dtype=dtype if dtype in DTYPE_BYTES else "float32",
        quantization=_quantization(getattr(config, "quantization_config", None)),
        sliding_window=text.sliding_window if sliding_layers else None,
        sliding_layers=sliding_layers,
        latent_kv_dim=_first(text, "kv_lora_rank") and text.kv_lora_rank + text.qk_rope_head_dim,
        experts=experts,
        experts_per_token=experts_per_token,
        attention_softcap=bool(getattr(text, "attn_logit_softcapping", None)),
        logit_softcap=bool(getattr(text, "final_logit_softcapping", None)),
    )


def _build(config: Any, trust_remote_code: bool) -> Any:
    auto_class = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return auto_class.from_config(config, trust_remote_code=trust_remote_code)


def _decoder_blocks(model: torch.nn.Module, layers: int) -> torch.nn.ModuleList:
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    stacks = [module for module in lists if len(module) == layers]
    if not stacks:
        raise CannotJudgeError("This model is no plain stack of layers, and is not modelled.")
    return max(stacks, key=_count)


def _linears(blocks: torch.nn.ModuleList) -> tuple[Linear, ...]:
    counts: Counter[tuple[str, int, int]] = Counter()
    for path, module in blocks.named_modules():
        name = path.rpartition(".")[2]
        if isinstance(module, torch.nn.Linear):
            counts[name, module.in_features, module.out_features] += 1
        elif isinstance(module, Conv1D):
            counts[name, module.nx, module.nf] += 1
    return tuple(Linear(*kind, count) for kind, count in counts.items())


def _attention_layers(text: Any) -> tuple[int, int]:
    """How many layers keep a KV cache, and how many of those look through a sliding window."""
    has_window = bool(_first(text, "sliding_window"))
    uniform = ["sliding_attention" if has_window else "full_attention"] * text.num_hidden_layers
    kinds = getattr(text, "layer_types", None) or uniform
    cached = [kind for kind in kinds if "linear" not in kind and kind not in _WITHOUT_KV]
    return len(cached), cached.count("sliding_attention") if has_window else 0


def _kv_heads(text: Any) -> int:
    if getattr(text, "multi_query", False) and not getattr(text, "new_decoder_architecture", False):
        return 1
    return _first(text, "num_key_value_heads", "num_kv_heads", "num_attention_heads")


def _mlp_width(text: Any, experts_per_token: int) -> int:
    dense: int = _first(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * text.hidden_size
    if not experts_per_token:
        return dense
    expert = _first(text, "moe_intermediate_size") or dense
    shared = _first(text, "shared_expert_intermediate_size")
    return (experts_per_token + _first(text, "n_shared_experts")) * expert + shared


def _quantization(described: dict[str, Any] | None) -> str:
    if not described:
        return "none"
    method = str(described.get("quant_method", ""))
    if described.get("load_in_4bit"):
        return "nf4"
    if "fp8" in method:
        return "fp8"
    groups = described.get("config_groups") or {"": {}}
    weights = next(iter(groups.values())).get("weights") or {}
    bits = described.get("bits") or weights.get("num_bits") or (4 if "fp4" in method else 8)
    if bits <= 4:
        return "int4"
    return "fp8" if weights.get("type") == "float" else "int8"


def _count(module: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _first(config: Any, *names: str) -> int:
    """The first of these fields that is set, or 0. One given for each layer counts at its most."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return int(max(value) if isinstance(value, list) else value)
