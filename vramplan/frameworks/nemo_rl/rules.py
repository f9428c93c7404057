"""The combinations of settings that NeMo RL refuses, at launch or once a step runs."""

from collections.abc import Iterator

from vramplan.core import Hardware, Job, spelling
from vramplan.core.settings.declare import RL
from vramplan.frameworks.nemo_rl import generation, layout
from vramplan.frameworks.nemo_rl.settings import LAYOUT_KEYS, PARTNER_KEYS, SKIP_BATCH_CHECK, Parts
from vramplan.frameworks.nemo_rl.worker import ModelRole, partner_role, policy_role
from vramplan.frameworks.trainer.recipe import prompt_tokens, quantization
from vramplan.memory import inference, megatron_layouts

# They would change the prediction, though the job's other choices leave them without a key.
_NEED_THEIR_KEY = (
    *LAYOUT_KEYS.keys() - {"train_etp_size"},
    *PARTNER_KEYS,
    *("parameter_offload", "optimizer_cpu_fraction", "rollout_fp8", "kv_pool_gib"),
    "teacher_model",
)
_BATCH_VARIANT_TENSOR_SIZE = 4


def problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings = job.settings
    if hardware.is_cpu:
        yield "NeMo RL needs GPUs. Give --gpu."
    if settings.strategy not in ("fsdp", "fsdp2", "megatron"):
        yield f"NeMo RL shards with FSDP2 or Megatron, not {settings.strategy}."
    if quantization(job) != "none":
        yield "NeMo RL has no QLoRA. Use --for trl, or plain weights."
    if settings.bf16 and settings.fp16:
        yield "bf16 and fp16 are both on. Keep one."
    if settings.activation_offload or (settings.optimizer_offload > settings.parameter_offload):
        yield (
            "NeMo RL offloads with cpu_offload (parameter_offload), which takes the optimizer "
            "along, or in Megatron with optimizer_cpu_fraction."
        )
    parts, usual = Parts.of(job), spelling.defaults(job.kind, job.framework)
    for name in filter(_NEED_THEIR_KEY.__contains__, job.given):
        if job.given[name] != usual[name] and not parts.active_key(job.keys[name]):
            yield f"{name} needs {job.keys[name].names[0]}, a section that this job does not use."
    yield from _backend_problems(policy_role(job, hardware))
    if partner := partner_role(job, hardware):
        yield from (f"{parts.partner}: {each}" for each in _layout_problems(partner))
    yield from _batch_problems(job, hardware)
    if job.kind in RL:
        yield from _generation_problems(job, hardware)


def _backend_problems(role: ModelRole) -> Iterator[str]:
    settings, is_split = role.settings, role.settings.train_cp_size > 1
    yield from _layout_problems(role)
    if settings.strategy != "megatron":
        if settings.parameter_offload and role.pool.gpu_count == 1:
            yield "NeMo RL refuses cpu_offload on one GPU. Turn it off, or add GPUs."
        if is_split and settings.token_batching == "packing":
            yield "DTensor's context parallelism refuses packing. Set token_batching=none."
        if is_split and role.layout.stream_split > 1:
            yield "DTensor refuses context parallelism beside sequence parallelism. Keep one."
        if (
            settings.distills
            and settings.token_batching == "packing"
            and role.layout.stream_split > 1
        ):
            yield "Distillation refuses DTensor's sequence parallelism beside packing. Keep one."
        if role.job.kind == "ppo" and settings.partner_cp_size > 1:
            yield "A DTensor critic has no context parallelism. Set partner_cp_size=1."
        return
    if role.job.kind == "rm":
        yield "NeMo RL trains no reward model with Megatron. Set strategy=fsdp2."
    if is_split and settings.token_batching != "packing":
        yield "Megatron's context parallelism needs packing. Set token_batching=packing."
    if settings.token_batching == "dynamic" and settings.train_pp_size > 1:
        yield "Dynamic batching refuses a pipeline. Set token_batching=packing."
    if settings.logprob_chunk_size and not settings.defer_fp32_logits:
        yield "With Megatron, logprob_chunk_size needs defer_fp32_logits. Turn that on."
    if settings.optimizer_cpu_fraction and not settings.distributed_optimizer:
        yield "An optimizer on the CPU needs the distributed optimizer. Turn that on."
    packs_samples = role.job.kind in RL and settings.token_batching == "packing"
    if settings.loss_head == "fused_linear" and (is_split or packs_samples):
        yield "Fused log-probs refuse context parallelism, and in RL packing. Turn them off."


