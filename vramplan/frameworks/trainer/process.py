"""What a trainer's device shows beside its tensors: the runtime, and a vLLM that shares it."""

from vramplan.core import MIB, Hardware, Job, Terms
from vramplan.frameworks.trainer import recipe
from vramplan.memory import inference as vllm
from vramplan.memory import runtime

# Resident sizes with torch 2.13 for the CPU: the trainer, and the `trl` command that waits for it.
_TRAINER_PROCESS_MIB = 520
_TRL_COMMAND_MIB = 385
# glibc returns large blocks at once; the layers' many small ones leave holes in its heap.
_CPU_SLACK = 0.35
_FROM_LAYERS = ("activations", "layer_in_use", "inference_pass")

# Not measured: usual sizes on CUDA.
_GPU_SLACK = 0.15
_HOST_PROCESS_MIB = 2048
_DATALOADER_WORKER_MIB = 200

_LONG_LIVED = {"weights", "reference_weights", "optimizer_state", "ddp_buckets"}


def device_mib(hardware: Hardware, tensors: Terms) -> dict[str, float]:
    """The tensors' bytes as MiB, with the runtime and the allocator's slack beside them.

    Slack is what the allocator keeps of tensors that come and go, in blocks that do not fit.
    """
    terms = {name: size / MIB for name, size in tensors.items() if size}
    if hardware.is_cpu:
        return {
            "runtime": _TRAINER_PROCESS_MIB,
            "trl_command": _TRL_COMMAND_MIB,
            **terms,
            "allocator_slack": _CPU_SLACK * sum(terms.get(name, 0) for name in _FROM_LAYERS),
        }
    passing_mib = sum(size for name, size in terms.items() if name not in _LONG_LIVED)
    return {
        "driver_reserve": runtime.driver_reserve_mib(hardware),
        "context": runtime.process_mib(communicates=hardware.gpu_count > 1),
        **terms,
        "allocator_slack": _GPU_SLACK * passing_mib,
    }


def host_mib(job: Job, hardware: Hardware, process_bytes: float) -> float:
    """One node's RAM, given the bytes of tensors that each GPU's process keeps there."""
    workers_mib = (job.settings.dataloader_num_workers or 0) * _DATALOADER_WORKER_MIB
    return hardware.gpus_per_node * (_HOST_PROCESS_MIB + workers_mib + process_bytes / MIB)


def colocated_engine(job: Job, hardware: Hardware) -> vllm.EngineShare:
    """The trainer's vLLM. Adapters are merged before they are sent, so it serves none."""
    request_tokens = job.settings.max_model_len or recipe.sequence_tokens(job)
    job = job.replace(max_model_len=request_tokens, quantization=recipe.quantization(job))
    return vllm.engine(job, hardware)


def asleep_mib(engine: vllm.EngineShare) -> dict[str, float]:
    return {"vllm_buffers": engine.buffers_mib, "cuda_graphs": engine.graphs_mib}


def idle_mib(engine: vllm.EngineShare) -> dict[str, float]:
    """What an engine holds that is awake, and not generating."""
    held = {"vllm_weights": engine.weights_mib, "kv_cache": max(0.0, engine.kv_cache_mib)}
    return held | asleep_mib(engine)


def generating_mib(engine: vllm.EngineShare) -> dict[str, float]:
    return idle_mib(engine) | {"vllm_activations": engine.activations_mib}
