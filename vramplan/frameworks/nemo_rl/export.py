"""NeMo RL: a job as overrides of its example configs. NeMo RL itself was never run."""

import math
from collections.abc import Mapping
from typing import Any

from vramplan.core import GIB, Hardware, Job, spelling
from vramplan.core.settings.declare import RL
from vramplan.frameworks.nemo_rl import layout
from vramplan.frameworks.nemo_rl.settings import (
    BATCHERS,
    COLOCATED,
    DTENSOR,
    FUSED_LOSS,
    KL_PENALTY,
    LAYOUT_KEYS,
    LORA,
    LORA_OF_EXAMPLES,
    MEGATRON,
    OPTIMIZER,
    PADDING,
    PARTNER_KEYS,
    PEFT,
    SGLANG,
    SKIP_BATCH_CHECK,
    VLLM,
    Parts,
)
from vramplan.frameworks.trainer import recipe
from vramplan.launch import keys
from vramplan.launch.hydra import override
from vramplan.launch.keys import shell_text

_TOKENIZER = "policy.tokenizer.name"
MODEL_KEYS = ("policy.model_name", _TOKENIZER)

EXAMPLES = {
    **{"dpo": "dpo", "rm": "rm", "sft": "sft", "grpo": "grpo_math_1B"},
    **{"ppo": "ppo_math_1B", "distillation": "distillation_math"},
}
_VALIDATION_BATCH_OF_EXAMPLES = {"dpo": 8, "rm": 32, "sft": 32}
_KL_PENALTY_OF_EXAMPLE = 0.01
# Every example has these. Any other key may be new to its closed config.
_IN_EVERY_EXAMPLE = (
    *(f"{algorithm}." for algorithm in EXAMPLES),
    *("cluster.", "data.", "checkpointing.", KL_PENALTY, "policy.model_name", "policy.precision"),
    *("policy.train_", "policy.logprob_batch", "policy.max_total", PADDING),
    *("policy.generation.max_new", f"{VLLM}.gpu_memory", f"{VLLM}.tensor", f"{VLLM}.enforce"),
    *(f"{DTENSOR}.activation_checkpointing", f"{DTENSOR}.cpu_offload"),
)
# The examples differ in these, where they use Megatron or have a second model.
_DIFFER_BY_EXAMPLE = (
    *LAYOUT_KEYS.keys() - {"fsdp_replicas"},
    *PARTNER_KEYS,
    *("precision_aware_optimizer", "defer_fp32_logits", "token_batching", "foreach_optimizer"),
)


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    settings, parts = job.settings, Parts.of(job)
    if parts.is_megatron or parts.partner or parts.engine != "vllm":
        values = job.to_dict()
        job = job.replace(**{name: values[name] for name in _DIFFER_BY_EXAMPLE if name in values})
    written: dict[str, Any] = {
        "policy.model_name": job.model,
        # DPO's example names Llama's tokenizer. The others follow the model.
        **({_TOKENIZER: job.model} if job.kind == "dpo" else {}),
        "cluster.gpus_per_node": hardware.gpus_per_node,
        "cluster.num_nodes": hardware.nodes,
        **_backend(job, parts),
        **_of_table(job, hardware, parts),
        **_batching(job),
        **_adapter(job, parts),
        **(_generation(job, hardware, parts) if job.kind in RL else {}),
    }
    if (rows := _VALIDATION_BATCH_OF_EXAMPLES.get(job.kind, 0)) % hardware.gpu_count:
        written[f"{job.kind}.val_global_batch_size"] = math.lcm(rows, hardware.gpu_count)
    if "use_kl_reference" in job.given and not settings.distills:
        written[KL_PENALTY] = _KL_PENALTY_OF_EXAMPLE if settings.use_kl_reference else 0.0
    precision = recipe.mixed_precision(job, hardware)
    if precision != "bf16":
        written["policy.precision"] = "float16" if precision else "float32"
    return written


def arguments(values: Mapping[str, Any]) -> list[str]:
    return [override(prefixed(key), value) for key, value in values.items()]


def prefixed(key: str) -> str:
    """The key, with `++` where an example may lack it: the config is closed to new keys."""
    return key if key.startswith(_IN_EVERY_EXAMPLE) else f"++{key}"


def launch_text(job: Job, hardware: Hardware) -> str:
    parts = Parts.of(job)
    name = EXAMPLES[parts.algorithm]
    if parts.partner and parts.is_megatron:
        name += "_megatron"
    elif parts.algorithm == "grpo" and parts.engine == "sglang":
        name += "_sglang"
    variables = [f"{SKIP_BATCH_CHECK}=1"] * job.settings.allows_batch_variance
    head = [*variables, "python", f"examples/run_{parts.algorithm}.py", "--config"]
    return shell_text([*head, f"examples/configs/{name}.yaml"], arguments(config(job, hardware)))


