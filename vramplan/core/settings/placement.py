"""Where an RL job generates and with which engine, and the model that works beside its policy."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import RL, choice, flag, number, setting, text, whole

_keyed = partial(setting, jobs=RL, shared=False)
_taught = partial(_keyed, jobs={"grpo"})
_tuned = partial(_keyed, tunable=True)
_size = whole(1, 2**16)
_share = number(0, 1, open_low=True)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class PlacementSettings:
    rollout_engine: str = _keyed(
        "vllm",
        choice("vllm", "sglang", "megatron"),
        "What generates. `vllm_gpu_memory_utilization` is SGLang's `mem_fraction_static`.",
    )
    rollout_gpus: int = _keyed(
        0, whole(0), "Of all GPUs, those that only generate. 0: the engine shares the trainer's."
    )
    hybrid_engine: bool | None = _keyed(
        None, flag, "Beside `rollout_gpus`, keep an engine on the trainer's GPUs too. Default: no."
    )
    rollout_dp_size: int = _keyed(
        1, _size, "Tensor-parallel groups that form one engine, and share out its experts."
    )
    rollout_ep_size: int = _keyed(1, _size, "GPUs that share out the experts in generation.")
    rollout_fp8: bool = _keyed(False, flag, "Generate with the weights quantised to fp8.")
    kv_pool_gib: float | None = _keyed(
        None,
        number(0, open_low=True),
        "The KV pool of one GPU, in the place of a utilization. Default: 10 in Megatron's engine.",
    )

    reward_model: str | None = _keyed(None, text, "A model that scores samples. Default: none.")
    reward_gpus: int = _keyed(
        0, whole(0), "Of all GPUs, those that only score. 0: the model shares the trainer's."
    )
    reward_tp_size: int = _keyed(1, _size, "GPUs that share one engine of the reward model.")
    reward_gpu_memory_utilization: float = _keyed(0.5, _share, "Of each GPU, that engine's share.")
    reward_max_model_len: int | None = _keyed(
        None, whole(), "Longest request that it must hold. Default: the model's context."
    )

    distills: bool = _taught(False, flag, "Learn a teacher's logits on the policy's own samples.")
    teacher_model: str | None = _taught(None, text, "The teacher. Default: the policy's model.")
    teacher_gpus: int = _taught(0, whole(0), "Of all GPUs, those that only serve the teacher.")
    teacher_tp_size: int = _taught(1, _size, "GPUs that share one engine of the teacher.")
    teacher_gpu_memory_utilization: float = _taught(0.5, _share, "Of each GPU, that one's share.")
    teacher_max_model_len: int | None = _taught(
        None, whole(), "Longest request that it must hold. Default: the model's context."
    )
    partner_tp_size: int = _tuned(1, _size, "`train_tp_size` of the critic or the teacher.")
    partner_cp_size: int = _tuned(1, _size, "`train_cp_size` of the critic or the teacher.")
    partner_pp_size: int = _tuned(1, _size, "`train_pp_size` of the critic or the teacher.")
    partner_ep_size: int = _tuned(1, _size, "`train_ep_size` of the critic or the teacher.")
