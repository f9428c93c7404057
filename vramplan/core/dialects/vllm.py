"""vLLM's engine arguments."""

from vramplan.core.settings import Value

_KEYS = {
    "vllm_gpu_memory_utilization": "gpu_memory_utilization",
    "rollout_tp_size": "tensor_parallel_size",
    "max_model_len": "max_model_len",
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "enforce_eager": "enforce_eager",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
}


def keys(kind: str) -> dict[str, tuple[str, ...]]:
    return {name: (key,) for name, key in _KEYS.items()}


def defaults(kind: str) -> dict[str, Value]:
    return {"vllm_gpu_memory_utilization": 0.92, "max_num_seqs": 1024}
