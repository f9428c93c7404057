"""What verl makes of a checkpoint that is quantised, or that reads more than text."""

from vramplan.core import CannotJudgeError, Job

_NOTES = {
    "mxfp4": "transformers cannot train mxfp4, so this is the need of a copy converted to bf16, as "
    "in verl's own example. Save one with Mxfp4Config(dequantize=True), and give verl that.",
    "fp8": "Only vLLM keeps the checkpoint's fp8: verl casts the trainer's weights to its dtype.",
}


def as_served(job: Job) -> Job:
    """The job as its vLLM engine sees it."""
    own = job.shape.quantization
    if own != "none" and own not in _NOTES:
        raise CannotJudgeError(
            f"{job.model} is quantised to {own}, and verl's FSDP engine has no path for integer "
            "weights. Give the unquantised model; quantization=fp8 shrinks its rollouts."
        )
    is_converted = own == "mxfp4" and job.settings.quantization != "fp8"
    return job.replace(quantization="none") if is_converted else job


def notes(job: Job) -> list[str]:
    found = [_NOTES[job.shape.quantization]] if job.shape.quantization in _NOTES else []
    if job.shape.tower_parameters:
        found.append(
            "The vision or audio encoder's weights are counted, but not its activations, and image "
            "tokens only as far as mean_prompt_length and max_prompt_length include them."
        )
    return found
