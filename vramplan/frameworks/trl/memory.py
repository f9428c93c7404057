"""Memory of TRL's DPO, reward, SFT and GRPO trainers, by stage."""

from dataclasses import replace

from vramplan.core import DTYPE_BYTES, MIB, Footprint, Hardware, Job, Terms
from vramplan.core.footprint import Stages
from vramplan.frameworks.trainer import process, recipe
from vramplan.frameworks.trainer.batch import generated_completions
from vramplan.frameworks.trainer.model import build_trainer
from vramplan.frameworks.trl import releases
from vramplan.frameworks.trl.settings import BATCHED_TOKENS
from vramplan.memory.layers import logits_bytes
from vramplan.memory.passes import Head, Trainer, highest
from vramplan.memory.runtime import CONTEXT_MIB
from vramplan.memory.weights import FP32

# The logits, their fp32 copy, the tempered scores, the probabilities and the sampler's noise.
_SAMPLING_COPIES = 5
# One standard deviation: where benchmarks/trl_memory.py compares it with TRL on a CPU, and not.
_ERROR_COMPARED = 0.06
_ERROR_UNCOMPARED = 0.1


def footprint(job: Job, hardware: Hardware) -> Footprint:
    job = releases.with_its_precision(job, hardware)
    trainer = build_trainer(job, hardware, releases.habits(job, hardware))
    tensors = _tensor_stages(job, hardware, trainer, written_only=hardware.is_cpu)
    if hardware.is_cpu:
        tensors = {"loading": _loading(job, trainer)} | tensors
    head = releases.head(job, trainer, written_only=False)
    stages = process.device_stages(job, hardware, trainer, head, tensors)
    tokens = recipe.pass_tokens(job, job.settings.actor_micro_batch)
    host_bytes = trainer.state.host + trainer.offloaded_activation_bytes(tokens)
    if _has_reference_model(job, trainer):
        host_bytes += trainer.state.host_reference
    alone = Footprint(
        stages,
        host_mib=None if hardware.is_cpu else process.host_mib(job, hardware, host_bytes),
        relative_error=_ERROR_COMPARED if _was_compared(job) else _ERROR_UNCOMPARED,
        notes=_notes(job),
        possible=process.possible_mib(job, hardware, trainer, head),
    )
    return _with_engine(job, hardware, trainer, alone) if recipe.colocates_vllm(job) else alone


def tensor_stages(job: Job, hardware: Hardware) -> Stages:
    """Bytes of torch's tensors alone: what benchmarks/trl_memory.py compares with the trainers."""
    job = releases.with_its_precision(job, hardware)
    trainer = build_trainer(job, hardware, releases.habits(job, hardware))
    return _tensor_stages(job, hardware, trainer, written_only=False)


def _tensor_stages(job: Job, hardware: Hardware, trainer: Trainer, written_only: bool) -> Stages:
    settings = job.settings
    head = releases.head(job, trainer, written_only)
    tokens = recipe.pass_tokens(job, settings.actor_micro_batch)
    stages: Stages = {}
    if job.kind == "grpo" and not settings.use_vllm:
        stages["generation"] = _generation(job, hardware, trainer)
    if recipe.needs_reference(job):
        stages["reference"] = _reference_pass(job, trainer, tokens, head)
    stages["training"] = highest(trainer.forward(tokens, head), trainer.backward(tokens, head))
    stages["optimizer_step"] = trainer.optimizer_step()
    if settings.per_device_eval_batch_size:
        eval_tokens = recipe.pass_tokens(job, settings.per_device_eval_batch_size)
        stages["evaluation"] = trainer.idle() | trainer.inference(eval_tokens, head)
    if _has_reference_model(job, trainer):
        stages = {name: terms | trainer.state.reference for name, terms in stages.items()}
    if settings.precompute_ref_log_probs and not settings.ref_logps_given:
        stages = {"precompute": _precompute(job, trainer, head)} | stages
    return stages


