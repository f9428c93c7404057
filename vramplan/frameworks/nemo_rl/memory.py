"""Memory of NeMo RL's DTensor back end (v0.7.0), by stage. It was never compared with a run.

The layers are transformers' own under FSDP2, as in TRL. What differs: the head holds full
logits, the reference's weights wait in host RAM and are swapped into the policy's place, and
GRPO moves the whole trainer off the GPU while vLLM, a process of its own, generates.
"""

from dataclasses import replace

from vramplan.core import MIB, Footprint, Hardware, Job
from vramplan.core.footprint import Stages
from vramplan.frameworks.trainer import process, recipe
from vramplan.frameworks.trainer.model import build_trainer
from vramplan.memory.heads import LogitsHead, ScoreHead
from vramplan.memory.inference import EngineShare
from vramplan.memory.passes import Head, Trainer, highest
from vramplan.memory.runtime import CONTEXT_MIB
from vramplan.memory.weights import FP32

_RELATIVE_ERROR = 0.1  # chosen: as TRL's where that was not compared
_REFIT_SHARE_OF_FREE = 0.3  # the default of NRL_REFIT_BUFFER_MEMORY_RATIO


def footprint(job: Job, hardware: Hardware) -> Footprint:
    trainer = build_trainer(job, hardware)
    # The loss holds the fp32 logits and their log-softmax, and a gradient for each.
    head = ScoreHead(trainer) if job.kind == "rm" else LogitsHead(trainer, backward_bytes=4 * FP32)
    tensors = _tensor_stages(job, trainer, head)
    stages = process.device_stages(job, hardware, trainer, head, tensors)
    host_bytes = trainer.state.host if job.settings.parameter_offload else 0
    if job.kind == "dpo" or recipe.needs_reference(job):
        host_bytes += trainer.weights.total_bytes / hardware.gpu_count
    possible = process.possible_mib(job, hardware, trainer, head)
    alone = Footprint(
        stages, relative_error=_RELATIVE_ERROR, notes=recipe.model_notes(job), possible=possible
    )
    if job.kind != "grpo":
        return replace(alone, host_mib=process.host_mib(job, hardware, host_bytes))
    engine = process.colocated_engine(job, hardware)
    # The trainer goes to the host for generation, and vLLM's weights for training.
    host_bytes += sum(trainer.state.resident.values()) + engine.weights_mib * MIB
    return replace(
        alone,
        terms=_with_engine(hardware, trainer, stages, engine),
        admissions=engine.admissions(CONTEXT_MIB + hardware.occupied_mib),
        kv_cache_mib=max(0.0, engine.kv_cache_mib),
        host_mib=process.host_mib(job, hardware, host_bytes),
    )


def _tensor_stages(job: Job, trainer: Trainer, head: Head) -> Stages:
    settings = job.settings
    tokens = recipe.training_tokens(job)
    stages = {}
    if job.kind == "dpo":
        stages["reference"] = trainer.idle() | trainer.inference(tokens, head)
    if job.kind == "grpo":
        rows = settings.rollout_logprob_micro_batch or settings.actor_micro_batch
        scored_tokens = settings.logprob_mb_tokens or recipe.pass_tokens(job, rows)
        stages["log_probs"] = trainer.idle() | trainer.inference(scored_tokens, head)
    stages["training"] = highest(trainer.forward(tokens, head), trainer.backward(tokens, head))
    stages["optimizer_step"] = trainer.optimizer_step()
    return stages


def _with_engine(
    hardware: Hardware, trainer: Trainer, stages: Stages, engine: EngineShare
) -> Stages:
    context = {"vllm_context": float(CONTEXT_MIB)}
    asleep = context | process.asleep_mib(engine)
    shards = {"weights": trainer.state.resident["weights"]}
    refit = process.device_mib(hardware, shards) | asleep
    refit["vllm_weights"] = engine.weights_mib
    free_mib = max(0.0, hardware.card.total_mib - sum(refit.values()))
    refit["refit_buffer"] = _REFIT_SHARE_OF_FREE * free_mib
    offloaded = process.device_mib(hardware, {})
    return {
        "refit": refit,
        "generation": offloaded | context | process.generating_mib(engine),
        **{name: terms | asleep for name, terms in stages.items()},
    }
