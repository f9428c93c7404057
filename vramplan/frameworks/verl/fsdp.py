"""The stages of verl's FSDP engine: an actor, its reference, and PPO's critic."""

from vramplan.core import MIB, Hardware, Job, ModelShape, Settings, Terms
from vramplan.core.footprint import Stages
from vramplan.frameworks.verl import model, sync
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.model import ShardedModel
from vramplan.frameworks.verl.tokens import StepLengths
from vramplan.frameworks.verl.training import Training, critic_of, has_reference_model
from vramplan.memory.weights import BF16

_RETAINED_SMALL_BLOCKS_MIB = 1024  # It only scales a term whose coefficient is fitted from 0.


def training(job: Job, hardware: Hardware, lengths: StepLengths) -> Training:
    """`hardware` is the trainer's."""
    run = _FsdpRun(job, hardware, lengths)
    actor, idle, settings = run.actor, run.idle, run.settings
    waiting = idle | run.retained()
    transfer = sync.transfer(actor, settings, run.does, shard_count(settings, hardware.gpu_count))
    loaders = hardware.gpus_per_node if actor.shape.tied_embeddings else 1
    return Training(
        startup={
            "weights": actor.shard_mib + actor.hosted_shard_mib,
            "critic_weights": idle["critic_weights"],
            "build_buffers": actor.overhead.build_bytes / MIB,
        },
        waiting=waiting,
        passes={
            "log_prob": run.log_prob(),
            **run.critic_stages(),
            "update": run.update(),
            "optimizer_step": run.optimizer_step(),
        },
        sync=waiting | transfer,
        held_mib=idle["weights"] + idle["stranded_cache"] + idle["critic_weights"],
        host_mib=run.host_mib(),
        loading_host_mib=loaders * actor.whole_mib,
    )


def shard_count(settings: Settings, gpu_count: int) -> int:
    """The GPUs that hold one copy of the training state."""
    size = settings.fsdp_size or 0
    return size if 0 < size < gpu_count else gpu_count


def steps_on_host(settings: Settings) -> bool:
    """FSDP1 ignores `offload_policy`."""
    return settings.offload_policy and settings.strategy == "fsdp2"


class _FsdpRun:
    """The stages, and the groups of terms that they share. A later term replaces an earlier."""

    def __init__(self, job: Job, hardware: Hardware, lengths: StepLengths) -> None:
        self.hardware, self.lengths = hardware, lengths
        self.settings = settings = job.settings
        self.does = does = behaviour(job)
        self.actor = actor = self._sharded(job.shape, settings)
        critic = critic_of(job)
        self.critic = self._sharded(*critic) if critic else None
        self.critic_settings = critic[1] if critic else settings
        self.has_reference_model = has_reference_model(settings)
        # In the runs on ROCm, `empty_cache` freed nothing of a segment that was partly in use.
        self.has_fixed_segments = hardware.card.backend == "rocm"

        self.idle = self._idle()
        self.working = self._working()
        update_tokens = lengths.update_tokens
        self.logits = model.training_logits(job.shape, settings, does, update_tokens)
        logits_mib = self.logits["logits"]
        self.activations = model.training_activations(actor, settings, update_tokens, logits_mib)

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
        training = self.idle | critic.gradients | state
        gathered = {"gathered_weights": critic.gathered_mib, **critic.gathered_gradients}
        activations = model.training_activations(critic, settings, self.lengths.critic_tokens, 0)
        kept = gathered if self.has_fixed_segments else {}
        return {
            "critic": training | gathered | activations,
            "critic_step": training | kept | {"optimizer_temporaries": critic.step_mib},
        }

    def retained(self) -> Terms:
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

    def host_mib(self) -> float:
        """What one rank keeps in host RAM."""
        settings, actor, critic = self.settings, self.actor, self.critic
        kept = self.activations.get("checkpoints") or self.activations["saved_activations"]
        # Every rank holds the whole model while it summons adapters, or loads tied weights.
        summons = actor.is_lora and settings.layered_summon and settings.strategy != "fsdp2"
        summons = summons and not self.does.summons_by_layer
        of_each_rank = [
            (actor.shard_mib, settings.parameter_offload),
            (actor.whole_mib / self.hardware.gpu_count, self.has_reference_model),
            (actor.hosted_mib, True),
            (actor.moments_mib, settings.optimizer_offload),
            (critic.shard_mib if critic else 0, self.critic_settings.parameter_offload),
            (critic.moments_mib if critic else 0, self.critic_settings.optimizer_offload),
            (kept * actor.shape.layers / 2, settings.activation_offload),
            (actor.whole_mib, summons),
        ]
        return sum(mib for mib, is_there in of_each_rank if is_there)

    def _sharded(self, shape: ModelShape, settings: Settings) -> ShardedModel:
        return model.sharded_model(
            shape,
            shard_count(settings, self.hardware.gpu_count),
            strategy=settings.strategy,
            dtype=settings.dtype,
            defers=self.does.defers_reduction,
            lora_rank=settings.lora_rank,
            lora_targets=settings.lora_target_modules,
            on_host=steps_on_host(settings),
        )

    def _idle(self) -> Terms:
        """What the trainer holds between its passes."""
        actor, settings = self.actor, self.settings
        critic, critics = self.critic, self.critic_settings
        critic_moments_mib = critic.moments_mib if critic else 0
        stranded_mib = actor.overhead.stranded_bytes / MIB
        # The reference lives on the CPU, but FSDP does not free its root unit after a forward pass.
        keeps_root = self.has_reference_model and self.does.keeps_reference_root
        root_mib = actor.shape.embedding_parameters * BF16 / MIB
        return {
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
