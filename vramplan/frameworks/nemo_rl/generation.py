"""The engine of an RL job: vLLM, SGLang or Megatron's own."""

from dataclasses import replace

import msgspec

from vramplan.core import MIB, Hardware, Job
from vramplan.core.footprint import Admission
from vramplan.frameworks.nemo_rl import layout
from vramplan.frameworks.trainer import recipe
from vramplan.memory import inference, inference_pools
from vramplan.memory.inference import EngineShare
from vramplan.memory.megatron import megatron_ranks
from vramplan.memory.parallel import layer_parameters
from vramplan.memory.runtime import CONTEXT_MIB

_MEGATRON_POOL_GIB = 10  # `buffer_size_gb` of the examples


def served_job(job: Job) -> Job:
    """The job as its engine sees it: with the context that it overrides, and its own experts."""
    settings, shape = job.settings, job.shape
    spread = max(1, settings.rollout_ep_size / settings.rollout_tp_size)
    elsewhere = round(layer_parameters(shape).routed * (1 - 1 / spread))
    shape = msgspec.structs.replace(
        shape,
        parameters=shape.parameters - elsewhere,
        max_positions=settings.max_positions or shape.max_positions,
    )
    own = {
        "max_model_len": layout.row_tokens(job),
        "quantization": "fp8" if settings.rollout_fp8 else recipe.quantization(job),
    }
    if settings.rollout_engine != "vllm":  # Their sections have no key for these.
        own |= {"kv_cache_dtype": "auto", "quantization": recipe.quantization(job)}
    if settings.rollout_engine == "megatron":
        own |= {"max_num_seqs": None, "enforce_eager": None}
    return Job(job.kind, job.model, job.framework, shape=shape, **{**job.given, **own})


def engine(job: Job, hardware: Hardware) -> EngineShare:
    settings, pool = job.settings, layout.generation_pool(job, hardware)
    share = inference.engine(served_job(job), pool)
    if settings.rollout_engine == "sglang":
        return inference_pools.with_static_share(share)
    if settings.rollout_engine == "megatron":
        own = replace(
            settings,
            train_tp_size=settings.rollout_tp_size,
            train_ep_size=settings.rollout_ep_size,
            train_cp_size=1,
            train_pp_size=1,
        )
        (rank,) = megatron_ranks(job.shape, own, pool.gpu_count, 1)
        share = replace(share, weights_mib=rank.weights / MIB)
        pool_gib = settings.kv_pool_gib or _MEGATRON_POOL_GIB
        return inference_pools.with_pool_of(share, 1024 * pool_gib)
    if settings.kv_pool_gib:
        return inference_pools.with_pool_of(share, 1024 * settings.kv_pool_gib)
    return share


def admissions(job: Job, hardware: Hardware, share: EngineShare) -> tuple[Admission, ...]:
    """The engine starts before the trainer does."""
    if job.settings.rollout_engine == "sglang":
        return (inference_pools.static_share_check(share),)
    if job.settings.rollout_engine == "megatron":
        return ()
    return share.admissions(CONTEXT_MIB + hardware.occupied_mib)
