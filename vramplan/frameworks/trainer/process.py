"""What a trainer's device shows beside its tensors: the runtime, and a vLLM that shares it."""

from vramplan.core import MIB, Hardware, Job, Terms
from vramplan.core.footprint import Stages
from vramplan.frameworks.trainer import recipe
from vramplan.memory import cache, runtime
from vramplan.memory import inference as vllm
from vramplan.memory.passes import Head, Trainer

# Resident sizes with torch 2.13 for the CPU: the trainer, and the `trl` command that waits for it.
_TRAINER_PROCESS_MIB = 520
_TRL_COMMAND_MIB = 385
# glibc returns large blocks at once; the layers' many small ones leave holes in its heap.
_CPU_SLACK = 0.35
_FROM_LAYERS = ("activations", "layer_in_use", "inference_pass")

# Not measured: usual sizes.
_HOST_PROCESS_MIB = 2048
_DATALOADER_WORKER_MIB = 200


def device_stages(
    job: Job, hardware: Hardware, trainer: Trainer, head: Head, tensors: Stages
) -> Stages:
    """Each stage's tensors as MiB, with the runtime and the allocator's cache beside them."""
    if hardware.is_cpu:
        return {name: device_mib(hardware, terms) for name, terms in tensors.items()}
    added = {
        "training": cache.split(trainer, head, recipe.training_tokens(job)),
        "optimizer_step": cache.left_by(tensors["training"]),
    }
    return {name: device_mib(hardware, terms, added.get(name)) for name, terms in tensors.items()}


def possible_mib(job: Job, hardware: Hardware, trainer: Trainer, head: Head) -> Stages:
    if hardware.is_cpu or not recipe.lengths_may_vary(job):
        return {}
    outgrown = cache.outgrown(trainer, head, recipe.training_tokens(job))
    in_mib = {name: size / MIB for name, size in outgrown.items()}
    return dict.fromkeys(("training", "optimizer_step"), in_mib)


def device_mib(hardware: Hardware, tensors: Terms, cached: Terms | None = None) -> Terms:
    """The tensors' bytes as MiB, with the runtime and the allocator's slack beside them."""
    if not hardware.is_cpu:
        tensors = tensors | cache.slack(tensors) | (cached or {})
    terms = {name: size / MIB for name, size in tensors.items() if size}
    if hardware.is_cpu:
        return {
            "runtime": _TRAINER_PROCESS_MIB,
            "trl_command": _TRL_COMMAND_MIB,
            **terms,
            "allocator_slack": _CPU_SLACK * sum(terms.get(name, 0) for name in _FROM_LAYERS),
        }
    return runtime.trainer_mib(hardware) | terms


def host_mib(job: Job, hardware: Hardware, process_bytes: float) -> float:
    """One node's RAM, given the bytes of tensors that each GPU's process keeps there."""
    workers_mib = (job.settings.dataloader_num_workers or 0) * _DATALOADER_WORKER_MIB
    return hardware.gpus_per_node * (_HOST_PROCESS_MIB + workers_mib + process_bytes / MIB)


def colocated_engine(job: Job, hardware: Hardware) -> vllm.EngineShare:
    """The trainer's vLLM. Adapters are merged before they are sent, so it serves none."""
    job = job.replace(
        max_model_len=recipe.request_tokens(job), quantization=recipe.quantization(job)
    )
    return vllm.engine(job, hardware)


def asleep_mib(engine: vllm.EngineShare) -> dict[str, float]:
    return {"vllm_buffers": engine.buffers_mib, "cuda_graphs": engine.graphs_mib}


def idle_mib(engine: vllm.EngineShare) -> dict[str, float]:
    """What an engine holds that is awake, and not generating."""
    held = {"vllm_weights": engine.weights_mib, "kv_cache": max(0.0, engine.kv_cache_mib)}
    return held | asleep_mib(engine)


def generating_mib(engine: vllm.EngineShare) -> dict[str, float]:
    return idle_mib(engine) | {"vllm_activations": engine.activations_mib}
