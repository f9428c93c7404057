"""A vLLM engine that shares the trainer's GPUs, as TRL and NeMo RL run it."""

from vramplan.core import Hardware, Job
from vramplan.frameworks.trainer import recipe
from vramplan.memory import inference as vllm


def colocated_engine(job: Job, hardware: Hardware) -> vllm.EngineShare:
    """Adapters are merged before they are sent, so the engine serves none."""
    settings = job.settings
    request_tokens = settings.max_model_len or recipe.sequence_tokens(job)
    job = job.replace(max_model_len=request_tokens, quantization=recipe.quantization(job))
    return vllm.engine(job, hardware)


def asleep_mib(engine: vllm.EngineShare) -> dict[str, float]:
    return {"vllm_buffers": engine.buffers_mib, "cuda_graphs": engine.graphs_mib}


def idle_mib(engine: vllm.EngineShare) -> dict[str, float]:
    """Awake, and not generating."""
    held = {"vllm_weights": engine.weights_mib, "kv_cache": max(0.0, engine.kv_cache_mib)}
    return held | asleep_mib(engine)


def generating_mib(engine: vllm.EngineShare) -> dict[str, float]:
    return idle_mib(engine) | {"vllm_activations": engine.activations_mib}
