"""GRPO and PPO in verl: an FSDP trainer and a vLLM engine that take turns on the same GPUs.

Sizes here are nominal. The fit gives each named term a coefficient (see `priors`).
"""

from __future__ import annotations

import math
from dataclasses import replace

from vramplan.core.footprint import Footprint
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.models import load_shape
from vramplan.core.settings import Settings
from vramplan.core.units import GIB, MIB
from vramplan.frameworks.verl import model as verl_model
from vramplan.frameworks.verl import tokens as verl_tokens
from vramplan.frameworks.verl.model import BF16, ShardedModel, Terms
from vramplan.frameworks.verl.settings import of_critic
from vramplan.memory import inference as vllm

_CONTEXTS_MIB = 2 * vllm.CONTEXT_MIB + 200  # the trainer's and vLLM's, and NCCL's channels
_SAMPLER_BYTES_PER_LOGIT = 16  # four fp32 copies
_WIDEST_MEASURED_BATCH = 256
_RETAINED_SMALL_BLOCKS_MIB = 1024
_HOST_PROCESSES_MIB = 8 * GIB / MIB  # Ray on a node, and again the two processes of each GPU

_FREED_AFTER_BACKWARD = frozenset({"gathered_weights", "gathered_gradients", "unsharded_gradients"})
_FROM_FIRST_UPDATE = frozenset(
    {
        "optimizer_state",
        "critic_optimizer_state",
        "retained_logits",
        "retained_activations",
        "retained_small_blocks",
        "retained_weights",
    }
)


def footprint(job: Job, hardware: Hardware) -> Footprint:
    run = _Run(job, hardware)
    stages = {"startup": run.startup(), "rollout": run.rollout(), "log_prob": run.log_prob()}
    if run.critic:
        stages["critic"], stages["critic_step"] = run.critic_update(run.critic)
    stages["update"], stages["optimizer_step"] = run.update()
    stages["weight_sync"], stages["wake_up"] = run.weight_sync(), run.wake_up()
    return Footprint(
        terms={
            stage: {name: mib for name, mib in terms.items() if mib}
            for stage, terms in stages.items()
        },
        admissions=run.engine.admissions(run.held_at_engine_start_mib()),
        kv_cache_mib=run.kv_cache["kv_cache"],
        host_mib=run.host_mib(),
        notes=verl_tokens.assumptions(run.batch),
    )


