"""The stages of verl's Megatron engine: an actor, its reference, and PPO's critic.

The three live in one process, which has one set of process groups, so they share a layout.
Follows verl's `workers/engine/megatron/transformer_impl.py`.
"""

from vramplan.core import MIB, Hardware, Job, Settings, Terms
from vramplan.core.footprint import Stages
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.tokens import StepLengths
from vramplan.frameworks.verl.training import Training, critic_of, has_reference_model
from vramplan.memory.megatron import MegatronRank, megatron_ranks
from vramplan.memory.parallel import SplitHead
from vramplan.memory.passes import highest
from vramplan.memory.weights import BF16, FP32

_ENTROPY_CHUNK_TOKENS = 2048
_FUSED_HEAD_COLUMNS = 9504  # of the logits' gradient, which `linear_cross_entropy` makes in parts
_VALUE_HEAD = SplitHead(1, FP32, FP32, FP32)


def training(job: Job, hardware: Hardware, lengths: StepLengths) -> Training:
    """`hardware` is the trainer's. Each stage is that of the pipeline's fullest rank."""
    gpus, batches = hardware.gpu_count, lengths.micro_batches
    actors = megatron_ranks(job.shape, job.settings, gpus, batches)
    critics: list[MegatronRank | None] = [None] * len(actors)
    if critic := critic_of(job):
        critics = [*megatron_ranks(*critic, gpus, batches, has_vocabulary_head=False)]
    runs = [_RankRun(job, lengths, *ranks) for ranks in zip(actors, critics, strict=True)]
    passes = [run.passes() for run in runs]
    waiting = _fullest(*(run.idle for run in runs))
    return Training(
        startup=_fullest(*(run.startup() for run in runs)),
        waiting=waiting,
        passes={stage: _fullest(*(each[stage] for each in passes)) for stage in passes[0]},
        sync=_fullest(*(run.sync() for run in runs)),
        held_mib=max(run.held() for run in runs) / MIB,
        host_mib=max(run.host() for run in runs) / MIB,
        loading_host_mib=0,
    )


