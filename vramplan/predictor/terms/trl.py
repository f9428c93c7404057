"""Memory of TRL 1.20's DPO, reward, SFT and GRPO trainers, by stage."""

from vramplan.core import trainer_recipe as recipe
from vramplan.core.footprint import Footprint
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.trainer_batch import generated_completions
from vramplan.predictor.terms.trl_heads import ChunkedHead, ScoreHead
from vramplan.predictor.terms.trl_layers import FP32
from vramplan.predictor.terms.trl_passes import Head, Trainer, build_trainer, highest
from vramplan.predictor.terms.trl_process import as_footprint, refuse_unmodelled
from vramplan.predictor.terms.trl_state import Terms

# The logits, their fp32 copy, the tempered scores, the probabilities and the sampler's noise.
_SAMPLING_COPIES = 5


def footprint(job: Job, hardware: Hardware) -> Footprint:
    refuse_unmodelled(job)
    trainer = build_trainer(job, hardware)
    tokens = _tokens(job, job.settings.actor_micro_batch)
    host_bytes = trainer.state.host + trainer.offloaded_activation_bytes(tokens)
    if _has_reference_model(job, trainer):
        host_bytes += trainer.state.host_reference
    return as_footprint(job, hardware, trainer, tensor_stages(job, hardware), host_bytes)


def tensor_stages(job: Job, hardware: Hardware) -> dict[str, Terms]:
    """Bytes of torch's tensors alone: what benchmarks/trl_memory.py compares with the trainers."""
    settings = job.settings
    trainer = build_trainer(job, hardware)
    head: Head = ScoreHead(trainer) if job.kind == "rm" else ChunkedHead(trainer)
    tokens = _tokens(job, settings.actor_micro_batch)
    stages: dict[str, Terms] = {}
    if job.kind == "grpo" and not settings.use_vllm:
        stages["generation"] = _generation(job, hardware, trainer)
    if recipe.needs_reference(job):
        stages["reference"] = _reference_pass(job, trainer, tokens, head)
    stages["training"] = highest(trainer.forward(tokens, head), trainer.backward(tokens, head))
    stages["optimizer_step"] = trainer.optimizer_step()
    if settings.per_device_eval_batch_size:
        eval_tokens = _tokens(job, settings.per_device_eval_batch_size)
        stages["evaluation"] = _idle(trainer) | trainer.inference(eval_tokens, head)
    if _has_reference_model(job, trainer):
        stages = {name: terms | trainer.state.reference for name, terms in stages.items()}
    if settings.precompute_ref_log_probs and not settings.ref_logps_given:
        stages = {"precompute": _precompute(job, trainer, head)} | stages
    return stages


def _tokens(job: Job, examples: int) -> int:
    rows = examples * (2 if job.kind in ("dpo", "rm") else 1)
    return rows * recipe.sequence_tokens(job)


def _has_reference_model(job: Job, trainer: Trainer) -> bool:
    """With an adapter, the reference is the same model with the adapter off."""
    return recipe.needs_reference(job) and trainer.layer.adapter is None


def _idle(trainer: Trainer) -> Terms:
    """Between optimizer steps, when the gradients have been dropped."""
    return trainer.held() | {"gradients": 0}


def _reference_pass(job: Job, trainer: Trainer, tokens: int, head: Head) -> Terms:
    """DPO scores with the reference while the policy's graph is alive; GRPO does so beforehand."""
    policy = trainer.held() | trainer.saved(tokens) if job.kind == "dpo" else _idle(trainer)
    if _has_reference_model(job, trainer):
        policy["gathered_weights"] += trainer.state.reference_gathered
    return policy | trainer.inference(tokens, head)


def _precompute(job: Job, trainer: Trainer, head: Head) -> Terms:
    """It runs in the trainer's constructor, before there is an optimizer."""
    settings, state = job.settings, trainer.state
    pairs = settings.precompute_ref_batch_size or max(
        settings.actor_micro_batch, settings.per_device_eval_batch_size or 0
    )
    return {
        "weights": sum(state.reference.values()),
        "gathered_weights": state.reference_gathered + trainer.dequantised_bytes,
        **trainer.inference(_tokens(job, pairs), head),
    }


def _generation(job: Job, hardware: Hardware, trainer: Trainer) -> Terms:
    """transformers' `generate`, on this device's whole share of the generation batch at once."""
    shape, layer = job.shape, trainer.layer
    rows = -(-generated_completions(job, hardware) // hardware.gpu_count)
    prompt_tokens = rows * recipe.prompt_tokens(job)
    all_tokens = rows * recipe.sequence_tokens(job)
    kv_bytes = shape.kv_elements_per_token() * layer.stream_bytes
    # Each step concatenates one layer's cache anew, and eager attention repeats it for every head.
    regrown = kv_bytes / max(1, shape.attention_layers)
    repeated = 2 * layer.query_width * layer.stream_bytes * layer.eager
    idle = _idle(trainer)
    if job.settings.strategy in ("fsdp", "zero3"):
        idle["gathered_weights"] = trainer.weights.gathered_bytes
    prefill = {
        "kv_cache": prompt_tokens * kv_bytes,
        "inference_pass": prompt_tokens * layer.inference_peak,
    }
    decode = {
        "kv_cache": all_tokens * (kv_bytes + regrown + repeated),
        "sampling": rows * shape.vocab_size * FP32 * _SAMPLING_COPIES,
    }
    return idle | {"cast_weights": trainer.cached_casts} | highest(prefill, decode)
