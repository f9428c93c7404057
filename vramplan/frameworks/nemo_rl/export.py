"""NeMo RL (v0.7.0): a job as overrides of its example configs. NeMo RL itself was never run."""

import math
from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.nemo_rl.settings import (
    KL_PENALTY,
    LORA,
    LORA_OF_EXAMPLES,
    PACKING,
    VLLM_ARGUMENTS,
)
from vramplan.frameworks.trainer import batch, recipe
from vramplan.launch import keys
from vramplan.launch.hydra import override
from vramplan.launch.keys import shell_text

_TOKENIZER = "policy.tokenizer.name"
MODEL_KEYS = ("policy.model_name", _TOKENIZER)

EXAMPLES = {"dpo": "dpo", "rm": "rm", "sft": "sft", "grpo": "grpo_math_1B"}
_VALIDATION_BATCH_OF_EXAMPLES = {"dpo": 8, "rm": 32, "sft": 32}
_KL_PENALTY_OF_EXAMPLE = 0.01
_MAY_BE_ABSENT = (LORA, PACKING, VLLM_ARGUMENTS, _TOKENIZER, "policy.dtensor_cfg._v2", "logger.")


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    settings = job.settings
    derived = {
        "completions_per_step": batch.step_examples(job, hardware),
        "max_model_len": recipe.sequence_tokens(job),
        "rollout_logprob_micro_batch": settings.rollout_logprob_micro_batch
        or settings.actor_micro_batch,
    }
    written: dict[str, Any] = {
        "policy.model_name": job.model,
        # DPO's example names Llama's tokenizer. The others follow the model.
        **({_TOKENIZER: job.model} if job.kind == "dpo" else {}),
        "cluster.gpus_per_node": hardware.gpus_per_node,
        "cluster.num_nodes": hardware.nodes,
        **keys.written(job, derived),
        **_adapter(job),
    }
    for name in job.given.keys() & {"train_mb_tokens", "logprob_mb_tokens"}:
        written |= {f"{PACKING}.enabled": True, f"{PACKING}.{name}": job.given[name]}
    if (rows := _VALIDATION_BATCH_OF_EXAMPLES.get(job.kind, 0)) % hardware.gpu_count:
        written[f"{job.kind}.val_global_batch_size"] = math.lcm(rows, hardware.gpu_count)
    if "use_kl_reference" in job.given:
        written[KL_PENALTY] = _KL_PENALTY_OF_EXAMPLE if settings.use_kl_reference else 0.0
    precision = recipe.mixed_precision(job, hardware)
    if precision != "bf16":
        written["policy.precision"] = "float16" if precision else "float32"
    return written


def arguments(values: Mapping[str, Any]) -> list[str]:
    return [override(prefixed(key), value) for key, value in values.items()]


def prefixed(key: str) -> str:
    """The key, with `++` where an example may lack it: the config is closed to new keys."""
    return f"++{key}" if key.startswith(_MAY_BE_ABSENT) else key


def launch_text(job: Job, hardware: Hardware) -> str:
    example = f"examples/configs/{EXAMPLES[job.kind]}.yaml"
    head = ["python", f"examples/run_{job.kind}.py", "--config", example]
    return shell_text(head, arguments(config(job, hardware)))


def _adapter(job: Job) -> dict[str, Any]:
    settings = job.settings
    if not settings.lora_rank:
        return {}
    written: dict[str, Any] = dict(LORA_OF_EXAMPLES) if job.kind == "rm" else {}
    written |= {
        "policy.dtensor_cfg._v2": True,
        f"{LORA}.enabled": True,
        f"{LORA}.dim": settings.lora_rank,
    }
    if "lora_dropout" in job.given:
        written[f"{LORA}.dropout"] = settings.lora_dropout
    targets = settings.lora_target_modules
    if targets and "all-linear" not in targets:
        written[f"{LORA}.match_all_linear"] = False
        written[f"{LORA}.target_modules"] = [f"*.{name}" for name in targets]
    return written
