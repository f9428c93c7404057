"""GRPO and PPO in verl: an FSDP trainer and a vLLM engine that take turns on the same GPUs.

Sizes here are nominal. The fit gives each named term a coefficient (see `fitted`).
"""

import math
from dataclasses import replace

from vramplan.core import GIB, MIB, Footprint, Hardware, Job, ModelShape, Settings, Terms
from vramplan.core.footprint import Stages
from vramplan.core.models import load_shape
from vramplan.frameworks.verl import checkpoint, model, sync, tokens
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.model import ShardedModel
from vramplan.frameworks.verl.settings import of_critic
from vramplan.memory import inference
from vramplan.memory.layers import logits_bytes
from vramplan.memory.runtime import CONTEXT_MIB, driver_reserve_mib
from vramplan.memory.weights import BF16, FP32

_CHANNELS_MIB = 200  # NCCL's; fitted with the contexts
# These three only scale terms whose coefficients are fitted from 0.
_WIDEST_MEASURED_BATCH = 256
_LOG_LONGEST_MEASURED_RUN = math.log(100)
_RETAINED_SMALL_BLOCKS_MIB = 1024
_HOST_PROCESSES_MIB = 8 * GIB / MIB  # an upper guess for Ray on a node, and for each GPU's two

_MOMENTS = {"optimizer_state", "critic_optimizer_state"}
_PINNED = {"retained_logits", "retained_activations", "retained_small_blocks", "retained_weights"}
_FROM_FIRST_UPDATE = _MOMENTS | _PINNED


def footprint(job: Job, hardware: Hardware) -> Footprint:
    run = _Stages(job, hardware)
    stages = {
        "startup": run.startup(),
        "rollout": run.in_later_steps(run.rollout()),
        "log_prob": run.in_later_steps(run.log_prob()),
        **run.critic_stages(),
        "update": run.update(),
        "optimizer_step": run.optimizer_step(),
        "weight_sync": run.weight_sync(),
        "wake_up": run.wake_up(),
    }
    return Footprint(
        terms={
            stage: {n: mib for n, mib in terms.items() if mib} for stage, terms in stages.items()
        },
        admissions=run.engine.admissions(run.held_at_engine_start_mib()),
        kv_cache_mib=run.kv_cache["kv_cache"],
        host_mib=run.host_mib(),
        notes=tokens.assumptions(run.lengths) + checkpoint.notes(job),
    )


def before_first_update(terms: Terms) -> Terms:
    """A stage as it is in the first step, when no optimizer has run."""
    return {name: mib for name, mib in terms.items() if name not in _FROM_FIRST_UPDATE}


