"""Settings of reinforcement-learning jobs. Defaults are those of the measured runs."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import RL, choice, flag, number, setting, text, version, whole

_keyed = partial(setting, jobs=RL, shared=False)
_critic = partial(setting, jobs={"ppo"})
_tuned = partial(_keyed, tunable=True)
_of_engine = partial(_keyed, jobs=RL | {"sft"})  # verl's SFT trainer has the actor's engines.
_engine_tuned = partial(_of_engine, tunable=True)
_critic_tuned = partial(_critic, tunable=True)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class RlSettings:
    verl_version: str | None = _of_engine(
        None, version, "verl's version. Default: the installed one, else 0.9.1.", describes=True
    )
    fsdp_sft_trainer: bool = _keyed(
        False, flag, "Run verl's older SFT trainer, which it had until 0.7.0.", jobs={"sft"}
    )
    use_v1: bool | None = _keyed(None, flag, "Run verl's V1 trainer. Default: yes, as in verl.")
    ppo_mini_batch_size: int | None = _keyed(
        None, whole(), "Prompts for each optimizer step. Default: `train_batch_size`."
    )
    ppo_epochs: int | None = _keyed(None, whole(), "Updates on each sample. Default: 1.")
    rollout_logprob_micro_batch: int | None = _tuned(
        None, whole(), "Sequences in one log-prob pass on one GPU. Default: `actor_micro_batch`."
    )
    ref_logprob_micro_batch: int | None = _tuned(
        None,
        whole(),
        "Sequences in one reference pass on one GPU (unused with LoRA). Default: "
        "`rollout_logprob_micro_batch`.",
    )
    use_dynamic_bsz: bool = _engine_tuned(False, flag, "Fill micro-batches up to a token budget.")
    ppo_max_token_len_per_gpu: int = _engine_tuned(
        16384, whole(), "Token budget of one training pass."
    )
    log_prob_max_token_len_per_gpu: int | None = _tuned(
        None, whole(), "Token budget of one log-prob pass. Default: `ppo_max_token_len_per_gpu`."
    )
    free_cache_engine: bool = setting(
        True, flag, "Put vLLM to sleep while the trainer works.", jobs=RL, tunable=True
    )
    adv_estimator: str | None = _keyed(
        None, text, "verl's advantage estimator. Default: grpo, or gae for ppo."
    )
    use_kl_in_reward: bool = _keyed(
        False, flag, "Put the KL penalty in the reward instead of the loss."
    )
    rollout_temperature: float | None = _keyed(
        None, number(0), "Sampling temperature. Default: 1, at which verl does not copy the logits."
    )
    bypass_mode: bool | None = _keyed(
        None,
        flag,
        "Take the old log-probs from the engine, and make no pass for them. Default: no.",
    )
    use_remove_padding: bool = _of_engine(True, flag, "Compute real tokens only.")
    use_fused_kernels: bool = _engine_tuned(
        False, flag, "A fused output head that holds no full logits."
    )
    entropy_coeff: float = _keyed(0.0, number(0), "Weight of the entropy bonus.")
    entropy_chunking: bool = _tuned(False, flag, "Compute entropy over chunks of the logits.")
    use_torch_compile: bool | None = _tuned(
        None, flag, "Compile the entropy, which saves copies of the logits. Default: yes."
    )
    actor_torch_compile: bool | None = _tuned(
        None, flag, "The same before verl 0.8, whose switch was the actor's. Default: yes."
    )
    fsdp_size: int | None = _engine_tuned(
        None, whole(-1), "GPUs that hold one sharded copy of the state. Default, or -1: all."
    )
    offload_policy: bool = _engine_tuned(
        False, flag, "FSDP2: keep weights, gradients and the optimizer on the host, and step there."
    )
    ref_parameter_offload: bool | None = _tuned(
        None, flag, "Megatron: offload the reference's weights. Default: as the actor."
    )
    use_no_sync_for_gradient_accumulation: bool | None = _of_engine(
        None,
        flag,
        "Hold unsharded gradients between micro-batches. Default: off from verl 0.9.1, which has "
        "the switch; 0.9.0 and the development versions of that time always do.",
    )
    layered_summon: bool = _keyed(True, flag, "Gather LoRA weights layer by layer for a sync.")
    update_weights_bucket_mib: int = _keyed(2048, whole(), "The buffer that a weight sync uses.")

    critic_model: str | None = _critic(None, text, "The critic. Default: the actor's model.")
    critic_micro_batch: int | None = _critic_tuned(
        None,
        whole(),
        "Sequences in one critic pass on one GPU. Default: as many as fill 32,768 tokens.",
    )
    critic_parameter_offload: bool | None = _critic_tuned(
        None, flag, "Offload the critic's weights. Default: as the actor."
    )
    critic_optimizer_offload: bool | None = _critic_tuned(
        None, flag, "Offload the critic's optimizer. Default: as the actor."
    )
    critic_activation_offload: bool | None = _critic_tuned(
        None, flag, "Offload the critic's activations. Default: as the actor."
    )
    critic_gradient_checkpointing: bool | None = _critic_tuned(
        None, flag, "Recompute the critic's activations. Default: as the actor."
    )
    critic_strategy: str | None = _critic_tuned(
        None, choice("fsdp", "fsdp2"), "The critic's sharding. Default: as the actor."
    )
