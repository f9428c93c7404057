"""Configs shaped like NeMo RL's examples, with the keys that vramplan reads and writes."""

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

QWEN = "Qwen/Qwen2.5-1.5B-Instruct"
EXAMPLES = {
    **{"dpo": "dpo", "rm": "rm", "sft": "sft", "grpo": "grpo_math_1B"},
    **{"ppo": "ppo_math_1B", "distillation": "distillation_math"},
    "grpo sglang": "grpo_math_1B_sglang",
    "ppo megatron": "ppo_math_1B_megatron",
    "distillation megatron": "distillation_math_megatron",
}
"""By the algorithm, and what the example changes in it."""
_GENERATING = ("grpo", "ppo", "distillation")
REQUIRED_FOR_LORA = {
    *("enabled", "target_modules", "exclude_modules", "dim", "alpha"),
    *("dropout", "dropout_position", "lora_A_init"),
}
"""The fields of `LoRAConfig` in `nemo_rl/models/policy/__init__.py` that are not `NotRequired`."""

POLICY = f"""
policy:
  model_name: {QWEN}
  precision: bfloat16
  train_global_batch_size: 512
  train_micro_batch_size: 4
  logprob_batch_size: ${{.train_micro_batch_size}}
  max_total_sequence_length: 512
  make_sequence_length_divisible_by: ${{policy.dtensor_cfg.tensor_parallel_size}}
  dtensor_cfg:
    enabled: true
    cpu_offload: false
    activation_checkpointing: false
    tensor_parallel_size: 1
  sequence_packing:
    enabled: false
    train_mb_tokens: ${{mul:${{policy.max_total_sequence_length}}, ${{..train_micro_batch_size}}}}
  generation:
    backend: vllm
    max_new_tokens: ${{policy.max_total_sequence_length}}
    vllm_cfg: {{enforce_eager: false, gpu_memory_utilization: 0.6, tensor_parallel_size: 1}}
data: {{num_workers: 1}}
checkpointing: {{enabled: true, checkpoint_dir: results}}
logger: {{log_dir: logs}}
cluster: {{gpus_per_node: 1, num_nodes: 1}}
"""
SCHEDULE = (
    "max_num_steps: 150, val_period: 25, val_at_start: true, "
    "val_global_batch_size: 8, val_micro_batch_size: 1"
)


def base_text(kind):
    own = ", num_prompts_per_step: 32, num_generations_per_prompt: 16" * (kind in _GENERATING)
    return f"{kind}: {{{SCHEDULE}{own}}}\n{POLICY}"


def example_text(example):
    """As in the examples, DPO names another model's tokenizer, and RM has no `lora_cfg`."""
    kind = example.split()[0]
    config = OmegaConf.create(base_text(kind))
    config.policy.sequence_packing.enabled = kind in ("grpo", "ppo")
    config.policy.optimizer = {"kwargs": {} if kind == "grpo" else {"foreach": False}}
    config.policy.tokenizer = {"name": "other/model" if kind == "dpo" else "${policy.model_name}"}
    if kind != "rm":
        config.policy.dtensor_cfg.lora_cfg = {
            **{"enabled": False, "target_modules": [], "exclude_modules": [], "dim": 8},
            **{"alpha": 32, "dropout": 0.0, "dropout_position": "post", "lora_A_init": "xavier"},
        }
    if kind in ("grpo", "ppo"):
        config.loss_fn = {"reference_policy_kl_penalty": 0.01}
    return OmegaConf.to_yaml(config)


def composed(path):
    """The text of a file over the one that it inherits from."""
    config = OmegaConf.load(path)
    if base := config.pop("defaults", None):
        config = OmegaConf.merge(OmegaConf.create(composed(path.parent / base)), config)
    return OmegaConf.to_yaml(config)


def applied(text, arguments):
    """As NeMo RL applies overrides: Hydra's grammar, on a closed config."""
    config = OmegaConf.create(text)
    OmegaConf.set_struct(config, True)
    parsed = OverridesParser.create().parse_overrides(arguments)
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
    return config
