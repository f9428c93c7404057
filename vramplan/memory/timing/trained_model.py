"""One model as a trainer runs it: all that the time of its passes depends on."""

from typing import NamedTuple

from vramplan.core import Hardware, ModelShape, Settings
from vramplan.memory.parallel import ParallelLayout
from vramplan.memory.timing.model_work import AdapterWork, adapter_work, model_work
from vramplan.memory.timing.rates import Rates, rates_of
from vramplan.memory.weights import BF16, FP32, stored_bytes

_SHARD_WEIGHTS = ("fsdp", "fsdp2", "zero3")
# Of a layer's forward pass, what Megatron's selective recomputation repeats. Chosen.
_RECOMPUTED_SHARES = {"mlp": 0.6, "moe": 0.6}
_SMALL_MODULE_SHARE = 0.1


class Sweeps(NamedTuple):
    """How often one pass goes through the layers, each way."""

    forward: float
    backward: float

    @property
    def all(self) -> float:
        """In forward passes' worth of launches and traffic."""
        return self.forward + 2 * self.backward


class TrainedModel(NamedTuple):
    """Make one with `of`, and `_replace` what a framework does differently."""

    shape: ModelShape
    rates: Rates
    layout: ParallelLayout
    strategy: str
    shard_gpus: int
    """Those that hold one copy of the training state."""
    adapter: AdapterWork
    trained_share: float
    """Of the model's own weights."""
    recomputed_share: float
    attention: str
    offloads_activations: bool
    fused_layers: bool
    host_optimizer_share: float
    stored_bytes: int = BF16
    compute_bytes: int = BF16
    adapter_bytes: int = BF16
    gradient_bytes: int = BF16
    """As they are reduced."""
    quantization: str = "none"
    has_head: bool = True
    """Over the vocabulary, which a critic and a reward model lack."""
    recomputes_head: bool = False
    streams_weights: bool = False
    """From host RAM, in every pass."""
    reduces_each_pass: bool = True
    casts_activations: bool = False
    """Whether the stream is in fp32 between 16-bit products."""
    loops_experts: bool = False
    """Whether Python takes them one by one, and waits for each one's tokens."""

    @classmethod
    def of(
        cls, shape: ModelShape, settings: Settings, pool: Hardware, layout: ParallelLayout
    ) -> "TrainedModel":
        is_megatron = settings.strategy == "megatron"
        frozen = settings.freeze_trainable_layers
        trained_share = min(1, abs(frozen) / shape.layers) if frozen else 1
        return cls(
            shape=shape,
            rates=rates_of(pool),
            layout=layout,
            strategy=settings.strategy,
            shard_gpus=max(1, layout.data * layout.context // settings.fsdp_replicas),
            adapter=adapter_work(shape, settings.lora_rank, settings.lora_target_modules),
            trained_share=0 if settings.lora_rank else trained_share,
            recomputed_share=_recomputed_share(shape, settings, layout),
            attention="fused" if is_megatron else settings.attn_implementation,
            offloads_activations=settings.activation_offload,
            fused_layers=is_megatron or settings.use_liger_kernel,
            host_optimizer_share=is_megatron * settings.optimizer_cpu_fraction,
        )

    @property
    def is_fp32(self) -> bool:
        """Whether it multiplies without a GPU's tensor cores."""
        return self.compute_bytes == FP32 and not self.rates.is_cpu

    @property
    def trained_parameters(self) -> float:
        return self.trained_share * self.shape.parameters + self.adapter.parameters

    @property
    def weight_shards(self) -> int:
        """The GPUs that a layer's weights are gathered from."""
        return self.shard_gpus if self.strategy in _SHARD_WEIGHTS else 1

    @property
    def state_shards(self) -> int:
        """The GPUs that share out the optimizer's step."""
        split = self.layout.tensor * self.layout.pipeline
        return 1 if self.strategy == "ddp" else self.shard_gpus * split

    @property
    def own_share(self) -> float:
        """Of the weights, those that one GPU computes with."""
        layout = self.layout
        routed = model_work(self.shape).routed_parameters / self.shape.parameters
        split = (1 - routed) / layout.tensor + routed / max(layout.tensor, layout.expert)
        return split / layout.pipeline

    @property
    def held_bytes(self) -> float:
        """Of the weights that one GPU stores."""
        return self.own_share * self.weight_bytes(self.stored_bytes) / self.weight_shards

    def weight_bytes(self, element_bytes: int) -> float:
        return stored_bytes(self.shape, self.quantization, element_bytes)

    def without_adapter(self) -> "TrainedModel":
        """As the reference policy."""
        return self._replace(adapter=AdapterWork())


def _recomputed_share(shape: ModelShape, settings: Settings, layout: ParallelLayout) -> float:
    if not settings.gradient_checkpointing or settings.strategy != "megatron":
        return float(settings.gradient_checkpointing)
    if modules := settings.recompute_modules:
        return min(1, sum(_RECOMPUTED_SHARES.get(name, _SMALL_MODULE_SHARE) for name in modules))
    if settings.recompute_layers is None:
        return 1
    return min(1, settings.recompute_layers * layout.pipeline * layout.chunks / shape.layers)
