"""The time of an optimizer step in a trainer built on transformers."""

from vramplan.core import DTYPE_BYTES, Hardware, Job
from vramplan.core.step import Phase, Step
from vramplan.frameworks.trainer import recipe
from vramplan.frameworks.trainer.batch import generated_completions, step_examples
from vramplan.frameworks.trainer.habits import Habits
from vramplan.memory.lengths import assumed_lengths, mean_tokens, prompt_tokens, response_tokens
from vramplan.memory.parallel import ParallelLayout
from vramplan.memory.timing import decoding, passes
from vramplan.memory.timing.passes import Batch
from vramplan.memory.timing.rates import add
from vramplan.memory.timing.trained_model import TrainedModel
from vramplan.memory.weights import BF16, FP32, stored_dtype

_SERVER_UTILIZATION = 0.9  # The default of `trl vllm-serve`.
_SERVER_NOTE = "The time takes vLLM's server to be one more GPU of this kind."


def trained_model(job: Job, hardware: Hardware, habits: Habits) -> TrainedModel:
    settings, quantization = job.settings, recipe.quantization(job)
    stored_bytes = DTYPE_BYTES[stored_dtype(job)]
    is_mixed = recipe.mixed_precision(job, hardware) is not None
    compute_bytes = BF16 if is_mixed else stored_bytes
    is_whole = settings.strategy == "ddp"
    is_upcast = quantization in ("nf4", "int8") and habits.upcasts_unquantised
    has_fp32_adapter = (is_whole or not is_mixed) and habits.fp32_adapter
    on_host = settings.optimizer_offload or settings.parameter_offload
    return TrainedModel.of(
        job.shape, settings, hardware, ParallelLayout(gpus=hardware.gpu_count)
    )._replace(
        stored_bytes=stored_bytes,
        compute_bytes=compute_bytes,
        adapter_bytes=FP32 if has_fp32_adapter else compute_bytes,
        gradient_bytes=stored_bytes if is_whole else compute_bytes,
        quantization=quantization,
        fused_layers=habits.fused_kernels and not hardware.is_cpu,
        has_head=job.kind != "rm" or habits.value_head,
        streams_weights=settings.parameter_offload and not is_whole,
        host_optimizer_share=on_host and not is_whole,
        reduces_each_pass=settings.sync_each_batch or settings.strategy.startswith("zero"),
        casts_activations=is_whole and (is_upcast or stored_bytes > compute_bytes),
        loops_experts=habits.linear_experts or quantization != "none",
    )


def step(job: Job, hardware: Hardware, policy: TrainedModel) -> Step:
    """Work that is done once for several steps is shared out over them."""
    settings, examples = job.settings, step_examples(job, hardware)
    batch = _batch(job, hardware, settings.actor_micro_batch)
    reference = policy.without_adapter()
    phases = list(passes.training("training", policy, batch))
    if job.kind == "dpo" and settings.precompute_ref_log_probs and not settings.ref_logps_given:
        size = settings.precompute_ref_batch_size or settings.actor_micro_batch
        once = _batch(job, hardware, size, examples=size * hardware.gpu_count)
        share = examples / (size * hardware.gpu_count)
        phases[:0] = _scaled(passes.scoring("precompute", reference, once), share)
    elif recipe.needs_reference(job):
        scored = passes.scoring("reference", reference, batch)
        phases[:0] = _scaled(scored, 1 / (settings.num_iterations or 1))
    if job.kind == "grpo":
        iterations = settings.num_iterations or 1
        uses = iterations * generated_completions(job, hardware)
        # Log-probs are taken first where the policy moves meanwhile, or another program sampled.
        if uses > examples or settings.use_vllm:
            phases[:0] = _scaled(passes.scoring("log_probs", policy, batch), 1 / iterations)
        phases[:0] = _scaled(_generation(job, hardware, policy), examples / uses)
    return Step(
        phases,
        tokens=batch.passes * batch.tokens * hardware.gpu_count,
        assumed=assumed_lengths(job),
        notes=[_SERVER_NOTE] * (settings.use_vllm and not recipe.colocates_vllm(job)),
    )


def _batch(job: Job, hardware: Hardware, size: int, examples: int | None = None) -> Batch:
    """A pass is padded to its longest row; in GRPO, to the longest that its GPU generated."""
    rows_each = recipe.example_rows(job)
    rows = rows_each * (examples or step_examples(job, hardware)) / hardware.gpu_count
    longest = recipe.sequence_tokens(job)
    mean = longest if job.settings.packing else min(longest, mean_tokens(job))
    padded_over: float = rows_each * size
    if job.kind == "grpo":
        padded_over = generated_completions(job, hardware) / hardware.gpu_count
    return passes.batch_of(rows, rows_each * size, mean, longest, padded_over)


def _generation(job: Job, hardware: Hardware, policy: TrainedModel) -> tuple[Phase, ...]:
    """One round. transformers' `generate` keeps every row in the batch until the last one ends."""
    settings, generated = job.settings, generated_completions(job, hardware)
    lengths = prompt_tokens(job), response_tokens(job)
    engine = decoding.serving_engine(job, hardware)._replace(most_sequences=generated)
    if not settings.use_vllm:
        own = decoding.round_of(job, generated, hardware.gpu_count, *lengths)
        own = own._replace(prompts=own.sequences, response_tokens=own.longest_tokens)
        return decoding.generation("generation", _in_process(engine, job, policy), own)
    engines = max(1, hardware.gpu_count // engine.tensor)
    if not recipe.colocates_vllm(job):
        served = job.replace(vllm_gpu_memory_utilization=_SERVER_UTILIZATION, rollout_tp_size=1)
        engine, engines = decoding.serving_engine(served, hardware), 1
    sent_bytes = policy.weight_bytes(BF16)
    sync = decoding.refit_terms(engine, sent_bytes)
    add(sync, policy.rates.exchange(sent_bytes, policy.weight_shards))
    if settings.free_cache_engine and recipe.colocates_vllm(job):
        sync |= decoding.sleep_terms(engine, keeps_weights=False)
    requests = decoding.round_of(job, generated, engines, *lengths)
    return (*decoding.generation("generation", engine, requests), Phase("weight_sync", 1, sync))


def _in_process(engine: decoding.Engine, job: Job, policy: TrainedModel) -> decoding.Engine:
    """The policy itself. Its cache is joined anew in each step, so it is also written and read."""
    return decoding.with_adapter(engine, job)._replace(
        weight_bytes=policy.weight_bytes(policy.stored_bytes),
        tensor=1,
        pool_bytes=float("inf"),
        kv_bytes=3 * (FP32 if policy.casts_activations else policy.compute_bytes),
        is_eager=True,
        runs_transformers=True,
    )


def _scaled(phases: tuple[Phase, ...], share: float) -> list[Phase]:
    return [phase._replace(repeats=share * phase.repeats) for phase in phases]
