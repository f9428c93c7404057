"""What a model keeps between tokens, read from its own cache after a pass on the meta device.

Configs name these sizes in many ways, and some not at all. Where the pass cannot run, as with
kernels that want a GPU or code that reads a tensor's values, the config has to do.
"""

import logging
from collections import Counter
from typing import Any, NamedTuple

import torch
import transformers
from msgspec.structs import replace

from vramplan.core.errors import CannotJudgeError
from vramplan.core.shape import KvCache, ModelShape, RecurrentState

logger = logging.getLogger(__name__)

_TOKENS = 3
_OLDER_NAMES = {"mamba": "linear_attention", "attention": "full_attention"}
_STATE_DTYPES = ("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
_UNEVEN = ("num_kv_shared_layers", "attention_k_eq_v", "global_head_dim")
_RECURRENT_SIZES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "head_dim", "ssm_state_size"),
)


class Kept(NamedTuple):
    """By one layer. Without KV it has no heads."""

    heads: int = 0
    head_elements: int = 0
    window: int | None = None
    conv_elements: int = 0
    recurrent_elements: int = 0


def with_caches(shape: ModelShape, decoder: torch.nn.Module, text: Any) -> ModelShape:
    """The shape with its KV caches and recurrent state. `text` is the decoder's config."""
    layers = traced(shape, decoder) or stated(shape, decoder, text)
    # transformers 5.5 gives Gemma 4's sliding layers a cache without a window.
    for index, kind in enumerate((getattr(text, "layer_types", None) or ())[: len(layers)]):
        if kind == "sliding_attention" and not layers[index].window:
            layers[index] = layers[index]._replace(window=getattr(text, "sliding_window", None))
    kinds = Counter((each.heads, each.head_elements, each.window) for each in layers if each.heads)
    unordered = (KvCache(count, *kind) for kind, count in kinds.items())
    caches = tuple(sorted(unordered, key=lambda cache: cache.window or 0))
    states = [each for each in layers if each.conv_elements or each.recurrent_elements]
    if not caches:
        raise CannotJudgeError(f"{shape.model_type} has no attention, and is not modelled.")
    if len(layers) > shape.layers or len(states) < _layer_types(text).count("linear_attention"):
        raise _not_modelled(shape)
    state = RecurrentState(
        layers=len(states),
        conv_elements=max(each.conv_elements for each in layers),
        recurrent_elements=max(each.recurrent_elements for each in layers),
        is_float32="float32" in {getattr(text, name, None) for name in _STATE_DTYPES},
    )
    shape = replace(
        shape,
        attention_layers=kinds.total(),
        sliding_window=caches[-1].window,
        sliding_layers=sum(cache.layers for cache in caches if cache.window),
        state=state if states else None,
    )
    return shape if shape.caches == caches else replace(shape, unequal_caches=caches)


def traced(shape: ModelShape, decoder: torch.nn.Module) -> list[Kept] | None:
    verbosity = transformers.logging.get_verbosity()
    # Its warnings are about the speed of a pass that computes nothing.
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad():
            tokens = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
            # Only in bfloat16 are experts run without reading which ones were chosen.
            output = decoder.to(torch.bfloat16).eval()(input_ids=tokens, use_cache=True)
        layers = (output.get("past_key_values") or output["cache"]).layers
    except Exception as error:  # Model code raises whatever it likes without real tensors.
        logger.debug("%s does not run on the meta device: %r", shape.model_type, error)
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)
    return [_kept(shape, layer) for layer in layers]


def stated(shape: ModelShape, decoder: torch.nn.Module, text: Any) -> list[Kept]:
    """For layers that are all of one size: attention, gated delta nets and Mamba-2."""
    head = (1, shape.latent_kv_dim) if shape.latent_kv_dim else (shape.kv_heads, 2 * shape.head_dim)
    state = _stated_state(decoder)
    known = {
        "full_attention": Kept(*head),
        "sliding_attention": Kept(*head, getattr(text, "sliding_window", None)),
        "linear_attention": state and Kept(0, 0, None, *state),
        "hybrid": state and Kept(*head, None, *state),
        "moe": Kept(),
        "mlp": Kept(),
    }
    layers = [known.get(kind) for kind in _layer_types(text)]
    is_uneven = any(getattr(text, name, None) for name in _UNEVEN)
    if None in layers or is_uneven or not hasattr(text, "use_cache"):
        raise _not_modelled(shape)
    return [layer for layer in layers if layer is not None]


def _stated_state(decoder: torch.nn.Module) -> tuple[int, int] | None:
    for module in decoder.modules():
        for names in _RECURRENT_SIZES:
            if all(hasattr(module, name) for name in (*names, "conv1d")):
                heads, rows, columns = (getattr(module, name) for name in names)
                channels, _, kernel = module.get_parameter("conv1d.weight").shape
                return channels * (kernel - 1), heads * rows * columns
    return None


def _kept(shape: ModelShape, layer: Any) -> Kept:
    tensors = {name: held for name, value in vars(layer).items() if (held := _tensors(value))}
    convs, recurrents = tensors.pop("conv_states", []), tensors.pop("recurrent_states", [])
    conv_elements = sum(each[..., 1:].numel() for each in convs)
    state = conv_elements, sum(each.numel() for each in recurrents)
    if not tensors:
        return Kept(0, 0, None, *state)
    by_token = [each for held in tensors.values() for each in held]
    if "keys" not in tensors or any(each.shape[-2] != _TOKENS for each in by_token):
        raise _not_modelled(shape)
    heads, window = tensors["keys"][0].shape[1], getattr(layer, "sliding_window", None)
    if shape.latent_kv_dim and heads > 1:  # Older transformers cache what the latent expands to.
        return Kept(1, shape.latent_kv_dim, window, *state)
    return Kept(heads, sum(each.numel() for each in by_token) // _TOKENS // heads, window, *state)


def _tensors(value: object) -> list[torch.Tensor]:
    values = value.values() if isinstance(value, dict) else [value]
    return [each for each in values if isinstance(each, torch.Tensor) and each.ndim > 1]


def _layer_types(text: Any) -> list[str]:
    uniform = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    kinds = getattr(text, "layer_types", None) or [uniform] * text.num_hidden_layers
    return [_OLDER_NAMES.get(kind, kind) for kind in kinds]


def _not_modelled(shape: ModelShape) -> CannotJudgeError:
    return CannotJudgeError(f"What {shape.model_type} keeps between tokens is not modelled.")
