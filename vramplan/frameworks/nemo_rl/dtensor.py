"""The DTensor back end: transformers' layers under FSDP2, with fp32 shards and fp32 logits.

Tensor parallelism slices every matrix, and FSDP2 shards each slice over the other GPUs of its
replica. The expert-parallel layout follows NeMo Automodel's parallelizer.
"""

import math
from dataclasses import replace
from functools import lru_cache

import msgspec

from vramplan.core import Job, ModelShape, Terms
from vramplan.core.shape import Linear
from vramplan.frameworks.nemo_rl.layout import pool_of
from vramplan.frameworks.nemo_rl.worker import ModelRole
from vramplan.frameworks.trainer.model import build_trainer
from vramplan.memory.heads import LogitsHead, ScoreHead
from vramplan.memory.megatron import mlp_share
from vramplan.memory.parallel import SplitHead, dispatch_bytes, layer_parameters, local_shape
from vramplan.memory.passes import Head, Trainer, highest
from vramplan.memory.weights import BF16, FP32

_CARRIED = (
    *("lora_rank", "lora_target_modules", "lora_dropout", "gradient_checkpointing"),
    *("parameter_offload", "quantization", "bf16", "fp16", "sequence_parallel_size"),
)
# Two norms, the attention and the MLP are checkpointed one by one, and each keeps its input.
_CHECKPOINTS_PER_LAYER = 4


class DtensorWorker:
    def __init__(self, role: ModelRole) -> None:
        self.role, self.layout = role, replace(role.layout, expert_tensor=1)
        self.trainer = self._trainer()
        self.head, self.scoring_head = self._heads()

    @property
    def held(self) -> Terms:
        return self.trainer.state.resident

    @property
    def host_bytes(self) -> float:
        return self.trainer.state.host if self.role.settings.parameter_offload else 0

    def inference(self, tokens: int, *, with_state: bool) -> Terms:
        own = self._own(tokens)
        terms = self.trainer.idle() | self.trainer.inference(own, self.scoring_head)
        return self._with_experts(terms | ({} if with_state else {"optimizer_state": 0}), own)

    def training(self, tokens: int) -> Terms:
        trainer, own = self.trainer, self._own(tokens)
        terms = highest(trainer.forward(own, self.head), trainer.backward(own, self.head))
        if trainer.checkpointing and self.layout.expert == 1 and terms.get("activations"):
            terms = terms | {"activations": terms["activations"] * _CHECKPOINTS_PER_LAYER}
        return self._with_experts(terms, own)

    def optimizer_step(self) -> Terms:
        """On a GPU, torch's AdamW by default takes a root of all second moments at once."""
        settings, step = self.role.settings, self.trainer.optimizer_step()
        if settings.parameter_offload or not settings.foreach_optimizer:
            return step
        return step | {"optimizer_scratch": self.trainer.state.gradients}

    def largest_block(self, tokens: int) -> float:
        own = self._own(tokens)
        return max(own * self.trainer.layer.largest_block, self.head.largest_block(own))

    def _own(self, tokens: int) -> int:
        return math.ceil(tokens / self.layout.context)

    def _with_experts(self, terms: Terms, own_tokens: int) -> Terms:
        """Expert parallelism reshards nothing within a pass: all that a GPU uses stays gathered."""
        shape, layout = self.role.shape, self.layout
        if layout.expert == 1:
            return terms
        routed = layer_parameters(shape).routed
        is_sharded = layout.gpus > layout.expert
        kept = (shape.parameters - routed) / layout.tensor + is_sharded * routed / layout.expert
        return terms | {
            "kept_weights": kept * BF16,
            "expert_dispatch": own_tokens * dispatch_bytes(shape, layout, BF16),
        }

    def _trainer(self) -> Trainer:
        """That of one tensor-parallel slice, on the GPUs that shard it."""
        role, layout, settings = self.role, self.layout, self.role.settings
        shards = max(1, layout.gpus // layout.tensor // settings.fsdp_replicas)
        sliced = _sliced(role.shape, layout.tensor, layout.expert)
        job = Job(
            "sft" if role.has_vocabulary_head else "rm",
            role.job.model,
            role.job.framework,
            shape=sliced,
            actor_micro_batch=1,
            train_batch_size=shards * min(2, role.micro_batches),
            **{name: getattr(settings, name) for name in _CARRIED},
        )
        trainer = build_trainer(job, pool_of(role.pool, shards))
        # Its mask is all ones, so the attention kernel builds none.
        widths = local_shape(trainer.shape, 1, layout.stream_split)
        # Expert parallelism runs Automodel's own layers, whose norms and activations are fused.
        layer = replace(
            trainer.layer, shape=widths, attention="flash", fused_kernels=layout.expert > 1
        )
        return replace(trainer, layer=layer)

    def _heads(self) -> tuple[Head, Head]:
        """For training, and for log-probs, which alone are taken in chunks."""
        trainer, role = self.trainer, self.role
        if not role.has_vocabulary_head:
            return ScoreHead(trainer), ScoreHead(trainer)
        # The fp32 logits, a copy without the last token, and its log-softmax; then two gradients.
        whole = LogitsHead(trainer, forward_bytes=3 * FP32, backward_bytes=3 * FP32)
        if not (rows := role.settings.logprob_chunk_size):
            return whole, whole
        return whole, SplitHead(trainer.shape.vocab_size, BF16 + FP32, 0, FP32, rows, 2 * FP32)


@lru_cache(maxsize=256)
def _sliced(shape: ModelShape, tensor: int, expert: int) -> ModelShape:
    """One GPU's slice as a model of its own. Of a layer's experts, it gathers only its share."""
    share, counts = mlp_share(shape), layer_parameters(shape)
    if tensor == expert == share == 1:
        return shape
    local = local_shape(shape, tensor, 1)
    layer_experts = counts.routed / max(1, counts.routed_layers)
    tables, towers = shape.embedding_parameters, shape.tower_parameters
    whole = towers + counts.whole
    return msgspec.structs.replace(
        local,
        parameters=whole + (shape.parameters - whole) // tensor,
        embedding_parameters=tables // tensor,
        largest_layer_parameters=round(
            (shape.largest_layer_parameters - layer_experts * (1 - 1 / expert)) / tensor
        ),
        largest_tensor_parameters=shape.largest_tensor_parameters // tensor,
        intermediate_size=round(local.intermediate_size * share),
        experts_per_token=math.ceil(shape.experts_per_token * share),
        linears=tuple(
            Linear(each.name, each.in_features, each.out_features // tensor, each.count)
            for each in shape.linears
        ),
    )