def _with_engine(job: Job, hardware: Hardware, trainer: Trainer, alone: Footprint) -> Footprint:
    """The footprint with vLLM in the trainer's process, started once the weights have loaded."""
    sequences = -(-generated_completions(job, hardware) // hardware.gpu_count)
    sequences *= job.settings.rollout_tp_size
    pass_tokens = min(BATCHED_TOKENS, sequences * recipe.request_tokens(job))
    limited = job.replace(max_num_seqs=sequences, max_num_batched_tokens=pass_tokens)
    engine = process.colocated_engine(limited, hardware)
    sleeps = job.settings.free_cache_engine
    beside = process.asleep_mib(engine) if sleeps else process.idle_mib(engine)
    reference = trainer.state.reference if _has_reference_model(job, trainer) else {}
    syncing = process.device_mib(hardware, trainer.idle() | reference)
    if not sleeps:
        # Nothing empties torch's cache then, so training's blocks stay reserved.
        syncing = highest(*alone.terms.values())
    stages = {"generation": syncing | process.generating_mib(engine)}
    stages |= {name: terms | beside for name, terms in alone.terms.items()}
    loaded_mib = (trainer.state.resident["weights"] + sum(reference.values())) / MIB
    return replace(
        alone,
        terms=stages,
        admissions=engine.admissions(CONTEXT_MIB + loaded_mib + hardware.occupied_mib),
        kv_cache_mib=max(0.0, engine.kv_cache_mib),
        notes=[*alone.notes, *engine.notes],
    )


def _was_compared(job: Job) -> bool:
    """Whether benchmarks/trl_memory.py covers this way of training."""
    settings = job.settings
    is_tiled = releases.loss_head(job) == "tiles"
    is_plain = recipe.quantization(job) == "none" and not settings.activation_offload
    return is_plain and settings.strategy == "ddp" and is_tiled and not job.shape.experts


def _notes(job: Job) -> list[str]:
    notes = recipe.model_notes(job)
    if job.settings.use_vllm and not recipe.colocates_vllm(job):
        notes.append("vLLM's server has GPUs of its own: plan them with `vramplan suggest serve`.")
    if releases.is_other_trainer(job):
        notes.append(
            f"This TRL does not make a {job.settings.loss_head} loss, so the trainer is taken to "
            "be another. For an older TRL, give trl_version."
        )
    return notes


def _has_reference_model(job: Job, trainer: Trainer) -> bool:
    """Whether the reference is a second model. With an adapter it is the policy with that off."""
    return recipe.needs_reference(job) and trainer.layer.adapter is None


def _loading(job: Job, trainer: Trainer) -> Terms:
    """Loading on the CPU. A checkpoint in another type stays resident until all is converted."""
    converts = job.settings.dtype not in ("auto", job.shape.dtype)
    reference = trainer.state.reference if _has_reference_model(job, trainer) else {}
    return {
        "weights": trainer.weights.total_bytes,
        **reference,
        "checkpoint": job.shape.parameters * DTYPE_BYTES[job.shape.dtype] if converts else 0,
    }


def _reference_pass(job: Job, trainer: Trainer, tokens: int, head: Head) -> Terms:
    """The reference's pass: in DPO while the policy's graph is alive, in GRPO beforehand."""
    policy = trainer.held() | trainer.saved(tokens) if job.kind == "dpo" else trainer.idle()
    if _has_reference_model(job, trainer):
        policy["gathered_weights"] = trainer.state.reference_gathered
    return policy | trainer.inference(tokens, head)


def _precompute(job: Job, trainer: Trainer, head: Head) -> Terms:
    """The reference's pass over the data: in the trainer's constructor, before any optimizer."""
    settings, state = job.settings, trainer.state
    largest_batch = max(settings.actor_micro_batch, settings.per_device_eval_batch_size or 0)
    pairs = settings.precompute_ref_batch_size or largest_batch
    return {
        "weights": sum(state.reference.values()),
        "gathered_weights": state.reference_gathered,
        **trainer.inference(recipe.pass_tokens(job, pairs), head),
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
    repeated = 2 * layer.query_width * layer.stream_bytes if layer.eager else 0
    idle = trainer.idle()
    if job.settings.strategy in ("fsdp", "zero3"):
        idle["gathered_weights"] = trainer.weights.gathered_bytes
    prefill: Terms = {
        "kv_cache": prompt_tokens * kv_bytes,
        "inference_pass": prompt_tokens * layer.inference_peak,
    }
    decode = {
        "kv_cache": all_tokens * (kv_bytes + regrown + repeated),
        "sampling": logits_bytes(shape, rows, *[FP32] * _SAMPLING_COPIES),
    }
    return idle | {"cast_weights": trainer.cached_casts} | highest(prefill, decode)
