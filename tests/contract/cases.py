"""Every framework's jobs, each with one setting changed at a time."""

from functools import cache

import vramplan
from vramplan import CannotJudgeError, Hardware, Job, Predictor, planner
from vramplan.core.framework import frameworks
from vramplan.core.settings import DECLARATIONS
from vramplan.core.settings.declare import flag
from vramplan.launch.command import commands

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
HARDWARE = Hardware("H200", 2)
PREDICTOR = Predictor.load(learned=False)

EVERY_JOB = [(each.name, kind) for each in frameworks() for kind in each.kinds]
LAUNCHED_JOBS = [(each.name, kind) for each in commands() for kind in each.kinds]

# Some settings only matter beside others.
_CONTEXTS = [
    {},
    {"lora_rank": 16},
    {"use_vllm": True},
    {"use_dynamic_bsz": True},
    {"strategy": "fsdp2"},
    {"strategy": "megatron", "distributed_optimizer": True},
]
_SMALL = {"train_batch_size": 64, "actor_micro_batch": 2}
VALUES = {
    **{name: [True, False] for name, each in DECLARATIONS.items() if each.parse is flag},
    **{name: [1, 4] for name in DECLARATIONS if name.endswith("micro_batch")},
    **{name: [4096] for name in DECLARATIONS if name.endswith(("_len", "_per_gpu", "_tokens"))},
    **{name: [200, 768] for name in DECLARATIONS if name.endswith("_length")},
    "dtype": ["bfloat16", "float16", "auto"],
    "quantization": ["none", "fp8", "int8", "int4", "nf4"],
    "kv_cache_dtype": ["fp8"],
    "strategy": ["ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3", "megatron"],
    **{f"train_{kind}_size": [1, 2] for kind in ("tp", "cp", "ep", "etp", "pp", "vpp")},
    **dict.fromkeys(["first_stage_layers", "last_stage_layers", "recompute_layers"], (12,)),
    "fsdp_replicas": [2],
    **{f"partner_{kind}_size": [2] for kind in ("tp", "cp", "pp", "ep")},
    "rollout_engine": ["sglang", "megatron"],
    **{f"{role}_gpus": [1] for role in ("rollout", "reward", "teacher")},
    **dict.fromkeys(["rollout_dp_size", "reward_tp_size", "teacher_tp_size"], (2,)),
    **{f"{role}_gpu_memory_utilization": [0.3] for role in ("reward", "teacher")},
    "reward_model": ["Qwen/Qwen2.5-7B-Instruct"],
    "fsdp_size": [1],
    "rollout_ep_size": [2],
    "kv_pool_gib": [4],
    "teacher_model": ["Qwen/Qwen2.5-7B-Instruct"],
    "token_batching": ["none", "packing", "dynamic"],
    "logprob_chunk_size": [128],
    "max_positions": [65536],
    "optimizer_cpu_fraction": [0.5, 1.0],
    "recompute_modules": ["core_attn", "mlp,layernorm"],
    "critic_strategy": ["fsdp", "fsdp2"],
    "configured_sharding": ["zero1"],
    "assume_lengths": ["typical"],
    "rollout_n": [2],
    "max_num_seqs": [16],
    "train_batch_size": [128],
    "ppo_mini_batch_size": [32],
    "completions_per_step": [128],
    "generation_batch_size": [1024],
    "steps_per_generation": [16],
    "gradient_accumulation_steps": [4],
    "per_device_eval_batch_size": [32],
    "precompute_ref_batch_size": [32],
    "total_training_steps": [1],
    "lora_rank": [0, 64],
    "lora_target_modules": ["all-linear", "q_proj,down_proj"],
    "lora_dropout": [0.0, 0.1],
    "pad_to_multiple_of": [768],
    "ppo_epochs": [2],
    "num_iterations": [2],
    "sequence_parallel_size": [2],
    "rollout_tp_size": [1, 2],
    "dataloader_num_workers": [2],
    "vllm_gpu_memory_utilization": [0.4],
    "vllm_mode": ["server"],
    "adv_estimator": ["rloo"],
    "rollout_temperature": [0.7],
    "entropy_coeff": [0.01],
    "update_weights_bucket_mib": [512],
    "critic_model": ["Qwen/Qwen2.5-0.5B-Instruct"],
    "optim": ["adamw_torch", "sgd"],
    "attn_implementation": ["eager"],
    "beta": [0.0, 0.04],
    "vllm_version": ["0.11.0"],
    "verl_version": ["0.9.0"],
    "trl_version": ["0.20.0"],
    "transformers_version": ["5.27.0"],
    "torch_version": ["2.13.0"],
    "peft_version": ["0.22.0"],
    "accelerate_version": ["1.16.0"],
    "loss_head": ["full_logits", "fused_linear"],
    "llamafactory_version": ["0.9.3"],
    "lora_modules_to_save": ["embed_tokens,lm_head"],
    "freeze_trainable_layers": [2, -2],
    "v1_init": ["init_on_rank0"],
    "pref_loss": ["orpo"],
    "ref_model": [MODEL],
    "nemo_rl_version": ["0.7.0"],
    **dict.fromkeys(["num_workers", "devices_per_replica", "input_rows", "seed"], (2,)),
    **dict.fromkeys(["limit", "top_k", "mean_answers", "longest_response_length"], (2,)),
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], (0.5,)),
    **dict.fromkeys(["template", "chosen_column", "rejected_column", "rubric"], ("text",)),
    **dict.fromkeys(["split", "eval_split", "subset"], ("text",)),
    **dict.fromkeys(["chat_template_kwargs", "json_schema"], ("{}",)),
    "engine": ["vllm"],
    **dict.fromkeys(["adapter", "column", "eval_data", "system", "stop"], ("text",)),
}
"""Values other than the usual one, for every setting."""


@cache
def plans(framework, kind):
    bare = Job(kind, MODEL, framework)
    small = {name: value for name, value in _SMALL.items() if bare.applies(name)}
    return [
        vramplan.suggest(bare.replace(**small | context), HARDWARE, predictor=PREDICTOR)
        for context in _CONTEXTS
        if all(map(bare.applies, context))
        if not context or bare.replace(**context).to_dict() != bare.to_dict()
    ]


@cache
def changes(framework, kind):
    """(setting, job, the job with that setting changed), where both would start."""
    found = []
    for plan in plans(framework, kind):
        job = plan.tuned_job
        for name in filter(job.applies, DECLARATIONS):
            for value in VALUES[name]:
                changed = _with_accumulation_derived(job).replace(**{name: value})
                if changed.to_dict() != _with_accumulation_derived(job).to_dict() and starts(
                    changed
                ):
                    found.append((name, job, changed))
    return found


def starts(job):
    try:
        return not planner.problems(job, HARDWARE) and bool(predict(job))
    except CannotJudgeError:
        return False


def predict(job):
    return PREDICTOR.predict(job, HARDWARE)


def _with_accumulation_derived(job):
    name = "gradient_accumulation_steps"
    return job.replace(**{name: None}) if job.applies(name) else job
