"""A model as megatron-core holds it on the GPUs of one stage of its pipeline. Sizes are bytes.

tests/memory/test_megatron.py compares the weights, the gradient buffers and the optimizer's state
with megatron-core's own. The activations are counted from its source, for Transformer Engine's
fused layers.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from vramplan.core import ModelShape, Settings, Terms
from vramplan.memory.layers import Layer
from vramplan.memory.parallel import ParallelLayout, dispatch_bytes, layer_parameters, local_shape
from vramplan.memory.passes import Head, highest
from vramplan.memory.weights import BF16, FP32

_ADAM_BYTES = 2 * FP32


@dataclass(frozen=True, kw_only=True)
class MegatronRank:
    """One GPU. `tokens` are always those of a whole micro-batch, before any split."""

    shape: ModelShape
    settings: Settings
    layout: ParallelLayout
    stage: int
    micro_batches: int
    """Of one optimizer step in one data-parallel group: a pipeline holds no more than these."""
    has_vocabulary_head: bool = True

    @cached_property
    def layers(self) -> int:
        return self._stage_layers[self.stage]

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.pipeline - 1

    @cached_property
    def dense_parameters(self) -> float:
        """All but the experts'. A tied head on a later stage is a copy of the embedding."""
        shape, counts = self.shape, layer_parameters(self.shape)
        share, dense_layers = self.layers / shape.layers, shape.layers - counts.routed_layers
        leading_share = (
            (self.layers - self._routed_layers) / dense_layers if dense_layers else share
        )
        split = (counts.split - counts.leading) * share + counts.leading * leading_share
        in_layers = split / self.layout.tensor + counts.whole * share
        shares_table = shape.tied_embeddings and self.stage == 0
        tables = (self.stage == 0) + (self._has_head and not shares_table)
        return in_layers + tables * self._table + (self.stage == 0) * shape.tower_parameters

    @cached_property
    def expert_parameters(self) -> float:
        counts, layout = layer_parameters(self.shape), self.layout
        if not counts.routed:
            return 0
        here = counts.routed * self._routed_layers / counts.routed_layers
        return here / layout.expert / layout.expert_tensor

    @property
    def weights(self) -> float:
        return (self.dense_parameters + self.expert_parameters + self._adapter) * BF16

    @property
    def gradients(self) -> float:
        """One buffer for every trained weight of this GPU, which is not sharded."""
        trained = self._adapter or self.dense_parameters + self.expert_parameters
        return trained * (FP32 if self.settings.fp32_gradients else BF16)

    @property
    def optimizer_state(self) -> float:
        """Master weights and Adam's moments, as far as they stay on the GPU."""
        settings, kept = self.settings, 1 - self.settings.optimizer_cpu_fraction
        if not settings.precision_aware_optimizer:
            return self._optimized * (FP32 + kept * _ADAM_BYTES)
        # The half of a master weight that is its bf16 weight is left out, except under offload.
        return self._optimized * kept * (_ADAM_BYTES + (BF16 if kept == 1 else FP32))

    @property
    def optimizer_scratch(self) -> float:
        """The fp32 copy of 16-bit gradients that a step makes."""
        settings, kept = self.settings, 1 - self.settings.optimizer_cpu_fraction
        if settings.fp32_gradients or (settings.precision_aware_optimizer and kept == 1):
            return 0
        return self._optimized * FP32 * (kept if settings.precision_aware_optimizer else 1)

    @property
    def host(self) -> float:
        """The CPU's share of the optimizer: master weights, their gradients and the moments."""
        return self._optimized * self.settings.optimizer_cpu_fraction * (2 * FP32 + _ADAM_BYTES)

    def resident(self) -> Terms:
        """What is there from the first step on, unless the framework moves it to the host."""
        return {
            "weights": self.weights,
            "gradients": self.gradients,
            "optimizer_state": self.optimizer_state,
        }

    def inference(self, tokens: float, head: Head) -> Terms:
        """A pass without gradients, beyond what is resident."""
        own = self._own(tokens)
        in_layer = {"inference_pass": own * self._layer.inference_peak} | self._dispatch(own)
        in_head = {"inference_pass": own * self._stream + head.forward(own)}
        return highest(in_layer, in_head) if self.is_last else in_layer

    def training(self, tokens: float, head: Head) -> Terms:
        """The fullest moment of a forward and a backward pass, beyond what is resident."""
        own = self._own(tokens)
        one_batch = own * self._saved_for_stage
        all_batches = one_batch * self.layout.in_flight(self.stage, self.micro_batches)
        is_whole = self._recomputed_layers == self.layers
        in_use = self._layer.backward_peak - (0 if is_whole else self._saved_for_layer)
        table_gradient = 0 if self._adapter else self._table * BF16
        moments = [{"activations": all_batches, "layer_in_use": own * in_use} | self._dispatch(own)]
        if self.stage == 0:
            others = all_batches - one_batch / self.layout.chunks
            moments.append({"activations": others, "embedding_gradient": table_gradient})
        if self.is_last:
            # The head's own gradient is made when only that of the 16-bit logits is left.
            product = self._has_head * table_gradient + head.largest_block(own)
            in_head = max(head.forward(own), head.backward(own), product)
            top = 2 * own * self._stream
            moments.append({"activations": all_batches + top, "output_head": in_head})
        return highest(*moments)

    def largest_block(self, tokens: float, head: Head) -> float:
        """The largest single tensor of a pass."""
        own = self._own(tokens)
        return max(2 * own * self._layer.largest_block, self.is_last * head.largest_block(own))

    def _own(self, tokens: float) -> int:
        return round(tokens / self.layout.context)

    def _dispatch(self, own_tokens: int) -> Terms:
        size = own_tokens * dispatch_bytes(self.shape, self.layout, BF16)
        return {"expert_dispatch": size} if size else {}

    @cached_property
    def _stage_layers(self) -> tuple[int, ...]:
        """A split that Megatron refuses is taken as even, so that its size can still be shown."""
        layers, stages = self.shape.layers, self.layout.pipeline
        return self.layout.stage_layers(layers) or (-(-layers // stages),) * stages

    @property
    def _routed_layers(self) -> float:
        """A hybrid has them all along. Any other model's dense layers come first."""
        routed = layer_parameters(self.shape).routed_layers
        if self.shape.state or self.layout.chunks > 1:
            return self.layers * routed / self.shape.layers
        later = sum(self._stage_layers[self.stage + 1 :])
        return min(self.layers, max(0, routed - later))

    @property
    def _has_head(self) -> bool:
        return self.is_last and self.has_vocabulary_head

    @property
    def _table(self) -> int:
        return self._layer.shape.vocab_size * self.shape.hidden_size

    @cached_property
    def _adapter(self) -> float:
        """On every projection. A GPU's experts share one adapter in each layer."""
        shape, rank = self.shape, self.settings.lora_rank
        inner = shape.intermediate_size // max(1, shape.experts_per_token)
        on_experts = layer_parameters(shape).routed_layers * (2 * shape.hidden_size + 3 * inner)
        whole = shape.lora_parameters(rank) / self.layout.tensor + rank * on_experts
        return whole * self.layers / shape.layers

    @cached_property
    def _optimized(self) -> float:
        """The trained parameters whose state this GPU keeps."""
        layout = self.layout
        dense = self._adapter or self.dense_parameters
        experts = 0 if self._adapter else self.expert_parameters
        if not self.settings.distributed_optimizer:
            return dense + experts
        return dense / (layout.data * layout.context) + experts / layout.expert_data

    @cached_property
    def _layer(self) -> Layer:
        shape = local_shape(self.shape, self.layout.tensor, self.layout.stream_split)
        return Layer(shape=shape, stream_bytes=BF16, compute_bytes=BF16, fused_kernels=True)

    @property
    def _stream(self) -> int:
        return self._layer.shape.hidden_size * BF16

    @property
    def _recomputed_layers(self) -> int:
        settings = self.settings
        if not settings.gradient_checkpointing or settings.recompute_modules:
            return 0
        if settings.recompute_layers is None:
            return self.layers
        return min(self.layers, settings.recompute_layers * self.layout.chunks)

    @property
    def _saved_for_stage(self) -> float:
        recomputed = self._recomputed_layers
        return recomputed * self._stream + (self.layers - recomputed) * self._saved_for_layer

    @cached_property
    def _saved_for_layer(self) -> float:
        """By a layer that is not recomputed whole. A fused attention has no scores to drop."""
        layer, local, settings = self._layer, self._layer.shape, self.settings
        modules = settings.recompute_modules or () if settings.gradient_checkpointing else ()
        no_mlp = msgspec.structs.replace(local, intermediate_size=0, experts=0)
        attention = replace(layer, shape=no_mlp).saved
        # The router's weights are applied inside the experts, so their outputs are not kept.
        mlp = layer.saved - attention - local.experts_per_token * self._stream
        if ("moe" if local.experts else "mlp") in modules:
            mlp = 0
        elif local.experts and "moe_act" in modules:
            mlp -= local.intermediate_size * BF16
        norms = 2 * self._stream if "layernorm" in modules else 0
        return attention - norms + mlp * mlp_share(self.shape)


def mlp_share(shape: ModelShape) -> float:
    """Of the layers, those with an MLP: in some hybrids a layer is a mixer or an MLP, not both."""
    dense = sum(each.count for each in shape.linears if each.name == "down_proj")
    layers = max(dense, layer_parameters(shape).routed_layers)
    return min(1, layers / shape.layers) if shape.state and layers else 1


def megatron_ranks(
    shape: ModelShape,
    settings: Settings,
    gpus: int,
    micro_batches: int,
    *,
    has_vocabulary_head: bool = True,
) -> list[MegatronRank]:
    """A GPU of each stage that may be the fullest: the first two, and the last two."""
    layout = ParallelLayout.of(settings, gpus)
    last = layout.pipeline - 1
    return [
        MegatronRank(
            shape=shape,
            settings=settings,
            layout=layout,
            stage=stage,
            micro_batches=max(1, micro_batches),
            has_vocabulary_head=has_vocabulary_head,
        )
        for stage in sorted({0, min(1, last), max(0, last - 1), last})
    ]
