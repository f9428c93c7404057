"""Settings of a vLLM engine, on its own or beside a trainer."""

from dataclasses import dataclass
from functools import partial

from vramplan.core.settings.declare import WITH_VLLM, choice, flag, number, setting, version, whole

_vllm = partial(setting, jobs=WITH_VLLM)
_also_generating = partial(setting, jobs=WITH_VLLM | {"generate"}, tunable=True)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ServingSettings:
    vllm_version: str | None = _vllm(
        None,
        version,
        "vLLM's version. Default: the installed one, else 0.24.0; under verl the measured 0.18.0.",
        describes=True,
    )
    vllm_gpu_memory_utilization: float = _also_generating(
        0.5, number(0, 1, open_low=True), "Share of each GPU that vLLM takes."
    )
    rollout_tp_size: int = _vllm(1, whole(), "GPUs that share one vLLM engine.", tunable=True)
    enforce_eager: bool = _also_generating(False, flag, "Run vLLM without CUDA graphs.")
    max_model_len: int | None = _vllm(
        None,
        whole(),
        "Longest request that vLLM must hold. Default: prompt cap plus response cap; for `serve`, "
        "the model's context.",
    )
    kv_cache_dtype: str = _vllm(
        "auto",
        choice("auto", "fp8", also={"fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}),
        "Precision of vLLM's KV cache.",
    )
