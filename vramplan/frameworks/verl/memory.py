"""GRPO and PPO in verl: a trainer and inference engines, which take turns or have their own GPUs.

A stage is that of the fullest GPU of any kind. Sizes here are nominal: the fit gives each named
term a coefficient (see `fitted`).
"""

from vramplan.core import GIB, MIB, Footprint, Hardware, Job, Terms
from vramplan.core.footprint import Stages
from vramplan.frameworks.verl import checkpoint, engines, fsdp, megatron, model, placement, tokens
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.engines import Server
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.training import Training
from vramplan.memory.passes import highest
from vramplan.memory.runtime import CONTEXT_MIB, NCCL_MIB, driver_reserve_mib

CHANNELS_MIB = 200  # NCCL's; fitted with the contexts
_HOST_PROCESSES_MIB = 8 * GIB / MIB  # an upper guess for Ray on a node, and for each GPU's two
_BROADCAST_BUCKETS = 2  # of the NCCL checkpoint engine, on either side
_OLDER_REWARD_TOKENS = 32768  # `reward_model.forward_max_token_len_per_gpu`

_MOMENTS = {"optimizer_state", "critic_optimizer_state"}
_PINNED = {"retained_logits", "retained_activations", "retained_small_blocks", "retained_weights"}
_FROM_FIRST_UPDATE = _MOMENTS | _PINNED
_TUNED_WITH_ENGINE = {"kv_cache", "vllm_idle_activations", "vllm_buffers", "cuda_graphs"}
_BEFORE_UPDATE = ("rollout", "reward", "log_prob")
_ORDER = (
    *("startup", "rollout", "teacher", "reward", "log_prob", "critic", "critic_step"),
    *("update", "optimizer_step", "weight_sync", "wake_up"),
)


def footprint(job: Job, hardware: Hardware) -> Footprint:
    run = _Run(job, hardware)
    kinds = [run.trainer_stages(), *run.other_stages()]
    found = {stage: [each[stage] for each in kinds if stage in each] for stage in _ORDER}
    reserve = {"driver_reserve": driver_reserve_mib(hardware)}
    return Footprint(
        terms={
            stage: {name: mib for name, mib in (reserve | highest(*each)).items() if mib}
            for stage, each in found.items()
            if each
        },
        admissions=tuple(rule for server in run.servers for rule in server.admissions),
        kv_cache_mib=run.policy.kv_cache_mib,
        host_mib=run.host_mib(),
        notes=[*tokens.assumptions(run.lengths), *checkpoint.notes(job), *run.policy.share.notes],
    )


def passes_mib(job: Job, hardware: Hardware) -> float:
    """The trainer's fullest pass, without contexts or engines: a quick floor under the peak."""
    training = _training(job, hardware, tokens.step_lengths(job, hardware.gpu_count))
    return max(sum(terms.values()) for terms in training.passes.values())


def floor_mib(job: Job, hardware: Hardware) -> float:
    """Under the peak at any utilization, and with any narrower engine."""
    stages = footprint(job, hardware).terms
    del stages["rollout"]
    return max(
        sum(each[name] for name in each.keys() - _TUNED_WITH_ENGINE) for each in stages.values()
    )


def before_first_update(terms: Terms) -> Terms:
    """A stage as it is in the first step, when no optimizer has run."""
    return {name: mib for name, mib in terms.items() if name not in _FROM_FIRST_UPDATE}


def _training(job: Job, hardware: Hardware, lengths: tokens.StepLengths) -> Training:
    train = megatron.training if is_megatron(job.settings) else fsdp.training
    return train(job, placement.of_trainer(job.settings, hardware), lengths)


def _added(terms: Terms, more: Terms) -> Terms:
    return terms | {name: terms.get(name, 0) + mib for name, mib in more.items()}