class _Run:
    """The groups of terms that the stages are put together from."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.settings = settings = job.settings
        self.defers = verl_model.defers_reduction(job) and hardware.gpu_count > 1
        self.critic_settings = (
            replace(settings, **of_critic(settings)) if job.kind == "ppo" else settings
        )
        self.shape = shape = job.shape
        self.hardware = hardware
        self.batch = verl_tokens.step_lengths(settings, hardware.gpu_count)
        self.actor = verl_model.sharded_model(
            shape, settings, hardware.gpu_count, lora_rank=settings.lora_rank, dtype=settings.dtype
        )
        self.critic = _critic(job, self.critic_settings, hardware) if job.kind == "ppo" else None
        self.engine = engine = vllm.engine(job, hardware, lora_rank=settings.lora_rank)
        # With LoRA the reference is the actor with its adapters off.
        self.has_reference_model = settings.use_kl_reference and not settings.lora_rank
        # ROCm has no expandable segments, so `empty_cache` cannot free a partly used one.
        self.has_fixed_segments = hardware.card.backend == "rocm"

        self.engine_weights = {
            "vllm_weights": engine.weights_mib,
            "vllm_dropped_head": vllm.dropped_head_mib(shape, settings.rollout_tp_size),
        }
        self.kv_cache = {
            "kv_cache": max(0.0, engine.kv_cache_mib),
            "vllm_idle_activations": engine.activations_mib,
        }
        self.idle = self._idle_terms()
        self.working = self._working_terms()
        self.logits = verl_model.training_logits(shape, settings, self.batch.update_tokens)
        self.activations = verl_model.training_activations(
            shape, settings, self.batch.update_tokens
        )
        self.retained = self._retained_terms()

    def startup(self) -> Terms:
        """Building the models, before vLLM starts. The first sync counts as `weight_sync`."""
        return {
            "driver_reserve": self.idle["driver_reserve"],
            "contexts": _CONTEXTS_MIB,
            "weights": self.actor.shard_mib,
            "critic_weights": self.idle.get("critic_weights", 0),
            "build_buffers": self.actor.build_mib,
        }

    def rollout(self) -> Terms:
        settings, shape = self.settings, self.shape
        engines = max(1, self.hardware.gpu_count // settings.rollout_tp_size)
        requests = max(1, settings.train_batch_size * settings.rollout_n / engines)
        prefill_tokens = min(settings.max_num_batched_tokens, requests * self.batch.prompt_tokens)
        running = min(settings.max_num_seqs, requests)
        sampler_mib = running * shape.vocab_size * _SAMPLER_BYTES_PER_LOGIT / MIB
        # Each batch size can leave blocks of its own in vLLM's cache, and a wide batch has many.
        cached_mib = sampler_mib * min(1, running / _WIDEST_MEASURED_BATCH)
        terms = self.wake_up() | {
            "prefill": vllm.layer_pass_mib(shape, prefill_tokens, settings.rollout_tp_size),
            "sampler": sampler_mib,
            "sampler_cache": cached_mib,
            "sampler_growth": cached_mib * self.batch.log_steps / math.log(100),
        }
        return terms if settings.total_training_steps > 1 else before_first_update(terms)

    def log_prob(self) -> Terms:
        """The old policy's pass, with entropy, or the reference's where that is the larger."""
        shape, settings = self.shape, self.settings
        terms = verl_model.scoring(shape, settings, self.batch.log_prob_tokens, entropy=True)
        if self.has_reference_model:
            tokens = self.batch.reference_tokens
            reference = verl_model.scoring(shape, settings, tokens, entropy=False)
            terms = {name: max(mib, reference[name]) for name, mib in terms.items()}
        terms = self.working | terms
        return terms if settings.total_training_steps > 1 else before_first_update(terms)

    def update(self) -> tuple[Terms, Terms]:
        """The backward pass, then the optimizer's step, which reuses the activations' blocks."""
        state = (
            self.working
            | {"optimizer_state": self.actor.moments_mib}
            | verl_model.gradients(self.actor, self.defers)
        )
        if self.critic and self.has_fixed_segments:
            state["retained_critic_cache"] = self.critic.shard_mib + self.critic.whole_mib / 2
        # torch's foreach AdamW holds a square root of every second moment at once.
        step = state | {"optimizer_temporaries": self.actor.gradients_mib}
        if self.has_fixed_segments:
            step["retained_logits"] = self.logits["logits"]
        else:
            step = _without(step, _FREED_AFTER_BACKWARD)
        return state | self.logits | self.activations, step

    def critic_update(self, critic: ShardedModel) -> tuple[Terms, Terms]:
        state = (
            self.idle
            | self._unslept_engine()
            | verl_model.gradients(critic, self.defers)
            | {
                "critic_weights": critic.shard_mib,
                "critic_optimizer_state": critic.moments_mib,
                "gathered_weights": critic.gathered_mib,
            }
        )
        tokens = self.batch.critic_tokens
        activations = verl_model.training_activations(critic.shape, self.critic_settings, tokens)
        step = state if self.has_fixed_segments else _without(state, _FREED_AFTER_BACKWARD)
        return state | activations, step | {"optimizer_temporaries": critic.gradients_mib}

    def weight_sync(self) -> Terms:
        """vLLM's weights are awake, and the actor's are loaded even when they are offloaded."""
        actor, settings = self.actor, self.settings
        terms = self.idle | self.engine_weights | self._unslept_engine() | self.retained
        terms["weights"] = actor.shard_mib
        # FSDP's export copies the shard; on many GPUs one gathered unit is the larger.
        terms["exported_weights"] = max(actor.shard_mib, actor.largest_unit_mib)
        if settings.strategy == "fsdp2" and not actor.is_lora:
            terms["exported_weights"] = actor.largest_unit_mib
            terms["weights"] = self.idle.get("weights", 0)
        if actor.is_lora and not settings.layered_summon:
            terms["exported_weights"] = 0
            terms["summoned_model"] = actor.whole_mib
        bucket = "adapter_bucket" if actor.is_lora else "weights_bucket"
        return terms | {bucket: settings.update_weights_bucket_mib}

    def wake_up(self) -> Terms:
        return self.idle | self.engine_weights | self.kv_cache | self.retained

    def held_at_engine_start_mib(self) -> float:
        resident = ("contexts", "weights", "stranded_cache", "critic_weights")
        return self.hardware.occupied_mib + sum(self.idle.get(name, 0) for name in resident)

    def host_mib(self) -> float:
        """Without the file cache, which the kernel gives back."""
        settings, actor, critic = self.settings, self.actor, self.critic
        parked_engine = self.engine.weights_mib * (actor.is_lora and settings.free_cache_engine)
        offloaded = actor.shard_mib * (settings.parameter_offload + self.has_reference_model)
        offloaded += actor.moments_mib * settings.optimizer_offload
        if critic:
            offloaded += critic.shard_mib * ("critic_weights" not in self.idle)
            offloaded += critic.moments_mib * ("critic_optimizer_state" not in self.idle)
        if settings.activation_offload:
            kept = self.activations.get("checkpoints") or self.activations["saved_activations"]
            offloaded += kept * self.shape.layers / 2
        # Every rank holds the whole model while it loads tied weights or summons adapters.
        summons = actor.is_lora and settings.layered_summon and settings.strategy != "fsdp2"
        ranks = self.hardware.gpus_per_node
        loading = actor.whole_mib * (ranks if self.shape.tied_embeddings else 1)
        training = ranks * (parked_engine + offloaded + actor.whole_mib * summons)
        return _HOST_PROCESSES_MIB * (1 + ranks) + max(loading, training)

    def _idle_terms(self) -> Terms:
        """What the GPU holds while the trainer waits and vLLM sleeps."""
        settings, actor, critic = self.settings, self.actor, self.critic
        terms = {
            "driver_reserve": vllm.driver_reserve_mib(self.hardware),
            "contexts": _CONTEXTS_MIB,
            "vllm_buffers": self.engine.buffers_mib,
            "cuda_graphs": self.engine.graphs_mib,
        }
        if not settings.parameter_offload:
            terms |= {"weights": actor.shard_mib, "stranded_cache": actor.stranded_mib}
        if not settings.optimizer_offload:
            terms["optimizer_state"] = actor.moments_mib
        if self.has_reference_model:
            # It lives on the CPU, but FSDP never frees the root unit after a forward-only pass.
            terms["reference_embeddings"] = self.shape.embedding_parameters * BF16 / MIB
        if critic and not self.critic_settings.parameter_offload:
            terms["critic_weights"] = critic.shard_mib
        if critic and not self.critic_settings.optimizer_offload:
            terms["critic_optimizer_state"] = critic.moments_mib
        return terms

    def _working_terms(self) -> Terms:
        """What every pass through the actor starts from."""
        actor = self.actor
        terms = self.idle | self._unslept_engine()
        terms |= {"weights": actor.shard_mib, "gathered_weights": actor.gathered_mib}
        terms["unreused_cache"] = terms.pop("stranded_cache", 0)
        if self.has_fixed_segments and self.settings.parameter_offload:
            terms["retained_reload"] = actor.shard_mib
        return terms

    def _unslept_engine(self) -> Terms:
        return {} if self.settings.free_cache_engine else self.engine_weights | self.kv_cache

    def _retained_terms(self) -> Terms:
        """With fixed segments, the first Adam moments land in the passes' cache and pin it.

        They do not where the build left holes for them, with room to spare.
        """
        if not self.has_fixed_segments:
            return {}
        actor, shape = self.actor, self.shape
        two_layers_mib = 2 * shape.largest_layer_parameters * actor.element_bytes / MIB
        if self.idle.get("stranded_cache", 0) > actor.moments_mib + two_layers_mib:
            return {}
        scoring = verl_model.training_logits(shape, self.settings, self.batch.log_prob_tokens)
        return {
            "retained_logits": max(sum(self.logits.values()), scoring["logits"]),
            "retained_activations": sum(self.activations.values()),
            "retained_small_blocks": _RETAINED_SMALL_BLOCKS_MIB,
            "retained_weights": actor.shard_mib * self.settings.parameter_offload,
        }


def before_first_update(terms: Terms) -> Terms:
    """A stage as it is in the first step, when no optimizer has run."""
    return _without(terms, _FROM_FIRST_UPDATE)


def _without(terms: Terms, names: frozenset[str]) -> Terms:
    return {name: mib for name, mib in terms.items() if name not in names}


def _critic(job: Job, settings: Settings, hardware: Hardware) -> ShardedModel:
    """It trains every weight in fp32, whatever the actor's LoRA rank and precision."""
    is_own_model = settings.critic_model in (None, job.model)
    shape = job.shape if is_own_model else load_shape(settings.critic_model)
    return verl_model.sharded_model(
        shape, settings, hardware.gpu_count, lora_rank=0, dtype="float32"
    )
