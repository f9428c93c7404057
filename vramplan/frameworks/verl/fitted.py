"""What a fit of verl starts from: the priors of its terms, and how its runs are described.

A coefficient multiplies the term's nominal size. It starts at 1 where source code gives that
size, at a half where only part of it stays, and at 0 for an effect that only measurements show.
No prior comes from a fit. The terms themselves were chosen with the measured runs in view.
"""

from vramplan.core import Hardware, Job, Settings
from vramplan.core.footprint import Prior, Stages
from vramplan.frameworks.verl import fsdp
from vramplan.frameworks.verl import tokens as verl_tokens
from vramplan.frameworks.verl.behaviour import behaviour, steps_from_measured
from vramplan.frameworks.verl.memory import before_first_update
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.memory import megatron_layouts

_OFF, _ON = 1, 2

_TERMS_BY_PRIOR = {
    # Known exactly.
    Prior(1, 0): """
        driver_reserve other_processes vllm_weights vllm_buffers kv_cache
    """,
    # Counted from the parameters.
    Prior(1, 0.02): """
        weights gradients optimizer_state critic_weights critic_optimizer_state
        summoned_model reference_weights critic_gradients
    """,
    # Whole copies of the logits.
    Prior(1, 0.1): "eager_entropy output_head",
    # Counted from the source.
    Prior(1, 0.2): """
        checkpoints layer_in_use saved_activations logits scoring_logits exported_weights
        stranded_cache unreused_cache unsharded_gradients optimizer_temporaries
        vllm_dropped_head weights_bucket first_sync_buffers build_buffers saved_logits
        activations inference_pass
    """,
    # Estimated.
    Prior(1, 0.5): """
        contexts cuda_graphs gathered_weights gathered_gradients reference_embeddings
        layer_activations scoring_activations prefill sampler adapter_copies
        communication expert_dispatch scorer_pass
    """,
    # Only part of it stays.
    Prior(0.5, 0.5): """
        entropy_softmax vllm_idle_activations split_blocks
    """,
    # Only measurements show it.
    Prior(0, 1): """
        sampler_cache sampler_growth retained_logits retained_activations
        retained_small_blocks retained_weights retained_reload retained_critic_cache
    """,
    # No run shows it, so it only widens the interval.
    Prior(0, 0.3): "stranding_doubt",
}
PRIORS = {term: prior for prior, terms in _TERMS_BY_PRIOR.items() for term in terms.split()}

# torch's counters are the trainer's. The engine has a process of its own.
_OF_OTHER_PROCESSES = """
    contexts cuda_graphs vllm_weights vllm_dropped_head vllm_idle_activations kv_cache prefill
    sampler sampler_cache sampler_growth scorer_pass
"""
OUTSIDE_TORCH = frozenset(_OF_OTHER_PROCESSES.split())
CACHED = frozenset(term for term in PRIORS if term.startswith(("retained", "strand", "unreused")))


def traits(job: Job, hardware: Hardware) -> dict[str, float]:
    """Positive figures, compared by ratio. A switch counts as a doubling."""
    settings, shape = job.settings, job.shape
    batch = verl_tokens.step_lengths(job, hardware.gpu_count)
    switches = {
        "PPO": job.kind == "ppo",
        "full fine-tuning": not settings.lora_rank,
        "parameter offload": settings.parameter_offload,
        "optimizer offload": settings.optimizer_offload,
        "activation offload": settings.activation_offload,
        "an engine that never sleeps": not settings.free_cache_engine,
        "the CUDA graph setting": settings.enforce_eager,
        "dynamic batching": settings.use_dynamic_bsz,
        "padded batches": not settings.use_remove_padding,
        "no gradient checkpointing": not settings.gradient_checkpointing,
        "fused or chunked logits": settings.use_fused_kernels or settings.entropy_chunking,
        "an entropy bonus": settings.entropy_coeff > 0,
        "a whole-model summon": bool(settings.lora_rank) and not settings.layered_summon,
        "the sharding strategy": settings.strategy != "fsdp",
        "16-bit master weights": settings.dtype != "float32",
        "quantisation": (settings.quantization or shape.quantization) != "none"
        or settings.kv_cache_dtype != "auto",
        "a mixture of experts": shape.experts > 0,
        "latent or hybrid attention": shape.latent_kv_dim or shape.attention_layers < shape.layers,
        "a vision or audio encoder": shape.tower_parameters > 0,
        "soft-capped logits": shape.logit_softcap,
        "eager entropy": not behaviour(job).compiles_entropy,
        "an engine other than vLLM": settings.rollout_engine != "vllm",
        "a data-parallel engine": settings.rollout_dp_size > 1,
        "rollouts on their own GPUs": settings.rollout_gpus,
        "a reward or teacher model": settings.reward_model or settings.distills,
        **_layout_switches(settings, hardware.gpu_count),
    }
    return {
        "model size": shape.parameters,
        "this release of verl": 2 ** steps_from_measured(job),
        "GPU count": hardware.gpu_count,
        "several nodes": min(hardware.nodes, _ON),
        "tensor parallelism": settings.rollout_tp_size,
        "sequence parallelism": settings.sequence_parallel_size,
        # Only more than was measured is a risk for these, so small values count alike.
        "LoRA rank": max(settings.lora_rank, 64),
        "max_num_seqs": max(settings.max_num_seqs, 64),
        "response length": max(batch.response_tokens, 256),
        "micro-batch tokens": max(batch.update_tokens, batch.log_prob_tokens, 4096),
        **{name: _ON if is_on else _OFF for name, is_on in switches.items()},
    }


def _layout_switches(settings: Settings, gpu_count: int) -> dict[str, bool]:
    """Each engine ignores the other's."""
    of_megatron = megatron_layouts.traits(settings)
    del of_megatron["Megatron"]  # It is "the sharding strategy".
    is_replicated = fsdp.shard_count(settings, gpu_count) < gpu_count
    return {name: is_on and is_megatron(settings) for name, is_on in of_megatron.items()} | {
        "replicated shards": is_replicated and not is_megatron(settings),
        "offload_policy": fsdp.steps_on_host(settings),
    }


def seen_during(role: str, job: Job, hardware: Hardware, stages: Stages) -> Stages:
    """A sampler also finds what the stage before left in torch's cache."""
    if role == "startup":
        first = ("startup", "weight_sync", "wake_up")
        return {name: before_first_update(stages[name]) for name in first}
    # Only an offload with expandable segments empties the cache between two passes.
    is_emptied = job.settings.parameter_offload and hardware.card.backend == "cuda"
    update = ("update", "optimizer_step")
    names = {
        "update": update if is_emptied else (*update, "log_prob"),
        "critic": ("critic", "critic_step"),
        "weight_sync": ("weight_sync", "wake_up", *update),
    }.get(role, (role,))
    return {
        name: {term: mib for term, mib in stages[name].items() if term != "first_sync_buffers"}
        for name in names
        if name in stages
    }
