"""Memory of one worker of the built-in engines, from the sizes that they really allocate.

On the CPU the figure is the process's resident memory, so it includes Python, torch and the
checkpoint's pages. On a GPU it is what the driver reports for the fullest device of a replica.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from vramplan.core import DTYPE_BYTES, MIB, Hardware, Job
from vramplan.core.footprint import Admission, Footprint, Terms
from vramplan.frameworks.builtin import layout, with_vllm
from vramplan.frameworks.builtin.coverage import takes_the_packed_path
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.frameworks.builtin.passes import Passes, is_reward_model
from vramplan.memory import runtime, weights

# Measured with torch 2.13 (CPU build) and transformers 5.27, in a worker process.
CPU_RUNTIME_MIB = 410
# What a CUDA build loads on top, even where it computes on the CPU. Measured with torch 2.11.
_CUDA_BUILD_MIB = 400
# torch imports Triton wherever it is installed, as it is with a CUDA build. Measured with 3.7.
_TRITON_MIB = 65
# Freed blocks that torch keeps, with expandable segments, as a share of a pass. Not measured.
GPU_SLACK = 0.3
# Measured: glibc's heap keeps holes where activations were. Tensors over 32 MiB bypass it.
CPU_ACTIVATION_SLACK = 2.5
CPU_OTHER_SLACK = 0.5
CPU_MOST_SLACK_MIB = 96

_TOKENIZER_BYTES_PER_ENTRY = 800  # a fast tokenizer, resident in a worker


def dtype_bytes(job: Job, hardware: Hardware) -> int:
    return DTYPE_BYTES.get(job.settings.dtype, 4 if hardware.is_cpu else 2)


def weight_bytes(job: Job, hardware: Hardware) -> float:
    """The weights on a replica's fullest device: its layers, and the embedding or the head."""
    shape, element_bytes = job.shape, dtype_bytes(job, hardware)
    quantization = job.settings.quantization or shape.quantization
    all_bytes = weights.stored_bytes(shape, quantization, element_bytes)
    layer_bytes = all_bytes - shape.embedding_parameters * element_bytes
    ends_are_apart = job.settings.devices_per_replica > 1 and not shape.tied_embeddings
    lacks_head = is_reward_model(job) and not shape.tied_embeddings
    ends = shape.embedding_parameters / (2 if ends_are_apart or lacks_head else 1)
    return layer_bytes * _layer_share(job) + ends * element_bytes


def footprint(job: Job, hardware: Hardware) -> Footprint:
    if uses_vllm(job):
        return with_vllm.footprint(job, hardware)
    is_packed = takes_the_packed_path(job)
    passes = Passes(job, hardware.is_cpu, dtype_bytes(job, hardware))
    resident = {"runtime": _runtime_mib(hardware) * MIB, "weights": weight_bytes(job, hardware)}
    kv_bytes = _kv_tokens(job, is_packed) * passes.kv_token_bytes * _layer_share(job)

    stages = {"load": resident | _loading(job, hardware)}
    if hardware.is_cpu and job.kind == "generate":
        resident["runtime"] += job.shape.vocab_size * _TOKENIZER_BYTES_PER_ENTRY
    for stage, terms in passes.stages(is_packed).items():
        slack = {"allocator slack": _slack_bytes(terms, hardware)}
        stages[stage] = resident | {"kv cache": kv_bytes} | terms | slack
    return Footprint(
        terms={
            stage: {name: size / MIB for name, size in terms.items()}
            for stage, terms in stages.items()
        },
        admissions=_admissions(job, hardware),
        kv_cache_mib=kv_bytes / MIB if job.kind == "generate" else None,
        relative_error=(0.025 if hardware.is_cpu else 0.04) if is_packed else 0.12,
        notes=_notes(job, is_packed),
    )


def _layer_share(job: Job) -> float:
    layers = job.shape.layers
    return -(-layers // job.settings.devices_per_replica) / layers


def _runtime_mib(hardware: Hardware) -> float:
    if hardware.is_cpu:
        return CPU_RUNTIME_MIB + _gpu_libraries_mib()
    return runtime.process_mib(communicates=False) + runtime.driver_reserve_mib(hardware)


@cache
def _gpu_libraries_mib() -> int:
    """What a CPU worker loads for GPUs, found without importing it."""
    spec = find_spec("torch")
    origin = spec.origin if spec else None
    if origin is not None and (Path(origin).parent / "lib" / "libtorch_cuda.so").exists():
        return _CUDA_BUILD_MIB
    return _TRITON_MIB if find_spec("triton") else 0


def _slack_bytes(terms: Terms, hardware: Hardware) -> float:
    if not hardware.is_cpu:
        return GPU_SLACK * sum(terms.values())
    activations = terms.get("activations", 0)
    others = sum(terms.values()) - activations
    holes = CPU_ACTIVATION_SLACK * activations + CPU_OTHER_SLACK * others
    return min(holes, CPU_MOST_SLACK_MIB * MIB)


def _loading(job: Job, hardware: Hardware) -> dict[str, float]:
    shape, stored_bytes = job.shape, DTYPE_BYTES[job.shape.dtype]
    if not hardware.is_cpu:
        return {"tensor in transit": shape.largest_tensor_parameters * stored_bytes}
    # The file is mapped. Weights that need no conversion stay there, and count only once.
    is_converted = stored_bytes != dtype_bytes(job, hardware)
    return {"checkpoint pages": shape.parameters * stored_bytes if is_converted else 0}


def _kv_tokens(job: Job, is_packed: bool) -> int:
    settings = job.settings
    if job.kind != "generate":
        return layout.context_cache_tokens(job) if is_packed else 0
    if is_packed:
        return layout.cache_layout(settings).tokens
    length = layout.longest_prompt_tokens(settings) + layout.response_tokens(settings)
    return settings.max_num_seqs * length


def _admissions(job: Job, hardware: Hardware) -> tuple[Admission, ...]:
    wanted = job.settings.devices_per_replica
    available = 1 if hardware.is_cpu else hardware.gpus_per_node
    if wanted <= available:
        return ()
    message = f"devices_per_replica={wanted} needs as many GPUs in one node. Lower it."
    each_mib = hardware.limit_mib
    return (Admission("load", wanted * each_mib, available * each_mib, message),)


def _notes(job: Job, is_packed: bool) -> list[str]:
    notes = []
    if not is_packed:
        notes.append(
            f"The attention of {job.shape.model_type} is not covered: the job runs through plain "
            "transformers, which is slower and needs more memory."
        )
    if job.kind == "generate" and job.settings.longest_prompt_length is None:
        tokens = layout.longest_prompt_tokens(job.settings)
        notes.append(f"Planned for prompts of up to {tokens:,} tokens; --data measures them.")
    if job.kind == "score" and job.settings.longest_length is None:
        tokens = layout.longest_sequence_tokens(job)
        notes.append(f"Planned for rows of up to {tokens:,} tokens; --data measures them.")
    return notes