class _Run:
    """The trainer, and every engine with what is on its GPU as it starts."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self.job, self.hardware, self.does = job, hardware, behaviour(job)
        self.settings = settings = job.settings
        self.lengths = tokens.step_lengths(job, hardware.gpu_count)
        self.trainers = placement.of_trainer(settings, hardware)
        self.training = _training(job, hardware, self.lengths)
        self.servers: list[Server] = []
        self.scorers = engines.scorers(job)

        is_shared = placement.shares_gpus(settings)
        processes = 1 + (is_shared and self.does.has_engine_process)
        self.always: Terms = {"contexts": processes * CONTEXT_MIB + CHANNELS_MIB}
        self.reward = self._shared_reward_model()
        if is_shared:
            self.policy = self._start(engines.policy(job, self.trainers, self._held_mib()))
            self.always = _added(self.always, self.policy.resident)
        self.hybrid = self.policy if is_shared else None
        if settings.rollout_gpus:
            # A second process receives the weights.
            self.receiver = {"contexts": 2 * CONTEXT_MIB, "communication": NCCL_MIB}
            held_mib = hardware.occupied_mib + sum(self.receiver.values())
            own = placement.of_rollouts(settings, hardware)
            self.policy = self._start(engines.policy(job, own, held_mib))

    def trainer_stages(self) -> Stages:
        training, engine, settings = self.training, self.hybrid, self.settings
        awake = engine.awake if engine else {}
        unslept = {} if settings.free_cache_engine else awake
        stages = {stage: unslept | terms for stage, terms in training.passes.items()}
        stages["weight_sync"] = (engine.weights if engine else {}) | unslept | training.sync
        if settings.rollout_gpus:
            buckets_mib = _BROADCAST_BUCKETS * settings.update_weights_bucket_mib
            stages["weight_sync"]["weights_bucket"] = buckets_mib
        if engine:
            stages["wake_up"] = awake | training.waiting
            stages["rollout"] = stages["wake_up"] | engine.generating(self.lengths)
        if self.reward:
            stages["reward"] = _added(unslept | training.waiting, self.reward)
        if settings.total_training_steps == 1:
            stages |= {at: before_first_update(stages[at]) for at in _BEFORE_UPDATE if at in stages}
        startup = {"contexts": self.always["contexts"]} | training.startup
        return {"startup": startup} | {at: self.always | terms for at, terms in stages.items()}

    def other_stages(self) -> list[Stages]:
        """Of each kind of GPU that does not train. Their engines never sleep."""
        kinds: list[Stages] = []
        if self.settings.rollout_gpus:
            awake = self.receiver | self.policy.resident | self.policy.awake
            buckets_mib = (_BROADCAST_BUCKETS + 1) * self.settings.update_weights_bucket_mib
            kinds.append(
                {
                    "rollout": awake | self.policy.generating(self.lengths),
                    "weight_sync": awake | {"weights_bucket": buckets_mib},
                    "wake_up": awake,
                }
            )
        for role in self.scorers:
            if getattr(self.settings, f"{role}_gpus"):
                server = self._start_scorer(role, self.hardware.occupied_mib + CONTEXT_MIB)
                kinds.append({role: {"contexts": CONTEXT_MIB} | server.resident | _scoring(server)})
        return kinds

    def host_mib(self) -> float:
        """One node's RAM, without the file cache, which the kernel gives back."""
        settings, ranks = self.settings, self.trainers.gpus_per_node
        rank_mib = self.training.host_mib + self.reward.get("vllm_weights", 0)
        is_backed_up = settings.lora_rank or settings.rollout_engine == "sglang"
        if self.hybrid and is_backed_up and settings.free_cache_engine:
            rank_mib += self.hybrid.share.weights_mib
        models_mib = max(self.training.loading_host_mib, ranks * rank_mib)
        return _HOST_PROCESSES_MIB * (1 + ranks) + models_mib

    def _shared_reward_model(self) -> Terms:
        """What a reward model on the trainer's GPUs adds as it scores. Its engine starts first."""
        if "reward" not in self.scorers or self.settings.reward_gpus:
            return {}
        if not self.does.serves_reward_model:
            pass_tokens = max(_OLDER_REWARD_TOKENS, self.lengths.log_prob_tokens)
            return model.offloaded_pass(self.scorers["reward"].shape, pass_tokens)
        server = self._start_scorer("reward", self._held_mib())
        self.always = _added(self.always, {"contexts": CONTEXT_MIB} | server.resident)
        return _scoring(server)

    def _held_mib(self) -> float:
        return self.hardware.occupied_mib + sum(self.always.values()) + self.training.held_mib

    def _start_scorer(self, role: str, held_mib: float) -> Server:
        gpus = engines.scorer_gpus(self.job, self.hardware, role)
        return self._start(engines.scorer(role, self.scorers[role], gpus, held_mib))

    def _start(self, server: Server) -> Server:
        self.servers.append(server)
        return server


def _scoring(server: Server) -> Terms:
    return server.awake | {"scorer_pass": server.share.activations_mib}
