"""What TRL and transformers do with memory, release by release, and what other trainers do.

The bytes for each logit were measured on the real releases by benchmarks/trl_heads.py.
"""

from dataclasses import replace

from vramplan.core import Hardware, Job
from vramplan.core.versions import release, version_of
from vramplan.frameworks.trainer import recipe
from vramplan.frameworks.trainer.habits import Habits
from vramplan.frameworks.trl import history
from vramplan.memory.heads import ChunkedHead, LogitsHead, ScoreHead, liger_head
from vramplan.memory.passes import Head, Trainer
from vramplan.memory.weights import FP32

_TILES_SINCE = (1, 15)
_SFT_CHUNKS_SINCE, _SFT_CHUNK_TOKENS = (1, 7), 256
# The first release of TRL that holds this many bytes for each logit.
_LOGIT_BYTES = {
    "sft": {(0, 0): 12, (1, 6): 14},
    "dpo": {(0, 0): 16, (0, 15): 12, (0, 29): 18, (1, 6): 14, (1, 14): 12},
    "grpo": {(0, 0): 12, (1, 0): 16, (1, 10): 12},
}
_UPCASTS_UNTIL = {"sft": (0, 26), "dpo": (0, 29), "grpo": (0, 26), "rm": (0, 26)}
_REACH_EXPERTS = {"all-linear", "gate_proj", "up_proj", "down_proj"}


def with_its_precision(job: Job, hardware: Hardware) -> Job:
    """The job with no mixed precision, where it asks for none and TRL did not yet default to it."""
    is_off = history.release_of(job) < (0, 19) and hardware.card.bf16
    return job.unless_given({"bf16": False}) if is_off else job


def loss_head(job: Job) -> str:
    """A value of the setting, or `chunks` or `tiles` for TRL's own two."""
    return job.settings.loss_head or _stock_head(job)


def is_other_trainer(job: Job) -> bool:
    """Whether `loss_head` names a loss that this TRL would not make, so the loop is not TRL's."""
    return loss_head(job) != _stock_head(job)


def adapts_experts(job: Job) -> bool:
    """Whether PEFT puts adapters on a mixture's experts, which are not linear modules.

    It knows only those with a gate.
    """
    targets = job.settings.lora_target_modules or ["all-linear"]
    is_asked = job.settings.lora_rank > 0 and not _REACH_EXPERTS.isdisjoint(targets)
    return (
        is_asked and job.shape.experts > 0 and job.shape.gated_mlp and _transformers(job) >= (5, 0)
    )


def habits(job: Job, hardware: Hardware) -> Habits:
    """TRL's at its release. Another trainer is taken to follow PEFT's and torch's guides."""
    trl, is_mixed = history.release_of(job), recipe.mixed_precision(job, hardware)
    is_quantised = recipe.quantization(job) != "none"
    stock = Habits(
        adapts_experts=adapts_experts(job),
        linear_experts=_transformers(job) < (5, 0),
        upcasts_unquantised=trl < _UPCASTS_UNTIL[job.kind],
        fp32_adapter=(
            (trl < (0, 26) or is_mixed != "bf16")
            if is_quantised
            else release(version_of(job, "peft_version")) >= (0, 12)
        ),
        fused_kernels=job.settings.use_liger_kernel,
        reentrant=_transformers(job) < (5, 0) and trl < (0, 28),
        flattens_packed=(0, 19) <= trl < (1, 20) or job.shape.attention_layers < job.shape.layers,
    )
    if not is_other_trainer(job):
        return stock
    return stock._replace(
        upcasts_unquantised=bool(is_mixed) and loss_head(job) == "full_logits",
        fp32_adapter=bool(is_mixed),
        keeps_logits=loss_head(job) != "fused_linear" and job.kind != "rm",
        flattens_packed=False,
        flat_adapter=True,
    )


def head(job: Job, trainer: Trainer, written_only: bool) -> Head:
    if job.kind == "rm":
        return ScoreHead(trainer)
    name, compute_bytes = loss_head(job), trainer.layer.compute_bytes
    if name == "tiles":
        return ChunkedHead(trainer, written_only)
    whole = _full_logits(job, trainer)
    if name == "chunks":
        return replace(whole, most_rows=_SFT_CHUNK_TOKENS)
    if name == "chunked_ce_logits_kept":
        # Every chunk's log-softmax is saved, and the chunks' gradients are joined.
        return replace(whole, forward_bytes=compute_bytes + FP32, backward_bytes=FP32)
    if name == "full_logits":
        return whole
    if job.kind == "sft":
        return liger_head(trainer, recipe.training_tokens(job))
    # Liger's preference and GRPO losses take one pair or one completion at a time.
    return replace(whole, most_rows=whole.scored_share * recipe.pass_tokens(job, 1))


def _full_logits(job: Job, trainer: Trainer) -> LogitsHead:
    compute_bytes = trainer.layer.compute_bytes
    upcast_bytes = FP32 if compute_bytes < FP32 else 0
    by_release = _LOGIT_BYTES[job.kind]
    trl = (0, 0) if is_other_trainer(job) else history.release_of(job)
    most_bytes = by_release[max(first for first in by_release if first <= trl)]
    if job.kind == "sft":
        # Until 4.49 the loss copied the shifted logits. From 4.46 the model kept its own meanwhile.
        shifted_bytes = FP32 if _transformers(job) < (4, 49) else 0
        own_bytes = 0 if upcast_bytes and _transformers(job) < (4, 46) else compute_bytes
        return LogitsHead(trainer, own_bytes + upcast_bytes + shifted_bytes + FP32, most_bytes)
    # GRPO asks the model for the completion's logits alone.
    completion_share = job.settings.max_response_length / recipe.sequence_tokens(job)
    share = completion_share if job.kind == "grpo" else 1
    return LogitsHead(trainer, compute_bytes + upcast_bytes + FP32, most_bytes, scored_share=share)


def _stock_head(job: Job) -> str:
    trl = history.release_of(job)
    if trl >= _TILES_SINCE:
        return "tiles"
    has_own_switch = job.kind in ("dpo", "grpo") and trl < history.LIGER_LOSS_IS_KERNEL_SINCE
    if job.settings.use_liger_kernel and not has_own_switch:
        return "fused_linear"
    return "chunks" if job.kind == "sft" and trl >= _SFT_CHUNKS_SINCE else "full_logits"


def _transformers(job: Job) -> tuple[int, ...]:
    return release(version_of(job, "transformers_version"))
