"""The built-in engines: the flags of `vramplan run`, which follow transformers' names."""

from vramplan.core.settings import Key, Value

# Without a default, so that the built-in engine's jobs do not list them.
_OF_VLLM = ("vllm_gpu_memory_utilization", "enforce_eager")


def keys(kind: str) -> dict[str, Key]:
    return {
        "rollout_n": Key("n", "num_return_sequences"),
        "max_response_length": Key("max_new_tokens", "max_tokens"),
    }


def defaults(kind: str) -> dict[str, Value]:
    return {"rollout_n": 4, "max_response_length": 120} | dict.fromkeys(_OF_VLLM)
