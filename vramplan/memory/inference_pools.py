"""Engines whose KV pool is not what vLLM's profiling leaves of a budget.

Their weights, passes and graphs are taken to be as large as vLLM's.
"""

from dataclasses import replace

from vramplan.core import format_mib
from vramplan.core.footprint import Admission
from vramplan.memory.inference import EngineShare


def with_static_share(engine: EngineShare) -> EngineShare:
    """SGLang: `mem_fraction_static` pays for the weights and the pool, and all else is on top."""
    return replace(engine, kv_cache_mib=engine.budget_mib - engine.weights_mib)


def static_share_check(engine: EngineShare) -> Admission:
    """SGLang starts with any pool above zero, but serves no request that is longer than it."""
    return Admission(
        "startup",
        engine.request_mib,
        engine.kv_cache_mib,
        f"SGLang's pool is too small: one request of {engine.request_tokens:,} tokens needs "
        f"{format_mib(engine.request_mib)}, and the weights leave "
        f"{format_mib(max(0, engine.kv_cache_mib))}. Raise vllm_gpu_memory_utilization "
        "(mem_fraction_static) or rollout_tp_size.",
        error_mib=engine.pool_error_mib,
        is_kv_pool=True,
    )


def with_pool_of(engine: EngineShare, pool_mib: float) -> EngineShare:
    """A pool whose size is given outright."""
    return replace(engine, kv_cache_mib=pool_mib, pool_error_mib=0)
