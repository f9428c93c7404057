"""Settings of TRL's and NeMo RL's trainers."""

from dataclasses import dataclass

from vramplan.core.settings.declare import TRAINING, flag, setting, whole


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    gradient_accumulation_steps: int | None = setting(
        None,
        whole(),
        "Passes for each optimizer step. Default: what keeps `train_batch_size`.",
        jobs=TRAINING,
        frameworks={"trl"},
        tunable=True,
    )
    precompute_ref_log_probs: bool = setting(
        False,
        flag,
        "Score the pairs with the reference once, before training.",
        jobs={"dpo"},
        frameworks={"trl"},
        tunable=True,
    )
    precompute_ref_batch_size: int | None = setting(
        None,
        whole(),
        "Pairs in one pass of that scoring, for train and eval. Default: `actor_micro_batch`.",
        jobs={"dpo"},
        frameworks={"trl"},
        tunable=True,
    )
    ref_logps_given: bool = setting(
        False,
        flag,
        "The data holds the reference's log-probs: a folder from `run precompute`.",
        jobs={"dpo"},
        frameworks={"trl"},
    )
