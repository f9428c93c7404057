"""What TRL and NeMo RL make of a job's settings, and the combinations that they refuse."""

from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.trainer_batch import batch_problems

_PEFT_RANK = 16
_REACH_EXPERTS = {"all-linear", "gate_proj", "up_proj", "down_proj"}
_HOPPER_PADDING_TOKENS = 128
"""TRL pads to multiples of this on the GPUs where SDPA runs on cuDNN."""


def lora_rank(job: Job) -> int:
    settings = job.settings
    if settings.use_peft is None:
        return settings.lora_rank
    return (settings.lora_rank or _PEFT_RANK) if settings.use_peft else 0


def adapts_experts(job: Job) -> bool:
    """Whether PEFT puts adapters on a mixture's experts, which are not linear modules."""
    targets = job.settings.lora_target_modules or ["all-linear"]
    is_asked = lora_rank(job) > 0 and not _REACH_EXPERTS.isdisjoint(targets)
    return job.framework == "trl" and is_asked and job.shape.experts > 0


def quantization(job: Job) -> str:
    """How frozen weights are stored. TRL expands an fp8 checkpoint as it loads."""
    settings = job.settings
    if settings.load_in_4bit or settings.load_in_8bit:
        return "nf4" if settings.load_in_4bit else "int8"
    stored = settings.quantization or job.shape.quantization
    return "none" if stored == "fp8" else stored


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
        return settings.use_kl_reference if settings.beta is None else settings.beta > 0
    return job.kind == "dpo" and not (settings.precompute_ref_log_probs or settings.ref_logps_given)


def colocates_vllm(job: Job) -> bool:
    settings = job.settings
    asked = job.framework == "nemo-rl" or (settings.use_vllm and settings.vllm_mode == "colocate")
    return job.kind == "grpo" and asked


def prompt_tokens(job: Job) -> int:
    """GRPO's longest prompt. TRL never cuts one, so a measured length wins over the cap."""
    return job.settings.longest_prompt_length or job.settings.max_prompt_length