def vocabulary_head(vocabulary: int, settings: Settings, *, entropy: bool) -> SplitHead:
    """Megatron hands over fp32 logits, and its cross entropy works in them.

    Undoing the temperature copies their gradient. The entropy keeps a clone and a softmax.
    """
    columns = -(-vocabulary // settings.train_tp_size)
    if settings.use_fused_kernels and settings.use_remove_padding:
        return SplitHead(min(columns, _FUSED_HEAD_COLUMNS), 0, BF16, BF16)
    if not entropy:
        return SplitHead(columns, BF16 + FP32, 2 * FP32, FP32)
    if settings.entropy_chunking:
        return SplitHead(columns, 2 * FP32, 2 * FP32, FP32, _ENTROPY_CHUNK_TOKENS, FP32)
    return SplitHead(columns, 3 * FP32, 3 * FP32, FP32)


def _fullest(*moments: Terms) -> Terms:
    return {name: size / MIB for name, size in highest(*moments).items()}


def _of_critic(state: Terms) -> Terms:
    return {f"critic_{name}": size for name, size in state.items()}


def _kept(rank: MegatronRank) -> Terms:
    """Between its passes. The gradients' buffer is freed when the weights leave."""
    settings, state = rank.settings, rank.resident()
    gone = ("weights", "gradients") * settings.parameter_offload
    gone += ("optimizer_state",) * settings.optimizer_offload
    return state | dict.fromkeys(gone, 0)


def _masters(rank: MegatronRank) -> float:
    """The optimizer's state before its first step. The precision-aware one starts with none."""
    settings = rank.settings
    share = 1 / (1 + 2 * (1 - settings.optimizer_cpu_fraction))  # beside two moments
    return 0 if settings.precision_aware_optimizer else share * rank.optimizer_state


class _RankRun:
    """One stage of the pipeline. Sizes are bytes."""

    def __init__(
        self, job: Job, lengths: StepLengths, actor: MegatronRank, critic: MegatronRank | None
    ) -> None:
        self.lengths, self.actor, self.critic = lengths, actor, critic
        self.settings, self.does = job.settings, behaviour(job)
        self.reference = actor.weights if has_reference_model(job.settings) else 0
        self.idle = {
            "communication": actor.layout.communication_mib * MIB,
            **_kept(actor),
            "reference_weights": 0 if self.does.offloads_reference else self.reference,
            **(_of_critic(_kept(critic)) if critic else {}),
        }

    def startup(self) -> Terms:
        """The buffers are built on the GPU and then offloaded. Adam's moments come with a step."""
        built = {"weights": self.actor.weights, "gradients": self.actor.gradients}
        return (
            self.idle
            | built
            | {"critic_optimizer_state": 0, "optimizer_state": _masters(self.actor)}
        )

    def held(self) -> float:
        """As the engine starts."""
        states = {"optimizer_state": self.actor, "critic_optimizer_state": self.critic}
        masters = {n: _masters(rank) for n, rank in states.items() if rank and self.idle[n]}
        return sum((self.idle | masters).values())

    def passes(self) -> Stages:
        actor, critic, lengths = self.actor, self.critic, self.lengths
        stages = {"log_prob": self._log_prob()}
        if critic:
            state = self.idle | _of_critic(critic.resident())
            stages["critic"] = state | self._backward(critic, lengths.critic_tokens, _VALUE_HEAD)
            stages["critic_step"] = state | {"optimizer_temporaries": critic.optimizer_scratch}
        state, head = self.idle | actor.resident(), self._head(self.settings.entropy_coeff > 0)
        stages["update"] = state | self._backward(actor, lengths.update_tokens, head)
        stages["optimizer_step"] = state | {"optimizer_temporaries": actor.optimizer_scratch}
        return stages

    def sync(self) -> Terms:
        """Each tensor is gathered into a list and joined. Experts come one from each GPU."""
        actor, shape = self.actor, self.actor.shape
        experts = actor.layout.expert * shape.largest_layer_parameters / (shape.experts or 1)
        widest = max(shape.vocab_size * shape.hidden_size, experts)
        bucket_mib = self.settings.update_weights_bucket_mib if self.does.has_bucket else 0
        exported = {"weights": actor.weights, "exported_weights": 2 * widest * BF16}
        if self.settings.lora_rank:  # Only the adapters are loaded and sent.
            exported = {"exported_weights": actor.gradients}
        return self.idle | exported | {"weights_bucket": bucket_mib * MIB}

    def host(self) -> float:
        total = self.reference * self.does.offloads_reference
        for rank in filter(None, (self.actor, self.critic)):
            total += rank.host + rank.weights * rank.settings.parameter_offload
            total += rank.optimizer_state * rank.settings.optimizer_offload
        return total

    def _log_prob(self) -> Terms:
        """The old policy's pass, with entropy, or the reference's where that is the larger."""
        lengths = self.lengths
        policy = {"weights": self.actor.weights} | self._forward(lengths.log_prob_tokens, True)
        if not self.reference:
            return self.idle | policy
        own = {"reference_weights": self.reference} | self._forward(lengths.reference_tokens, False)
        return highest(self.idle | policy, self.idle | own)

    def _forward(self, own_tokens: float, entropy: bool) -> Terms:
        return self.actor.inference(own_tokens * self.settings.train_cp_size, self._head(entropy))

    def _backward(self, rank: MegatronRank, own_tokens: float, head: SplitHead) -> Terms:
        tokens = own_tokens * self.settings.train_cp_size
        return rank.training(tokens, head) | {"split_blocks": rank.largest_block(tokens, head)}

    def _head(self, entropy: bool) -> SplitHead:
        return vocabulary_head(self.actor.shape.vocab_size, self.settings, entropy=entropy)