def _of_table(job: Job, hardware: Hardware, parts: Parts) -> dict[str, Any]:
    """The table's plain keys, each in the section that counts."""
    settings, checkpoints = job.settings, job.settings.critic_gradient_checkpointing
    derived = {
        "completions_per_step": layout.step_examples(job),
        "max_model_len": layout.row_tokens(job),
        "rollout_logprob_micro_batch": layout.scoring_rows(job),
        "ref_logprob_micro_batch": settings.ref_logprob_micro_batch or 1,
        "critic_micro_batch": settings.critic_micro_batch or settings.actor_micro_batch,
        "critic_gradient_checkpointing": (
            settings.gradient_checkpointing if checkpoints is None else checkpoints
        ),
    }
    table = spelling.keys(job.kind, job.framework).values()
    active = {key.names[0]: parts.active_key(key) for key in table if key.names}
    written = keys.written(job, derived).items()
    return {name: value for first, value in written if (name := active[first])}


def _backend(job: Job, parts: Parts) -> dict[str, Any]:
    settings = job.settings
    written: dict[str, Any] = {}
    for role in filter(None, ("policy", parts.partner)) if parts.is_megatron else ():
        written |= {f"{role}.dtensor_cfg.enabled": False, f"{role}.megatron_cfg.enabled": True}
    if parts.partner:
        written[f"{parts.partner}.model_name"] = (
            settings.critic_model or settings.teacher_model or job.model
        )
        written[f"{parts.partner}.max_total_sequence_length"] = layout.row_tokens(job)
    if parts.partner and parts.is_megatron:
        splits_experts = settings.partner_tp_size > 1 and job.shape.experts > 0
        written[f"{parts.partner}.megatron_cfg.sequence_parallel"] = splits_experts
        if settings.partner_cp_size > 1:
            written[f"{parts.partner}.sequence_packing.enabled"] = True
    if (multiple := layout.padding_multiple(job)) > 1 or parts.partner:
        written[PADDING] = multiple
    if not parts.is_megatron:
        needs_v2 = settings.fsdp_replicas > 1 or settings.train_ep_size > 1
        return written | ({f"{DTENSOR}._v2": True} if needs_v2 else {})
    if "loss_head" in job.given:
        written |= dict.fromkeys(FUSED_LOSS, settings.loss_head == "fused_linear")
    if "optimizer_cpu_fraction" in job.given:
        written[f"{OPTIMIZER}.optimizer_cpu_offload"] = settings.optimizer_cpu_fraction > 0
        written[f"{OPTIMIZER}.optimizer_offload_fraction"] = settings.optimizer_cpu_fraction
    if settings.recompute_modules:
        written[f"{MEGATRON}.recompute_granularity"] = "selective"
        written[f"{MEGATRON}.recompute_modules"] = list(settings.recompute_modules)
    return written


def _batching(job: Job) -> dict[str, Any]:
    batching = job.settings.token_batching
    budgets = {name: job.given.get(name) for name in ("train_mb_tokens", "logprob_mb_tokens")}
    if "token_batching" not in job.given and not any(budgets.values()):
        return {}
    written: dict[str, Any] = {f"{key}.enabled": name == batching for name, key in BATCHERS.items()}
    if section := BATCHERS.get(batching):
        written |= {f"{section}.{name}": tokens for name, tokens in budgets.items() if tokens}
    return written


def _generation(job: Job, hardware: Hardware, parts: Parts) -> dict[str, Any]:
    settings = job.settings
    written: dict[str, Any] = {}
    if "rollout_gpus" in job.given:
        written[f"{COLOCATED}.enabled"] = not settings.rollout_gpus
    if settings.rollout_gpus:
        pool = layout.generation_pool(job, hardware)
        written[f"{COLOCATED}.resources.gpus_per_node"] = pool.gpus_per_node
        written[f"{COLOCATED}.resources.num_nodes"] = pool.nodes
    if parts.engine == "sglang":
        written[f"{SGLANG}.context_length"] = layout.row_tokens(job)
        written[f"{SGLANG}.sglang_server_config.num_gpus"] = hardware.gpu_count
    if parts.engine == "megatron" and (key := parts.active_key(job.keys["rollout_ep_size"])):
        written[key] = settings.rollout_ep_size
    if settings.rollout_fp8:
        # NeMo RL demands the correction, as the sampler then differs from the policy.
        written[f"{VLLM}.precision"] = "fp8"
        written["loss_fn.use_importance_sampling_correction"] = True
    if settings.kv_pool_gib and (key := parts.active_key(job.keys["kv_pool_gib"])):
        unit = GIB if parts.engine == "vllm" else 1
        written[key] = round(settings.kv_pool_gib * unit)
    return written


def _adapter(job: Job, parts: Parts) -> dict[str, Any]:
    settings, section = job.settings, PEFT if parts.is_megatron else LORA
    if not settings.lora_rank:
        return {}
    lacks_section = job.kind == "rm" or parts.partner
    written: dict[str, Any] = dict(LORA_OF_EXAMPLES) if lacks_section and section == LORA else {}
    written |= {} if parts.is_megatron else {f"{DTENSOR}._v2": True}
    written |= {f"{section}.enabled": True, f"{section}.dim": settings.lora_rank}
    if "lora_dropout" in job.given:
        written[f"{section}.dropout"] = settings.lora_dropout
    if parts.is_megatron:
        return written
    if settings.train_tp_size > 1:
        written[f"{LORA}.use_triton"] = False
    targets = settings.lora_target_modules
    if targets and "all-linear" not in targets:
        written[f"{LORA}.match_all_linear"] = False
        written[f"{LORA}.target_modules"] = [f"*.{name}" for name in targets]
    return written
