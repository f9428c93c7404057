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


class ModelShape(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Counts are elements, not bytes. Tied weights count once."""

    model_type: str
    parameters: int
    active_parameters: int
    """Those that one token passes through: fewer than `parameters` in a mixture of experts."""
    embedding_parameters: int
    """The input embedding and, where it is not tied, the output head."""
    largest_layer_parameters: int
    largest_tensor_parameters: int
    hidden_size: int
    intermediate_size: int
    """The MLP's width for one token: in a mixture of experts, that of its active experts."""
    layers: int
    attention_layers: int
    """Layers that keep a KV cache: fewer than `layers` in a hybrid model."""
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
    """The checkpoint's own: none, fp8, int8, int4 or nf4."""
    sliding_window: int | None = None
    sliding_layers: int = 0
    latent_kv_dim: int = 0
    """With latent attention, the elements cached for one token in one layer."""
    experts: int = 0
    experts_per_token: int = 0
    attention_softcap: bool = False
    logit_softcap: bool = False

    def kv_elements_per_token(self, tensor_parallel: int = 1) -> int:
        """Over all layers, on one GPU. A latent cache is not split by tensor parallelism."""
        keys_and_values = 2 * max(1, self.kv_heads // tensor_parallel) * self.head_dim
        return self.attention_layers * (self.latent_kv_dim or keys_and_values)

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