def sequence_tokens(job: Job) -> int:
    """The longest row of a training batch."""
    settings = job.settings
    if job.kind != "grpo":
        longest = settings.longest_length or settings.max_length
        padded = -(-longest // _HOPPER_PADDING_TOKENS) * _HOPPER_PADDING_TOKENS
        return min(settings.max_length, padded)
    if job.framework == "nemo-rl":
        return settings.max_model_len or settings.max_prompt_length + settings.max_response_length
    return prompt_tokens(job) + settings.max_response_length


def pass_tokens(job: Job, examples: int) -> int:
    """A pair is two rows."""
    return examples * (2 if job.kind in ("dpo", "rm") else 1) * sequence_tokens(job)


def trainer_problems(job: Job, hardware: Hardware) -> list[str]:
    """Every rule of TRL or NeMo RL that this job breaks on this hardware."""
    own = _trl_rules if job.framework == "trl" else _nemo_rules
    rules = _shared_rules(job, hardware) + own(job, hardware)
    return batch_problems(job, hardware) + [message for is_broken, message in rules if is_broken]


def _shared_rules(job: Job, hardware: Hardware) -> list[tuple[object, str]]:
    settings = job.settings
    tensor_parallel, has_engine = settings.rollout_tp_size, colocates_vllm(job)
    heads, kv_heads = job.shape.attention_heads, job.shape.kv_heads
    splits_kv_heads = kv_heads % tensor_parallel == 0 or tensor_parallel % kv_heads == 0
    splits = hardware.gpu_count % tensor_parallel == heads % tensor_parallel == 0
    positions = job.shape.max_positions
    request_tokens = settings.max_model_len or sequence_tokens(job)
    return [
        (settings.bf16 and settings.fp16, "bf16 and fp16 are both on. Keep one."),
        (
            settings.bf16 and not (hardware.card.bf16 or hardware.is_cpu),
            f"The {hardware.card.name} has no bf16. Set bf16=false and fp16=true.",
        ),
        (has_engine and hardware.is_cpu, "A colocated vLLM needs GPUs. Give --gpu."),
        (
            has_engine and not (splits and splits_kv_heads),
            f"vLLM's tensor parallel size {tensor_parallel} must divide the {hardware.gpu_count} "
            f"GPUs and the model's {heads} attention heads, and divide or be a multiple of its "
            f"{kv_heads} KV heads.",
        ),
        (
            has_engine and positions and request_tokens > positions,
            f"vLLM refuses a length of {request_tokens}: the model has {positions} "
            "positions. Lower it.",
        ),
    ]


def _trl_rules(job: Job, hardware: Hardware) -> list[tuple[object, str]]:
    settings = job.settings
    strategy, stored = settings.strategy, quantization(job)
    is_fsdp, has_engine = strategy.startswith("fsdp"), colocates_vllm(job)
    return [
        (
            stored != "none" and not lora_rank(job),
            "Quantised weights cannot be trained. Add an adapter (lora_rank) or load them plain.",
        ),
        (
            adapts_experts(job) and job.given.get("lora_dropout"),
            "PEFT's adapters on experts take no dropout. Set lora_dropout=0.",
        ),
        (settings.load_in_4bit and settings.load_in_8bit, "Load in 4 bits or in 8, not both."),
        (
            stored == "int8" and has_engine,
            "TRL cannot send 8-bit weights to vLLM. Use 4 bits, or none.",
        ),
        (
            is_fsdp and hardware.gpu_count == 1,
            "FSDP needs more than one GPU. Set strategy=ddp, or add GPUs.",
        ),
        (hardware.is_cpu and strategy != "ddp", f"{strategy} needs GPUs. Set strategy=ddp."),
        (
            settings.parameter_offload and not (is_fsdp or strategy == "zero3"),
            "Only FSDP and ZeRO-3 offload parameters. Set strategy=fsdp2 or zero3.",
        ),
        (
            settings.optimizer_offload
            and not (strategy.startswith("zero") or (is_fsdp and settings.parameter_offload)),
            "Only ZeRO offloads the optimizer alone. Set strategy=zero2, or offload FSDP's "
            "parameters too.",
        ),
        (
            settings.activation_offload and (job.kind == "grpo" or hardware.is_cpu),
            "TRL offloads activations only from a GPU, and not for GRPO. Turn it off.",
        ),
        (
            is_fsdp and lora_rank(job) and stored == "none" and settings.precompute_ref_log_probs,
            "Under FSDP with an adapter, TRL's precompute runs before the model is on the GPU. "
            "Use `vramplan run precompute`, or turn precompute_ref_log_probs off.",
        ),
        (
            mixed_precision(job, hardware) == "fp16"
            and settings.dtype == "float16"
            and strategy == "ddp"
            and not lora_rank(job),
            "fp16 training cannot unscale the gradients of fp16 weights. Set dtype=float32.",
        ),
        (
            settings.generation_batch_size and settings.steps_per_generation,
            "Give generation_batch_size or steps_per_generation, not both.",
        ),
        (
            has_engine and 0 < (settings.max_model_len or 0) <= settings.max_response_length,
            f"vllm_max_model_length ({settings.max_model_len}) leaves no room for a prompt beside "
            f"a completion of {settings.max_response_length} tokens. Raise it.",
        ),
    ]


def _nemo_rules(job: Job, hardware: Hardware) -> list[tuple[object, str]]:
    settings = job.settings
    budgets = (settings.train_mb_tokens, settings.logprob_mb_tokens)
    return [
        (hardware.is_cpu, "NeMo RL needs GPUs. Give --gpu."),
        (
            not settings.strategy.startswith("fsdp"),
            f"NeMo RL's DTensor back end always shards with FSDP2, not {settings.strategy}.",
        ),
        (quantization(job) != "none", "NeMo RL has no QLoRA. Use --for trl, or plain weights."),
        (
            settings.parameter_offload and hardware.gpu_count == 1,
            "NeMo RL refuses cpu_offload on one GPU. Turn it off, or add GPUs.",
        ),
        (
            settings.activation_offload
            or (settings.optimizer_offload and not settings.parameter_offload),
            "NeMo RL's only offload is cpu_offload (parameter_offload), which takes the "
            "optimizer along.",
        ),
        (
            job.kind == "grpo" and not settings.free_cache_engine,
            "NeMo RL always puts a colocated vLLM to sleep. Leave free_cache_engine on.",
        ),
        (
            any(budget and budget < sequence_tokens(job) for budget in budgets),
            f"A packing budget is below the longest sequence, {sequence_tokens(job)} tokens. "
            "Raise it.",
        ),
    ]
