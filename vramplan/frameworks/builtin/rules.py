"""What the built-in engines refuse, whatever the memory."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job
from vramplan.frameworks.builtin import engines, with_vllm


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    if engines.uses_vllm(job):
        yield from _of_vllm(job, hardware)
        return
    if job.settings.json_schema:
        yield "Only vLLM follows a JSON schema: `pip install vllm`, and give --engine vllm."
    asked, stored = job.settings.quantization, job.shape.quantization
    if asked in ("fp8", "int4") and asked != stored:
        yield (
            f"The built-in engine quantises only to nf4 and int8 as it loads. For {asked}, give a "
            "checkpoint that is stored so."
        )


def _of_vllm(job: Job, hardware: Hardware) -> Iterator[str]:
    server, size = with_vllm.as_server(job), job.settings.devices_per_replica
    if size > (1 if hardware.is_cpu else hardware.gpus_per_node):
        yield f"devices_per_replica={size} needs as many GPUs in one node. Lower it."
    replica = hardware.replace(gpu_count=size, nodes=None, devices=())
    for problem in server.tool.rules.problems(server, replica):
        yield problem.replace("rollout_tp_size", "devices_per_replica")
    if job.settings.quantization not in (None, job.shape.quantization):
        yield "vLLM takes the checkpoint as it is stored. Drop quantization, or --engine vllm."
    if obstacle := engines.adapter_obstacle(job.settings.adapter):
        yield f"vLLM cannot run this: {obstacle}. Use --engine builtin."
