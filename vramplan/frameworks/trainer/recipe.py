"""What TRL, LLaMA-Factory and NeMo RL make of a job's settings."""

from vramplan.core import Hardware, Job
from vramplan.core.units import round_up

_HOPPER_PADDING_TOKENS = 128
"""TRL pads to multiples of this on the GPUs where SDPA runs on cuDNN."""


def quantization(job: Job) -> str:
    """How frozen weights are stored. An fp8 or mxfp4 checkpoint trains only once expanded."""
    stored = job.settings.quantization or job.shape.quantization
    return "none" if stored in ("fp8", "mxfp4") else stored


def mixed_precision(job: Job, hardware: Hardware) -> str | None:
    """`bf16`, `fp16`, or None where the model computes in the type of its weights."""
    settings = job.settings
    if settings.bf16:
        return "bf16"
    if settings.fp16:
        return "fp16"
    if settings.bf16 is False:
        return None
    return "bf16" if hardware.card.bf16 or hardware.is_cpu else "fp16"


def needs_reference(job: Job) -> bool:
    """Whether a reference policy is consulted in every training step."""
    settings = job.settings
    if job.kind == "grpo":
        return settings.use_kl_reference
    is_scored = settings.precompute_ref_log_probs or settings.ref_logps_given
    return job.kind == "dpo" and not is_scored and settings.pref_loss not in ("orpo", "simpo")


def colocates_vllm(job: Job) -> bool:
    """Whether vLLM generates on the trainer's GPUs, as it does where there is no choice."""
    is_asked = job.settings.use_vllm and job.settings.vllm_mode == "colocate"
    return job.kind == "grpo" and (is_asked or not job.applies("use_vllm"))


def prompt_tokens(job: Job) -> int:
    """GRPO's longest prompt. TRL never cuts one, so a measured length wins over the cap."""
    return job.settings.longest_prompt_length or job.settings.max_prompt_length


def sequence_tokens(job: Job) -> int:
    """The longest row of a training batch."""
    settings = job.settings
    if settings.packing:
        return settings.max_length
    if job.kind != "grpo":
        longest = settings.longest_length or settings.max_length
        padded = round_up(min(settings.max_length, longest), settings.pad_to_multiple_of or 1)
        return max(padded, min(settings.max_length, round_up(longest, _HOPPER_PADDING_TOKENS)))
    if job.tool.cuts_prompts:
        return settings.max_model_len or settings.max_prompt_length + settings.max_response_length
    return prompt_tokens(job) + settings.max_response_length


def request_tokens(job: Job) -> int:
    """The longest request that GRPO's vLLM must hold."""
    return job.settings.max_model_len or sequence_tokens(job)


def lengths_may_vary(job: Job) -> bool:
    """Whether passes may differ in size, as they do unless the rows are packed or all full."""
    settings = job.settings
    is_full = job.kind != "grpo" and (settings.mean_length or 0) >= settings.max_length
    return not (settings.packing or settings.train_mb_tokens or is_full)


def example_rows(job: Job) -> int:
    """A pair is two rows."""
    return 2 if job.kind in ("dpo", "rm") else 1


def pass_tokens(job: Job, examples: int) -> int:
    """The tokens of a pass over that many examples."""
    return examples * example_rows(job) * sequence_tokens(job)


def training_tokens(job: Job) -> int:
    return job.settings.train_mb_tokens or pass_tokens(job, job.settings.actor_micro_batch)


def model_notes(job: Job) -> list[str]:
    """What of the model is only roughly counted."""
    shape = job.shape
    notes = {
        "Layers without attention are counted as if they had it.": shape.state,
        "The data is taken to be text: images and audio would add tokens and their encoder's "
        "activations.": shape.tower_parameters,
        f"The {shape.quantization} checkpoint is counted as expanded: load it dequantised.": (
            shape.quantization != "none" and quantization(job) == "none"
        ),
    }
    return [note for note, applies in notes.items() if applies]
