"""vLLM's engine arguments, from `vllm/engine/arg_utils.py` of 0.24."""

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


def keys(kind: str) -> dict[str, Key]:
    return _KEYS


def defaults(kind: str) -> dict[str, Value]:
    return {"vllm_gpu_memory_utilization": UTILIZATION, "max_num_seqs": 1024}