def _layout_problems(role: ModelRole) -> Iterator[str]:
    shape, settings, sizes = role.shape, role.settings, role.layout
    if settings.strategy == "megatron":
        yield from megatron_layouts.problems(shape, settings, sizes.gpus)
        return
    if sizes.gpus % (sizes.model_gpus * settings.fsdp_replicas):
        yield (
            f"Tensor {sizes.tensor} x context {sizes.context} parallelism x "
            f"{settings.fsdp_replicas} replicas does not divide the {sizes.gpus} GPUs that train. "
            "Change a size, or the GPU count."
        )
    if shape.attention_heads % sizes.tensor or shape.kv_heads % sizes.tensor:
        yield (
            f"Tensor parallelism of {sizes.tensor} does not divide the model's "
            f"{shape.attention_heads} attention heads and {shape.kv_heads} KV heads."
        )
    if shape.experts and (shape.experts % sizes.expert or sizes.gpus % sizes.expert):
        yield (
            f"Expert parallelism of {sizes.expert} must divide the model's {shape.experts} experts "
            f"and the {sizes.gpus} GPUs that train."
        )


def _batch_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings, groups = job.settings, layout.parallel_layout(job, hardware).data
    by_rows, longest = settings.token_batching == "none", layout.row_tokens(job)
    if job.kind in RL:
        longest = min(longest, prompt_tokens(job) + settings.max_response_length)
    examples, micro = layout.step_examples(job), settings.actor_micro_batch if by_rows else 1
    spread = f"{groups} GPUs" if groups == hardware.gpu_count else f"{groups} data-parallel groups"
    if examples % (micro * groups):
        yield (
            f"The effective batch of {examples} is no multiple of micro-batch {micro} x {spread}. "
            "Choose a micro-batch and a GPU count whose product divides it."
        )
    if job.kind in ("dpo", "rm") and not by_rows:
        yield f"{job.kind.upper()} refuses packing and dynamic batching. Set token_batching=none."
    budgets = () if by_rows else (settings.train_mb_tokens, settings.logprob_mb_tokens)
    if any(budget and budget < longest for budget in budgets):
        yield f"A packing budget is below the longest sequence, {longest} tokens. Raise it."
    if job.kind not in RL:
        return
    generated, scored = layout.generated_completions(job), layout.scoring_rows(job)
    if generated % examples:
        yield (
            f"policy.train_global_batch_size ({examples}) must divide the {generated} "
            "completions of a step."
        )
    if by_rows and not settings.distills and generated % (scored * groups):
        yield (
            f"The {generated} completions of a step are no multiple of log-prob batch "
            f"{scored} x {spread}. Choose one that divides them."
        )
    is_checked = settings.train_tp_size >= _BATCH_VARIANT_TENSOR_SIZE
    if is_checked and scored != settings.actor_micro_batch and not settings.allows_batch_variance:
        yield (
            f"From tensor parallelism of {_BATCH_VARIANT_TENSOR_SIZE}, NeMo RL wants one size for "
            f"the training and the log-prob micro-batch, or {SKIP_BATCH_CHECK}=1 (see --env)."
        )


def _generation_problems(job: Job, hardware: Hardware) -> Iterator[str]:
    settings, own = job.settings, job.settings.rollout_gpus
    if job.kind == "grpo" and not settings.distills and settings.rollout_n < 2:
        yield "GRPO compares the completions of a prompt: generate at least 2 for each."
    if not settings.free_cache_engine:
        yield "NeMo RL always puts a colocated engine to sleep. Leave free_cache_engine on."
    if own >= hardware.gpu_count:
        yield f"Generation takes {own} of the {hardware.gpu_count} GPUs, and leaves none to train."
    elif hardware.nodes > 1 and own % hardware.gpus_per_node:
        yield f"On several nodes, rollout_gpus ({own}) must be whole nodes."
    if own and settings.rollout_engine == "sglang":
        yield "NeMo RL runs SGLang only on the trainer's GPUs. Set rollout_gpus=0."
    if settings.rollout_engine == "megatron" and settings.strategy != "megatron":
        yield "Megatron's engine needs strategy=megatron."
    if (job.kind, settings.rollout_engine) == ("ppo", "megatron") or (
        settings.distills and settings.rollout_engine == "sglang"
    ):
        yield f"This algorithm cannot generate with {settings.rollout_engine}. Use vllm."
    if settings.kv_cache_dtype == "fp8" and settings.rollout_engine == "vllm":
        is_flat_megatron = settings.strategy == "megatron" and settings.train_pp_size == 1
        if not (settings.rollout_fp8 and is_flat_megatron):
            yield "An fp8 KV cache needs rollout_fp8, and Megatron without a pipeline."
    pool = layout.generation_pool(job, hardware)
    experts, tensor = settings.rollout_ep_size, settings.rollout_tp_size
    is_vllm = settings.rollout_engine == "vllm"
    if experts > 1 and ((is_vllm and experts % tensor) or pool.gpu_count % experts):
        yield (
            f"rollout_ep_size ({experts}) must be a multiple of rollout_tp_size ({tensor}), and "
            f"divide the {pool.gpu_count} GPUs that generate."
        )
    yield from inference.problems(generation.served_job(job), pool, layout.row_tokens(job))
