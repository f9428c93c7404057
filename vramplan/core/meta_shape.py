"""A model's shape, read off transformers' own modules on torch's meta device (no weights)."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.meta_cache import with_caches
from vramplan.core.meta_quantization import converted, quantised_bytes, stored_format
from vramplan.core.settings import DTYPE_BYTES
from vramplan.core.shape import Linear, ModelShape

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")
_NOT_MLP = re.compile(r"attn|attention|mamba|conv|per_layer|mixer\.(o|out)_proj")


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
    text = _decoder_config(config)
    layers, heads = text.num_hidden_layers, text.num_attention_heads
    experts = _first(text, "num_experts", "num_local_experts", "n_routed_experts")
    if not 0 < layers <= MAX_LAYERS:
        raise ValueError(f"the limits are 1 to {MAX_LAYERS} layers")
    if experts > MAX_EXPERTS:
        raise CannotJudgeError(f"A model of more than {MAX_EXPERTS} experts is not modelled.")
    # Read first: building a model sets the dtype of its text config.
    dtype = str(text.dtype or config.dtype).removeprefix("torch.")
    model = _build(config, trust_remote_code)
    decoder, blocks = _decoder(model, layers)
    parameters = _count(model)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    embeddings = {id(embedding): embedding.numel(), id(head): head.numel()}
    of_text = _text_parameters(decoder, blocks) | embeddings
    tower_parameters = parameters - sum(of_text.values()) if config.sub_configs else 0
    tables = {id(each.weight) for each in decoder.modules() if isinstance(each, torch.nn.Embedding)}
    table_parameters = sum(of_text.get(table, 0) for table in tables - embeddings.keys())
    routed = [
        tensor
        for name, tensor in blocks.named_parameters()
        if ".experts." in name or (tensor.ndim == 3 and len(tensor) == experts)
    ]
    experts = experts if routed else 0
    experts_per_token = _first(text, *_EXPERTS_PER_TOKEN) if experts else 0
    if routed and not experts_per_token:
        raise CannotJudgeError(f"How {config.model_type} routes to its experts is not modelled.")
    expert_parameters = sum(tensor.numel() for tensor in routed)
    idle_parameters = expert_parameters * (experts - experts_per_token) // max(experts, 1)
    described = getattr(config, "quantization_config", None)
    in_layers = parameters - sum(embeddings.values()) - tower_parameters
    unquantised = in_layers - converted(blocks, described) if described else table_parameters
    mlp_width = _mlp_width(text, blocks, experts_per_token)
    shape = ModelShape(
        model_type=config.model_type,
        parameters=parameters,
        active_parameters=parameters - idle_parameters - tower_parameters - table_parameters,
        embedding_parameters=sum(embeddings.values()),
        largest_layer_parameters=max(_count(block) for block in blocks),
        largest_tensor_parameters=max(tensor.numel() for tensor in model.parameters()),
        hidden_size=text.hidden_size,
        intermediate_size=mlp_width,
        layers=layers,
        attention_layers=layers,
        attention_heads=heads,
        kv_heads=_kv_heads(text),
        head_dim=_first(text, "qk_head_dim", "head_dim") or text.hidden_size // heads,
        vocab_size=embedding.shape[0],
        tied_embeddings=head is embedding,
        max_positions=max(0, _first(text, "max_position_embeddings")) or None,
        linears=_linears(blocks),
        dtype=dtype if dtype in DTYPE_BYTES else "float32",
        quantization=stored_format(described),
        latent_kv_dim=_first(text, "kv_lora_rank") and text.kv_lora_rank + text.qk_rope_head_dim,
        experts=experts,
        experts_per_token=experts_per_token,
        attention_softcap=bool(getattr(text, "attn_logit_softcapping", None)),
        logit_softcap=bool(getattr(text, "final_logit_softcapping", None)),
        gated_mlp=_is_gated(blocks, text.hidden_size, mlp_width),
        tower_parameters=tower_parameters,
        unquantised_parameters=unquantised,
        quantised_bytes=quantised_bytes(described),
    )
    return with_caches(shape, decoder, text)


def _decoder_config(config: Any) -> Any:
    """The text model's config. Where its layers differ, the first one's."""
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise CannotJudgeError(f"{config.model_type} has an encoder, and is not modelled.")
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        text = text.per_layer_config[0]
    if not hasattr(text, "num_attention_heads"):
        raise CannotJudgeError(f"{config.model_type} has no attention, and is not modelled.")
    return text


def _build(config: Any, trust_remote_code: bool) -> Any:
    auto_class = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    try:
        with torch.device("meta"):
            return auto_class.from_config(config, trust_remote_code=trust_remote_code)
    except ImportError as error:
        missing = " ".join(str(error).split()).partition(". ")[0]
        raise CannotJudgeError(f"{config.model_type} cannot be built here: {missing}.") from error


def _decoder(model: torch.nn.Module, layers: int) -> tuple[torch.nn.Module, torch.nn.ModuleList]:
    """The largest stack of that many layers, and the module that runs it."""
    stacks = [
        (module, child)
        for module in model.modules()
        for child in module.children()
        if isinstance(child, torch.nn.ModuleList) and len(child) == layers
    ]
    if not stacks:
        raise CannotJudgeError("This model is no plain stack of layers, and is not modelled.")
    return max(stacks, key=lambda pair: _count(pair[1]))


def _linears(blocks: torch.nn.ModuleList) -> tuple[Linear, ...]:
    counts = Counter((path.rpartition(".")[2], *sizes) for path, sizes in _matrices(blocks))
    return tuple(Linear(*kind, count) for kind, count in counts.items())


def _matrices(blocks: torch.nn.Module) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each linear module's path, with its inputs and outputs."""
    for path, module in blocks.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield path, (module.in_features, module.out_features)
        elif isinstance(module, Conv1D):
            yield path, (module.nx, module.nf)


