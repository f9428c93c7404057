"""From a trainer's tensors to what its device shows: the runtime's own memory, and the host's."""

from vramplan.core.errors import CannotJudgeError
from vramplan.core.footprint import Footprint
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.units import MIB
from vramplan.predictor.terms.trl_passes import Trainer
from vramplan.predictor.terms.trl_state import Terms


def refuse_unmodelled(job: Job) -> None:
    if job.settings.sequence_parallel_size > 1:
        raise CannotJudgeError(f"Sequence parallelism is not modelled for {job.framework}.")


def as_footprint(
    job: Job, hardware: Hardware, trainer: Trainer, stages: dict[str, Terms], host_bytes: float
) -> Footprint:
    terms = {
        stage: {name: size / MIB for name, size in tensors.items() if size} | {"runtime": 900.0}
        for stage, tensors in stages.items()
    }
    return Footprint(terms, host_mib=host_bytes / MIB * hardware.gpus_per_node)
