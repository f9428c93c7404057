"""One model split over GPUs: the layout, and the part of the model that a GPU sees.

The split of layers and the schedule of a pipeline follow megatron-core 0.16.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec

from vramplan.core import ModelShape, Settings
from vramplan.memory.passes import in_experts
from vramplan.memory.runtime import NCCL_MIB
from vramplan.memory.weights import in_layers, in_projections

# Latent attention's down-projections, which every GPU of a tensor-parallel group computes.
_UNSPLIT_LINEARS = ("q_a_proj", "kv_a_proj_with_mqa")
_MLP_LINEARS = ("gate_proj", "up_proj", "down_proj")
# Chosen: the tokens of one layer's busiest GPU over the mean. No router drops any.
_ROUTING_IMBALANCE = 2


@dataclass(frozen=True, kw_only=True)
class ParallelLayout:
    gpus: int
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    chunks: int = 1
    """Of layers on each stage of the pipeline, which an interleaved schedule takes in turn."""
    expert: int = 1
    expert_tensor: int = 1
    sequence_parallel: bool = False
    first_layers: int | None = None
    last_layers: int | None = None
    counts_embedding: bool = False
    counts_loss: bool = False

    @classmethod
    def of(cls, settings: Settings, gpus: int) -> "ParallelLayout":
        is_piped = settings.train_pp_size > 1
        return cls(
            gpus=gpus,
            tensor=settings.train_tp_size,
            context=settings.train_cp_size,
            pipeline=settings.train_pp_size,
            chunks=(settings.train_vpp_size or 1) if is_piped else 1,
            expert=settings.train_ep_size,
            expert_tensor=settings.train_etp_size or settings.train_tp_size,
            sequence_parallel=settings.tp_sequence_parallel,
            first_layers=settings.first_stage_layers if is_piped else None,
            last_layers=settings.last_stage_layers if is_piped else None,
            counts_embedding=is_piped and settings.pipeline_counts_embedding,
            counts_loss=is_piped and settings.pipeline_counts_loss,
        )

    @property
    def model_gpus(self) -> int:
        """Those that work on one micro-batch together."""
        return self.tensor * self.context * self.pipeline

    @property
    def data(self) -> int:
        """The groups that each take their own share of a batch."""
        return max(1, self.gpus // self.model_gpus)

    @property
    def expert_data(self) -> int:
        """The GPUs that hold the same part of the same experts."""
        return max(1, self.gpus // (self.expert * self.expert_tensor * self.pipeline))

    @property
    def stream_split(self) -> int:
        return self.tensor if self.sequence_parallel else 1

    @property
    def communication_mib(self) -> float:
        """NCCL sets up buffers for each kind of group that exchanges tensors."""
        sizes = [self.tensor, self.context, self.pipeline, self.data * self.context]
        sizes += [self.expert, self.expert_data] if self.expert > 1 else []
        return NCCL_MIB * sum(size > 1 for size in sizes)

    def stage_layers(self, layers: int) -> tuple[int, ...] | None:
        """The layers of each stage of the pipeline; None where they cannot be split so."""
        ends = {0: self.first_layers, self.pipeline - 1: self.last_layers}
        fixed = {stage: count for stage, count in ends.items() if count}
        free = self.pipeline - len(fixed)
        left = layers + self.counts_embedding + self.counts_loss - sum(fixed.values())
        if (left <= 0 or left % free) if free else left:
            return None
        counts = [fixed.get(stage) or left // free for stage in range(self.pipeline)]
        if any(count % self.chunks for count in counts):
            return None
        counts[0] -= self.counts_embedding
        counts[-1] -= self.counts_loss
        return tuple(counts)

    def in_flight(self, stage: int, micro_batches: int) -> float:
        """The micro-batches whose activations a stage holds at once, for all of its layers."""
        later = self.pipeline - stage - 1
        if self.chunks == 1:
            return min(later + 1, micro_batches)
        chunks = 2 * later + (self.chunks - 1) * self.pipeline + 1
        return min(chunks / self.chunks, micro_batches)


class LayerParameters(NamedTuple):
    """The parameters of all layers, by how they are spread."""

    split: int
    """By tensor parallelism."""
    whole: int
    """On every GPU: norms, routers and the like."""
    routed: int
    """In experts."""
    routed_layers: int
    leading: int = 0
    """Of `split`, in the MLPs of the few dense layers that come before those with experts."""


@lru_cache(maxsize=256)
def layer_parameters(shape: ModelShape) -> LayerParameters:
    total = in_layers(shape) - shape.tower_parameters
    unsplit = [each for each in shape.linears if each.name in _UNSPLIT_LINEARS]
    split = in_projections(shape) - sum(e.count * e.in_features * e.out_features for e in unsplit)
    if not shape.experts:
        return LayerParameters(split, total - split, 0, 0)
    routed = in_experts(shape)
    if idle_experts := shape.experts - shape.experts_per_token:
        idle = shape.parameters - shape.active_parameters - shape.tower_parameters
        routed = idle * shape.experts // idle_experts
    # Some checkpoints' code makes each expert's matrices linear modules.
    split = min(split, total - routed)
    few = [e for e in shape.linears if e.name in _MLP_LINEARS and e.count < shape.layers / 4 + 1]
    leading = 0 if shape.state else sum(e.count * e.in_features * e.out_features for e in few)
    in_one = shape.largest_layer_parameters - (total - routed - leading) / shape.layers
    layers = min(shape.layers, max(1, round(routed / in_one)))
    return LayerParameters(split, total - routed - split, routed, layers, leading)


@lru_cache(maxsize=1024)
def local_shape(shape: ModelShape, tensor: int, stream_split: int) -> ModelShape:
    """The widths that one GPU computes, for a `Layer`. The counts of parameters stay whole."""
    return msgspec.structs.replace(
        shape,
        hidden_size=shape.hidden_size // stream_split,
        intermediate_size=shape.intermediate_size // tensor,
        attention_heads=max(1, shape.attention_heads // tensor),
        kv_heads=max(1, shape.kv_heads // tensor),
        vocab_size=-(-shape.vocab_size // tensor),
    )


def dispatch_bytes(shape: ModelShape, layout: ParallelLayout, element_bytes: int) -> float:
    """For each token of a pass: its copies on their way to the experts of other GPUs.

    They are sorted, sent, and sorted again by local expert.
    """
    if not shape.experts or layout.expert * layout.expert_tensor == 1:
        return 0
    sent = shape.experts_per_token * shape.hidden_size * element_bytes / layout.stream_split
    return sent * (1 + layout.expert_tensor * (_ROUTING_IMBALANCE if layout.expert > 1 else 1))


@dataclass(frozen=True)
class SplitHead:
    """An output head of which a GPU has some columns. Sizes are bytes for each of its logits."""

    columns: int
    forward_bytes: float
    backward_bytes: float
    widest_bytes: int
    chunk_rows: float = 0
    chunk_bytes: float = 0
    """Beside those, for the rows of one chunk, where the loss takes them a chunk at a time."""

    def forward(self, tokens: float) -> float:
        return self.columns * (tokens * self.forward_bytes + self._chunk(tokens))

    def backward(self, tokens: float) -> float:
        return self.columns * (tokens * self.backward_bytes + self._chunk(tokens))

    def largest_block(self, tokens: float) -> float:
        return self.columns * tokens * self.widest_bytes

    def _chunk(self, tokens: float) -> float:
        return min(tokens, self.chunk_rows) * self.chunk_bytes
