"""Memory of one worker of the built-in engines, from the sizes that they really allocate.

On the CPU the figure is the process's resident memory, so it includes Python, torch and the
checkpoint's pages. On a GPU it is what the driver reports for the fullest device of a replica.
"""

from vramplan.core.footprint import Admission, Footprint
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.settings import DTYPE_BYTES
from vramplan.core.units import MIB
from vramplan.predictor.terms import builtin_layout as layout
from vramplan.predictor.terms.builtin_passes import Passes

# Measured with torch 2.13 (CPU build) and transformers 5.27, after a first forward pass.
CPU_RUNTIME_MIB = 420
# The CUDA context, the kernels that get loaded, and cuBLAS's workspace.
GPU_RUNTIME_MIB = 750
# Freed blocks that the allocator keeps, as a share of what a pass holds at its peak.
CPU_SLACK = 0.5
GPU_SLACK = 0.3

# With their scales.
_QUANTISED_BYTES = {"fp8": 1.0, "int8": 1.0, "int4": 0.54, "nf4": 0.5625}
_TOKENIZER_BYTES_PER_ENTRY = 1100


def dtype_bytes(job: Job, hardware: Hardware) -> int:
    return DTYPE_BYTES.get(job.settings.dtype, 4 if hardware.is_cpu else 2)


def weight_bytes(job: Job, hardware: Hardware) -> float:
    """On the fullest device of a replica: its layers, and the embedding or the head."""
    shape, element_bytes = job.shape, dtype_bytes(job, hardware)
    quantization = job.settings.quantization or shape.quantization
    layers = shape.parameters - shape.embedding_parameters
    layer_bytes = layers * _QUANTISED_BYTES.get(quantization, element_bytes)
    ends_are_apart = job.settings.devices_per_replica > 1 and not shape.tied_embeddings
    ends = shape.embedding_parameters / (2 if ends_are_apart else 1)
    return layer_bytes * _layer_share(job) + ends * element_bytes


def footprint(job: Job, hardware: Hardware) -> Footprint:
    is_packed = job.shape.model_type in layout.PACKED_MODEL_TYPES
    chunks = layout.CPU_CHUNKS if hardware.is_cpu else layout.GPU_CHUNKS
    passes = Passes(job, chunks, dtype_bytes(job, hardware))
    resident = _runtime(job, hardware) | {"weights": weight_bytes(job, hardware)}
    kv_bytes = _kv_tokens(job, is_packed) * passes.kv_token_bytes * _layer_share(job)
    slack = CPU_SLACK if hardware.is_cpu else GPU_SLACK

    stages = {"load": resident | _loading(job, hardware)}
    for stage, terms in passes.stages(is_packed).items():
        stages[stage] = resident | {"kv cache": kv_bytes} | terms
        stages[stage]["allocator slack"] = slack * sum(terms.values())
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


def _runtime(job: Job, hardware: Hardware) -> dict[str, float]:
    if not hardware.is_cpu:
        driver_reserve_mib = hardware.card.total_mib - hardware.card.usable_mib
        return {"runtime": (GPU_RUNTIME_MIB + driver_reserve_mib) * MIB}
    decodes_text = job.kind == "generate"
    tokenizer_bytes = decodes_text * job.shape.vocab_size * _TOKENIZER_BYTES_PER_ENTRY
    return {"runtime": CPU_RUNTIME_MIB * MIB + tokenizer_bytes}


def _loading(job: Job, hardware: Hardware) -> dict[str, float]:
    shape, stored_bytes = job.shape, DTYPE_BYTES[job.shape.dtype]
    if not hardware.is_cpu:
        return {"tensor in transit": shape.largest_tensor_parameters * stored_bytes}
    # The file is mapped. Weights that need no conversion stay there, and count only once.
    is_converted = stored_bytes != dtype_bytes(job, hardware)
    return {"checkpoint pages": is_converted * shape.parameters * stored_bytes}


def _kv_tokens(job: Job, is_packed: bool) -> int:
    settings = job.settings
    if job.kind == "precompute":
        return is_packed * layout.precompute_cache_tokens(settings)
    if is_packed:
        return layout.cache_layout(settings).tokens
    length = layout.longest_prompt_tokens(settings) + settings.max_response_length
    return settings.max_num_seqs * length


def _admissions(job: Job, hardware: Hardware) -> tuple[Admission, ...]:
    wanted = job.settings.devices_per_replica
    available = 1 if hardware.is_cpu else hardware.gpus_per_node
    if wanted <= available:
        return ()
    message = f"devices_per_replica={wanted} needs as many GPUs in one node. Lower it."
    return (
        Admission("load", wanted * hardware.limit_mib, available * hardware.limit_mib, message),
    )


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
    return notes
