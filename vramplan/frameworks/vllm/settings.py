"""vLLM's engine arguments, from `vllm/engine/arg_utils.py` of 0.24."""

from typing import Any

from vramplan.core import Hardware, Job
from vramplan.core.settings import Key, Value

UTILIZATION = 0.92
QUANTIZATIONS = {"bitsandbytes": "nf4", "fp8": "fp8"}
"""Methods applied at loading, by our names. The others are properties of a checkpoint."""

_KEYS = {
    "vllm_gpu_memory_utilization": Key(
        "gpu_memory_utilization", default=UTILIZATION, written="always"
    ),
    "rollout_tp_size": Key("tensor_parallel_size", default=1, written="always"),
    "max_model_len": Key("max_model_len"),
    "max_num_seqs": Key("max_num_seqs", written="always"),
    "max_num_batched_tokens": Key("max_num_batched_tokens", written="always"),
    "enforce_eager": Key("enforce_eager", default=False),
    "dtype": Key("dtype"),
    "kv_cache_dtype": Key("kv_cache_dtype"),
    "quantization": Key("quantization", values={ours: own for own, ours in QUANTIZATIONS.items()}),
    "trust_remote_code": Key("trust_remote_code"),
}
SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
}
UNMODELLED = (
    "cpu_offload_gb",
    "kv_cache_memory",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "enable_lora",
    "enable_expert_parallel",
    "speculative_config",
    "compilation_config",
    "limit_mm_per_prompt",
    "hf_overrides",
    "decode_context_parallel_size",
)

_LARGE_CARD_MIB = 70 * 1024


def keys(kind: str) -> dict[str, Key]:
    return _KEYS


def defaults(kind: str) -> dict[str, Value]:
    return {"vllm_gpu_memory_utilization": UTILIZATION, "max_num_seqs": 1024}


def server_defaults(job: Job, hardware: Hardware) -> dict[str, Any]:
    """`EngineArgs.get_batch_defaults` for the API server."""
    is_large = hardware.card.usable_mib >= _LARGE_CARD_MIB and "A100" not in hardware.card.name
    return {
        "max_num_seqs": 1024 if is_large else 256,
        "max_num_batched_tokens": 8192 if is_large else 2048,
    }
