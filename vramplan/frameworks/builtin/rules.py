"""What the built-in engines refuse, whatever the memory."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    asked, stored = job.settings.quantization, job.shape.quantization
    if asked in ("fp8", "int4") and asked != stored:
        yield (
            f"The built-in engine quantises only to nf4 and int8 as it loads. For {asked}, give a "
            "checkpoint that is stored so."
        )
