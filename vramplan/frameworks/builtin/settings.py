"""The built-in engines: the flags of `vramplan run`, which follow transformers' names."""

from vramplan.core.settings import Key, Value


def keys(kind: str) -> dict[str, Key]:
    return {
        "rollout_n": Key("n", "num_return_sequences"),
        "max_response_length": Key("max_new_tokens", "max_tokens"),
    }


def defaults(kind: str) -> dict[str, Value]:
    return {"rollout_n": 4, "max_response_length": 120}
