"""Whether a framework would start a job at all."""

from vramplan.core import Hardware, Job
from vramplan.core.carriage import precision_problem


def problems(job: Job, hardware: Hardware) -> list[str]:
    """Every rule that these settings break, whatever the memory."""
    of_card = precision_problem(job, hardware)
    return [*job.tool.rules.problems(job, hardware), *filter(None, [of_card])]
