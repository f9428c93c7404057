"""Memory of `vllm serve`: an engine with the GPU to itself."""

from vramplan.core import DTYPE_BYTES, Footprint, Hardware, Job
from vramplan.memory.inference import engine
from vramplan.memory.runtime import CONTEXT_MIB, driver_reserve_mib

# The budget fixes the peak, so only the context and the graphs are in doubt.
_SERVING_ERROR_MIB = 300


def footprint(job: Job, hardware: Hardware) -> Footprint:
    settings, shape = job.settings, job.shape
    # `auto` turns a float32 checkpoint into 16 bits.
    element_bytes = DTYPE_BYTES.get(settings.dtype, 2)
    vllm = engine(job, hardware, element_bytes=element_bytes)
    loaded = {
        "driver_reserve": driver_reserve_mib(hardware),
        "context": CONTEXT_MIB,
        "vllm_weights": vllm.weights_mib,
        "vllm_buffers": vllm.buffers_mib,
        "vllm_activations": vllm.activations_mib,
    }
    kv_cache_mib = max(0.0, vllm.kv_cache_mib)
    serving = loaded | {"kv_cache": kv_cache_mib, "cuda_graphs": vllm.graphs_mib}
    notes = []
    if shape.attention_layers < shape.layers:
        notes.append("The state of layers without attention comes out of the KV pool, uncounted.")
    return Footprint(
        terms={"startup": loaded, "serving": serving},
        admissions=vllm.admissions(CONTEXT_MIB + hardware.occupied_mib),
        kv_cache_mib=kv_cache_mib,
        relative_error=_SERVING_ERROR_MIB / sum(serving.values()),
        notes=notes,
    )
