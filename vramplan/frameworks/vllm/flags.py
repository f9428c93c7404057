"""vLLM's flags and defaults that are no rows of the table in `settings`."""

from typing import Any

from vramplan.core import Hardware, Job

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


def server_defaults(job: Job, hardware: Hardware) -> dict[str, Any]:
    """`EngineArgs.get_batch_defaults` for the API server."""
    is_large = hardware.card.usable_mib >= _LARGE_CARD_MIB and "A100" not in hardware.card.name
    return {
        "max_num_seqs": 1024 if is_large else 256,
        "max_num_batched_tokens": 8192 if is_large else 2048,
    }
