"""Whether a framework would start a job at all."""

from vramplan.core.carriage import precision_problem
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job


def problems(job: Job, hardware: Hardware) -> list[str]:
    """Every rule that these settings break, whatever the memory."""
    of_card = precision_problem(job, hardware)
    return [*job.tool.rules.problems(job, hardware), *filter(None, [of_card])]