def _kv_heads(text: Any) -> int:
    if getattr(text, "multi_query", False) and not getattr(text, "new_decoder_architecture", False):
        return 1
    return _first(text, "num_key_value_heads", "num_kv_heads", "num_attention_heads")


def _mlp_width(text: Any, blocks: torch.nn.ModuleList, experts_per_token: int) -> int:
    """With experts, the active ones and the MLP that every token takes beside them."""
    stated = _first(text, "intermediate_size", "n_inner", "ffn_dim")
    sparse = [block for block in blocks if any(".experts" in n for n, _ in block.named_modules())]
    widths = [
        inputs
        for path, (inputs, outputs) in _matrices(sparse[-1] if sparse else blocks)
        if outputs == text.hidden_size and not _NOT_MLP.search(path) and ".experts." not in path
    ]
    if experts_per_token:
        expert = _first(text, "moe_intermediate_size") or stated
        return experts_per_token * expert + max(widths, default=0)
    return stated if stated in widths else max(widths, default=stated)


def _is_gated(blocks: torch.nn.ModuleList, hidden_size: int, width: int) -> bool:
    """Whether the MLPs widen to twice as much as they narrow from."""
    if any(getattr(module, "has_gate", None) is False for module in blocks.modules()):
        return False
    sizes = Counter(sizes for path, sizes in _matrices(blocks) if not _NOT_MLP.search(path))
    ups = sizes[hidden_size, width] + 2 * sizes[hidden_size, 2 * width]
    return not ups or width == hidden_size or ups != sizes[width, hidden_size]


def _count(module: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def _text_parameters(decoder: torch.nn.Module, blocks: torch.nn.ModuleList) -> dict[int, int]:
    """The size of each of the decoder's tensors by its id, bar encoders that it holds itself."""
    sizes: dict[int, int] = {}
    for child in decoder.children():
        parts = child.modules()
        if child is blocks or not any(isinstance(p, transformers.PreTrainedModel) for p in parts):
            sizes |= {id(tensor): tensor.numel() for tensor in child.parameters()}
    return sizes


def _first(config: Any, *names: str) -> int:
    """The first of these fields that is set, or 0. One given for each layer counts at its most."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return int(max(value) if isinstance(value, list) else value)
