"""Memory of `vllm serve`: an engine with the GPU to itself."""

from vramplan.core import DTYPE_BYTES, Footprint, Hardware, Job
from vramplan.frameworks.vllm.settings import server_defaults
from vramplan.memory.inference import engine
from vramplan.memory.runtime import driver_reserve_mib


def footprint(job: Job, hardware: Hardware) -> Footprint:
    """`serving` is also the sampler's warm-up, which runs at full width beside the whole pool."""
    job = job.unless_given(server_defaults(job, hardware))
    # `auto` turns a float32 checkpoint into 16 bits.
    vllm = engine(job, hardware, element_bytes=DTYPE_BYTES.get(job.settings.dtype, 2))
    loaded = {
        "driver_reserve": driver_reserve_mib(hardware),
        "context": vllm.context_mib,
        "vllm_weights": vllm.weights_mib,
        "vllm_buffers": vllm.buffers_mib,
        "vllm_activations": vllm.activations_mib,
    }
    kv_cache_mib = max(0.0, vllm.kv_cache_mib)
    serving = loaded | {
        "kv_cache": kv_cache_mib,
        "cuda_graphs": vllm.graphs_mib,
        "vllm_slack": vllm.slack_mib,
    }
    return Footprint(
        terms={"startup": loaded, "serving": serving},
        admissions=vllm.admissions(vllm.context_mib + hardware.occupied_mib),
        kv_cache_mib=kv_cache_mib,
        relative_error=vllm.peak_error_mib / sum(serving.values()),
        notes=list(vllm.notes),
    )
