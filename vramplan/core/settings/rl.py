"""Settings of reinforcement-learning jobs. Defaults are those of the measured runs."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import RL, flag, number, setting, text, whole

_verl = partial(setting, jobs=RL, frameworks={"verl"})
_critic = partial(setting, jobs={"ppo"})


@dataclass(frozen=True, kw_only=True)
class RlSettings:
    ppo_mini_batch_size: int | None = _verl(
        None, whole(), "Prompts for each optimizer step. Default: `train_batch_size`."
    )
    rollout_logprob_micro_batch: int | None = setting(
        None,
        whole(),
        "Sequences in one log-prob pass on one GPU. Default: `actor_micro_batch`.",
        jobs=RL,
        frameworks={"verl", "nemo-rl"},
        tunable=True,
    )
    ref_logprob_micro_batch: int | None = _verl(
        None,
        whole(),
        "Sequences in one reference pass on one GPU (unused with LoRA). Default: "
        "`rollout_logprob_micro_batch`.",
        tunable=True,
    )
    use_dynamic_bsz: bool = _verl(
        False, flag, "Fill micro-batches up to a token budget.", tunable=True
    )
    ppo_max_token_len_per_gpu: int = _verl(
        16384, whole(), "Token budget of one training pass.", tunable=True
    )
    log_prob_max_token_len_per_gpu: int | None = _verl(
        None,
        whole(),
        "Token budget of one log-prob pass. Default: `ppo_max_token_len_per_gpu`.",
        tunable=True,
    )
    free_cache_engine: bool = setting(
        True, flag, "Put vLLM to sleep while the trainer works.", jobs=RL, tunable=True
    )
    adv_estimator: str | None = _verl(
        None, text, "verl's advantage estimator. Default: grpo, or gae for ppo."
    )
    use_kl_in_reward: bool = _verl(
        False, flag, "Put the KL penalty in the reward instead of the loss."
    )
    use_remove_padding: bool = _verl(True, flag, "Compute real tokens only.")
    use_fused_kernels: bool = _verl(False, flag, "A fused output head that holds no full logits.")
    entropy_coeff: float = _verl(0.0, number(0), "Weight of the entropy bonus.")
    entropy_chunking: bool = _verl(False, flag, "Compute entropy over chunks of the logits.")
    use_no_sync_for_gradient_accumulation: bool | None = _verl(
        None,
        flag,
        "Hold unsharded gradients between micro-batches. Default: off, as in verl 0.9.1; on with "
        "vLLM 0.18.0 or 0.25.1, since the runs measured with those always did.",
    )
    layered_summon: bool = _verl(True, flag, "Gather LoRA weights layer by layer for a sync.")
    update_weights_bucket_mib: int = _verl(2048, whole(), "The buffer that a weight sync uses.")

    critic_model: str | None = _critic(None, text, "The critic. Default: the actor's model.")
    critic_micro_batch: int | None = _critic(
        None,
        whole(),
        "Sequences in one critic pass on one GPU. Default: as many as fill 32,768 tokens.",
        tunable=True,
    )
    critic_parameter_offload: bool | None = _critic(
        None, flag, "Offload the critic's weights. Default: as the actor.", tunable=True
    )
    critic_optimizer_offload: bool | None = _critic(
        None, flag, "Offload the critic's optimizer. Default: as the actor.", tunable=True
    )
