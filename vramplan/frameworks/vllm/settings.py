"""vLLM's engine arguments, from `vllm/engine/arg_utils.py`."""

from typing import Any

from vramplan.core import Hardware, Job
from vramplan.core.settings import Key, Value
from vramplan.core.versions import release
from vramplan.memory.inference_release import RELEASES, Release, batch_defaults, default_utilization

_QUANTIZATIONS = {"bitsandbytes": "nf4", "fp8": "fp8"}
_NEWER_FP8_NAMES = ("fp8_per_tensor", "fp8_per_block", "fp8_per_channel")

_KEYS = {
    "vllm_gpu_memory_utilization": Key(
        "gpu_memory_utilization", "device_memory_utilization", written="always"
    ),
    "rollout_tp_size": Key("tensor_parallel_size", default=1, written="always"),
    "max_model_len": Key("max_model_len"),
    "max_num_seqs": Key("max_num_seqs", written="always"),
    "max_num_batched_tokens": Key("max_num_batched_tokens", written="always"),
    "enforce_eager": Key("enforce_eager", default=False),
    "dtype": Key("dtype"),
    "kv_cache_dtype": Key("kv_cache_dtype"),
    "quantization": Key("quantization", values={ours: own for own, ours in _QUANTIZATIONS.items()}),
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
    "mm_processor_kwargs",
    "language_model_only",
    "skip_mm_profiling",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "enable_extensible_kv_cache",
    "disable_hybrid_kv_cache_manager",
    "max_cudagraph_capture_size",
    "cudagraph_capture_sizes",
    "performance_mode",
    "hf_overrides",
    "decode_context_parallel_size",
)
ONLY_SAVE = ("cpu_offload_gb", "language_model_only")
LORA_SIZES = {"max_loras": 1, "max_lora_rank": 16}


def keys(kind: str) -> dict[str, Key]:
    return _KEYS


def defaults(kind: str) -> dict[str, Value]:
    utilization = default_utilization(release(RELEASES.known))
    return {"vllm_gpu_memory_utilization": utilization, "max_num_seqs": 1024}


def applied_quantization(method: object) -> str | None:
    """Our name for a method that is applied at loading. The others are the checkpoint's own."""
    return "fp8" if method in _NEWER_FP8_NAMES else _QUANTIZATIONS.get(str(method))


def server_defaults(job: Job, hardware: Hardware) -> dict[str, Any]:
    """Those that depend on the release or the card."""
    utilization = default_utilization(Release.of(job, hardware).version)
    batches = batch_defaults(job, hardware, is_server=True)
    return {"vllm_gpu_memory_utilization": utilization, **batches}