class _Stages:
    """A run's stages, and the groups of terms that they share. A later term replaces an earlier."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job, self.hardware = job, hardware
        self.settings = settings = job.settings
        self.lengths = tokens.step_lengths(job, hardware.gpu_count)
        self.does = does = behaviour(job)
        self.actor = actor = self._sharded(job.shape, settings)
        self.critic, self.critic_settings = self._critic()
        served = checkpoint.as_served(job)
        self.engine = engine = inference.engine(served, hardware, lora_rank=settings.lora_rank)
        # With LoRA the reference is the actor with its adapters off.
        self.has_reference_model = settings.use_kl_reference and not settings.lora_rank
        # In the runs on ROCm, `empty_cache` freed nothing of a segment that was partly in use.
        self.has_fixed_segments = hardware.card.backend == "rocm"

        self.engine_weights = {
            "vllm_weights": engine.weights_mib,
            "vllm_dropped_head": inference.dropped_head_mib(job.shape, settings.rollout_tp_size),
        }
        self.kv_cache = {
            "kv_cache": max(0.0, engine.kv_cache_mib),
            "vllm_idle_activations": engine.activations_mib,
        }
        awake_engine = self.engine_weights | self.kv_cache
        self.unslept_engine = {} if settings.free_cache_engine else awake_engine
        self.idle = self._idle()
        self.working = self._working()
        update_tokens = self.lengths.update_tokens
        self.logits = model.training_logits(job.shape, settings, does, update_tokens)
        logits_mib = self.logits["logits"]
        self.activations = model.training_activations(actor, settings, update_tokens, logits_mib)
        self.retained = self._retained()

    def startup(self) -> Terms:
        """Building the models, before vLLM starts. The first sync counts as `weight_sync`."""
        return {
            "driver_reserve": self.idle["driver_reserve"],
            "contexts": self.idle["contexts"],
            "weights": self.actor.shard_mib,
            "critic_weights": self.idle["critic_weights"],
            "build_buffers": self.actor.overhead.build_bytes / MIB,
        }

    def rollout(self) -> Terms:
        """vLLM generating, beside the idle trainer."""
        settings = self.settings
        engines = max(1, self.hardware.gpu_count // settings.rollout_tp_size)
        requests = max(1, settings.train_batch_size * settings.rollout_n / engines)
        prefill_tokens = min(settings.max_num_batched_tokens, requests * self.lengths.prompt_tokens)
        running = min(settings.max_num_seqs, requests)
        sampler_mib = logits_bytes(self.job.shape, running, *[FP32] * 4) / MIB
        # Each batch size can leave blocks of its own in vLLM's cache, and a wide batch has many.
        cached_mib = sampler_mib * min(1, running / _WIDEST_MEASURED_BATCH)
        return {
            **self.wake_up(),
            "prefill": inference.layer_pass_mib(self.job, prefill_tokens),
            "sampler": sampler_mib,
            "sampler_cache": cached_mib,
            "sampler_growth": cached_mib * self.lengths.log_steps / _LOG_LONGEST_MEASURED_RUN,
        }

    def log_prob(self) -> Terms:
        """The old policy's pass, with entropy, or the reference's where that is the larger."""
        actor, settings, lengths = self.actor, self.settings, self.lengths
        reference_tokens = lengths.reference_tokens if self.has_reference_model else 0
        policy = model.scoring(actor, settings, self.does, lengths.log_prob_tokens, entropy=True)
        reference = model.scoring(actor, settings, self.does, reference_tokens, entropy=False)
        return {**self.working, **{name: max(policy[name], reference[name]) for name in policy}}

    def update(self) -> Terms:
        """The actor's backward pass."""
        actor, lengths = self.actor, self.lengths
        later_share = lengths.later_update_tokens / lengths.update_tokens
        spare_share = 0 if self.has_fixed_segments else 1 - later_share
        own = model.backward_pass(actor, self.does, self.logits, self.activations, spare_share)
        return self._training() | own

    def optimizer_step(self) -> Terms:
        """AdamW's update, in the activations' blocks. Fixed segments keep the others too."""
        kept = {**self.actor.gathered_gradients, "retained_logits": self.logits["logits"]}
        return {
            **self._training(),
            **(kept if self.has_fixed_segments else {"gathered_weights": 0}),
            "optimizer_temporaries": self.actor.step_mib,
        }

    def critic_stages(self) -> Stages:
        """The critic's backward pass and its optimizer's step. Its head has one column."""
        critic, settings = self.critic, self.critic_settings
        if critic is None:
            return {}
        state = {"critic_weights": critic.shard_mib, "critic_optimizer_state": critic.moments_mib}
        training = self.idle | self.unslept_engine | critic.gradients | state
        gathered = {"gathered_weights": critic.gathered_mib, **critic.gathered_gradients}
        activations = model.training_activations(critic, settings, self.lengths.critic_tokens, 0)
        kept = gathered if self.has_fixed_segments else {}
        return {
            "critic": training | gathered | activations,
            "critic_step": training | kept | {"optimizer_temporaries": critic.step_mib},
        }

    def weight_sync(self) -> Terms:
        """vLLM's weights are awake, and the actor's are exported to it."""
        return {
            **self.idle,
            **self.engine_weights,
            **self.unslept_engine,
            **self.retained,
            **sync.transfer(self.actor, self.settings, self.does, self.hardware.gpu_count),
        }

    def wake_up(self) -> Terms:
        """vLLM takes its whole share back."""
        return {**self.idle, **self.engine_weights, **self.kv_cache, **self.retained}

    def in_later_steps(self, terms: Terms) -> Terms:
        """A stage that comes before the update, at its highest in the run."""
        return terms if self.settings.total_training_steps > 1 else before_first_update(terms)

    def held_at_engine_start_mib(self) -> float:
        resident = ("contexts", "weights", "stranded_cache", "critic_weights")
        return self.hardware.occupied_mib + sum(self.idle[name] for name in resident)

    def host_mib(self) -> float:
        """One node's RAM, without the file cache, which the kernel gives back."""
        settings, actor, critic = self.settings, self.actor, self.critic
        kept = self.activations.get("checkpoints") or self.activations["saved_activations"]
        # Every rank holds the whole model while it summons adapters, or loads tied weights.
        summons = actor.is_lora and settings.layered_summon and settings.strategy != "fsdp2"
        summons = summons and not self.does.summons_by_layer
        of_each_rank = [
            (self.engine.weights_mib, actor.is_lora and settings.free_cache_engine),
            (actor.shard_mib, settings.parameter_offload),
            (actor.shard_mib, self.has_reference_model),
            (actor.moments_mib, settings.optimizer_offload),
            (critic.shard_mib if critic else 0, self.critic_settings.parameter_offload),
            (critic.moments_mib if critic else 0, self.critic_settings.optimizer_offload),
            (kept * actor.shape.layers / 2, settings.activation_offload),
            (actor.whole_mib, summons),
        ]
        ranks = self.hardware.gpus_per_node
        training = ranks * sum(mib for mib, is_there in of_each_rank if is_there)
        loading = actor.whole_mib * (ranks if actor.shape.tied_embeddings else 1)
        return _HOST_PROCESSES_MIB * (1 + ranks) + max(loading, training)

    def _sharded(self, shape: ModelShape, settings: Settings) -> ShardedModel:
        return model.sharded_model(
            shape,
            self.hardware.gpu_count,
            strategy=settings.strategy,
            dtype=settings.dtype,
            defers=self.does.defers_reduction,
            lora_rank=settings.lora_rank,
            lora_targets=settings.lora_target_modules,
        )

    def _critic(self) -> tuple[ShardedModel | None, Settings]:
        """PPO's critic and its settings. It trains all weights in fp32, whatever the actor does."""
        job, name = self.job, self.settings.critic_model
        if job.kind != "ppo":
            return None, self.settings
        settings = replace(self.settings, **of_critic(self.settings), dtype="float32", lora_rank=0)
        shape = (
            job.shape
            if name in (None, job.model)
            else load_shape(name, self.settings.trust_remote_code)
        )
        return self._sharded(shape, settings), settings

    def _idle(self) -> Terms:
        """What the GPU holds while the trainer waits and vLLM sleeps."""
        actor, settings = self.actor, self.settings
        critic, critics = self.critic, self.critic_settings
        critic_moments_mib = critic.moments_mib if critic else 0
        stranded_mib = actor.overhead.stranded_bytes / MIB
        # The reference lives on the CPU, but FSDP does not free its root unit after a forward pass.
        keeps_root = self.has_reference_model and self.does.keeps_reference_root
        root_mib = actor.shape.embedding_parameters * BF16 / MIB
        return {
            "driver_reserve": driver_reserve_mib(self.hardware),
            "contexts": (1 + self.does.has_engine_process) * CONTEXT_MIB + _CHANNELS_MIB,
            "vllm_buffers": self.engine.buffers_mib,
            "cuda_graphs": self.engine.graphs_mib,
            "weights": 0 if settings.parameter_offload else actor.shard_mib,
            "stranded_cache": 0 if settings.parameter_offload else stranded_mib,
            "stranding_doubt": 0 if settings.parameter_offload else actor.doubtful_mib,
            "optimizer_state": 0 if settings.optimizer_offload else actor.moments_mib,
            "reference_embeddings": root_mib if keeps_root else 0,
            "critic_weights": critic.shard_mib if critic and not critics.parameter_offload else 0,
            "critic_optimizer_state": 0 if critics.optimizer_offload else critic_moments_mib,
        }

    def _working(self) -> Terms:
        """What every pass through the actor starts from. The pass may reuse the stranded cache."""
        is_reloaded = self.has_fixed_segments and self.settings.parameter_offload
        return {
            **self.idle,
            **self.unslept_engine,
            "weights": self.actor.shard_mib,
            "gathered_weights": self.actor.gathered_mib,
            "stranded_cache": 0,
            "unreused_cache": self.idle["stranded_cache"],
            "retained_reload": self.actor.shard_mib if is_reloaded else 0,
        }

    def _training(self) -> Terms:
        """What the actor's backward pass and its optimizer's step both hold."""
        critic = self.critic if self.has_fixed_segments else None
        return {
            **self.working,
            **self.actor.gradients,
            "optimizer_state": self.actor.moments_mib,
            "retained_critic_cache": critic.shard_mib + critic.whole_mib / 2 if critic else 0,
        }

    def _retained(self) -> Terms:
        """The passes' cache, where the first Adam moments land in it and pin fixed segments.

        They land elsewhere if the build left holes for them, with two layers to spare.
        """
        actor = self.actor
        two_layers_mib = 2 * actor.shape.largest_layer_parameters * actor.element_bytes / MIB
        has_holes = self.idle["stranded_cache"] > actor.moments_mib + two_layers_mib
        if has_holes or not self.has_fixed_segments:
            return {}
        scored_tokens = self.lengths.log_prob_tokens
        scoring = model.scoring(actor, self.settings, self.does, scored_tokens, entropy=True)
        return {
            "retained_logits": max(sum(self.logits.values()), scoring["scoring_logits"]),
            "retained_activations": sum(self.activations.values()),
            "retained_small_blocks": _RETAINED_SMALL_BLOCKS_MIB,
            "retained_weights": actor.shard_mib if self.settings.parameter_offload else 0,
        }
