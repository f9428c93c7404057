"""The dimensions of a model that its memory depends on."""

from collections.abc import Sequence

import msgspec

from vramplan.core.errors import InputError


class Linear(msgspec.Struct, frozen=True):
    """One kind of linear module inside the layers, such as `q_proj`, and how many there are."""

    name: str
    in_features: int
    out_features: int
    count: int


class KvCache(msgspec.Struct, frozen=True, omit_defaults=True):
    """Layers that cache alike."""

    layers: int
    heads: int
    head_elements: int
    """Of one token in one head: its key and its value. A latent is one head."""
    window: int | None = None

    def elements(self, tensor_parallel: int = 1) -> int:
        """Of one token in one layer, on one GPU, which holds at least a whole head."""
        return max(1, self.heads // tensor_parallel) * self.head_elements


class RecurrentState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What linear attention or Mamba keeps for one sequence in one layer, whatever its length."""

    layers: int
    conv_elements: int
    """The convolution's past inputs."""
    recurrent_elements: int
    is_float32: bool = False
    """Whether the checkpoint asks for the recurrent part in float32."""


class ModelShape(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Counts are elements, not bytes. Tied weights count once."""

    model_type: str
    parameters: int
    active_parameters: int
    """Those that a token of text passes through: neither idle experts nor towers."""
    embedding_parameters: int
    """The input embedding and, where it is not tied, the output head."""
    largest_layer_parameters: int
    largest_tensor_parameters: int
    hidden_size: int
    intermediate_size: int
    """The MLP's width for one token: in a mixture of experts, that of its active experts."""
    layers: int
    attention_layers: int
    """Layers that keep a KV cache: fewer than `layers` in a hybrid, or where layers share one."""
    attention_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    tied_embeddings: bool
    max_positions: int | None
    linears: tuple[Linear, ...]
    dtype: str = "float32"
    """The checkpoint's own."""
    quantization: str = "none"
    """The checkpoint's own: none, fp8, int8, int4, mxfp4 or nf4."""
    sliding_window: int | None = None
    sliding_layers: int = 0
    latent_kv_dim: int = 0
    """With latent attention, the elements cached for one token in one layer."""
    experts: int = 0
    experts_per_token: int = 0
    attention_softcap: bool = False
    logit_softcap: bool = False
    gated_mlp: bool = True
    """False where the MLP is two matrices, as in GPT-2, and not three."""
    tower_parameters: int = 0
    """Of `parameters`, the vision and audio encoders with their projectors."""
    unquantised_parameters: int = 0
    """Outside the embedding, the head and the towers, what quantisation leaves as it is: further
    embedding tables, and all that a quantised checkpoint did not convert."""
    quantised_bytes: float | None = None
    """Of one weight of a 4-bit checkpoint with its share of the scales, if it names its groups."""
    unequal_caches: tuple[KvCache, ...] = ()
    """Set where `kv_heads` and `head_dim` do not describe every layer's cache."""
    state: RecurrentState | None = None

    @property
    def caches(self) -> tuple[KvCache, ...]:
        """The KV caches, those of full attention first."""
        if self.unequal_caches:
            return self.unequal_caches
        head = (1, self.latent_kv_dim) if self.latent_kv_dim else (self.kv_heads, 2 * self.head_dim)
        full = KvCache(self.attention_layers - self.sliding_layers, *head)
        sliding = KvCache(self.sliding_layers, *head, self.sliding_window)
        return tuple(cache for cache in (full, sliding) if cache.layers)

    def kv_elements_per_token(self, tensor_parallel: int = 1) -> int:
        """Over all layers, on one GPU. A latent cache is not split by tensor parallelism."""
        return sum(cache.layers * cache.elements(tensor_parallel) for cache in self.caches)

    def lora_targets(self, target_modules: Sequence[str] | None = None) -> tuple[Linear, ...]:
        """The linear modules that PEFT would adapt; None and `all-linear` mean all of them."""
        if target_modules is None or "all-linear" in target_modules:
            return self.linears
        endings = {name.rpartition(".")[2] for name in target_modules}
        targets = tuple(linear for linear in self.linears if linear.name in endings)
        if not targets:
            known = ", ".join(sorted({linear.name for linear in self.linears}))
            raise InputError(
                f"lora_target_modules {', '.join(target_modules)} match nothing in this model. "
                f"Use all-linear, or some of: {known}."
            )
        return targets

    def lora_parameters(self, rank: int, target_modules: Sequence[str] | None = None) -> int:
        targets = self.lora_targets(target_modules) if rank else ()
        return rank * sum(each.count * (each.in_features + each.out_features) for each in targets)
