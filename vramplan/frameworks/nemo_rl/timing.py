"""The time of a NeMo RL step: in RL, a round of generation and all the updates that it feeds."""

from vramplan.core import Hardware, Job
from vramplan.core.settings.declare import RL
from vramplan.core.step import Phase, Step
from vramplan.frameworks.nemo_rl import layout
from vramplan.frameworks.nemo_rl.worker import ModelRole, partner_role, policy_role
from vramplan.frameworks.trainer.recipe import example_rows
from vramplan.memory.lengths import assumed_lengths, mean_tokens, prompt_tokens, response_tokens
from vramplan.memory.timing import decoding, exchanges, passes
from vramplan.memory.timing.passes import Batch
from vramplan.memory.timing.rates import add
from vramplan.memory.timing.trained_model import TrainedModel
from vramplan.memory.weights import BF16, FP32


def step(job: Job, hardware: Hardware) -> Step:
    policy = _trained_model(policy_role(job, hardware))
    phases = _passes(job, policy)
    if role := partner_role(job, hardware):
        partner = _trained_model(role)
        stage = "teacher" if job.settings.distills else "critic"
        phases += passes.scoring(stage, partner, _scoring_batch(job, partner))
        if job.kind == "ppo":
            phases += passes.training(stage, partner, _training_batch(job, partner))
    if job.kind in RL:
        phases[:0] = _generation(job, hardware, policy)
    tokens = layout.generated_completions(job) * example_rows(job) * mean_tokens(job)
    return Step(phases, tokens, assumed_lengths(job))


def training_phases(job: Job, hardware: Hardware) -> list[Phase]:
    """The policy's passes alone, which is all that its layout decides."""
    return _passes(job, _trained_model(policy_role(job, hardware)))


def _trained_model(role: ModelRole) -> TrainedModel:
    """DTensor trains weights of fp32. Megatron's have 16 bits, and its optimizer has the rest."""
    settings = role.settings
    own = TrainedModel.of(role.shape, settings, role.pool, role.layout)._replace(
        has_head=role.has_vocabulary_head,
        gradient_bytes=FP32 if settings.fp32_gradients else BF16,
        compute_bytes=BF16 if settings.bf16 is not False or settings.fp16 else FP32,
    )
    if settings.strategy == "megatron":
        return own
    on_host = settings.parameter_offload
    return own._replace(stored_bytes=FP32, streams_weights=on_host, host_optimizer_share=on_host)


def _passes(job: Job, policy: TrainedModel) -> list[Phase]:
    settings, batch, phases = job.settings, _training_batch(job, policy), list[Phase]()
    if job.kind in RL and not settings.distills:
        scored = _scoring_batch(job, policy)
        phases += passes.scoring("log_probs", policy, scored)
        if settings.use_kl_reference:
            phases += passes.scoring("reference", policy.without_adapter(), scored)
    elif job.kind == "dpo":
        phases += passes.scoring("reference", policy.without_adapter(), batch)
    if any(phase.stage == "reference" for phase in phases):
        # The reference's weights wait on the host, and take the policy's place for their pass.
        phases.append(Phase("reference", 1, exchanges.offload(policy.held_bytes)))
    return [*phases, *passes.training("training", policy, batch)]


def _training_batch(job: Job, model: TrainedModel) -> Batch:
    settings, examples = job.settings, layout.step_examples(job)
    batch = _batch(job, model, examples, settings.actor_micro_batch, settings.train_mb_tokens)
    updates = max(1, layout.generated_completions(job) / examples)
    return batch._replace(passes=updates * batch.passes, updates=updates)


def _scoring_batch(job: Job, model: TrainedModel) -> Batch:
    examples, budget = layout.generated_completions(job), job.settings.logprob_mb_tokens
    return _batch(job, model, examples, layout.scoring_rows(job), budget)


def _batch(job: Job, model: TrainedModel, examples: int, size: int, budget: int | None) -> Batch:
    """Unless it packs or sorts them, it pads all rows of a step to the longest."""
    each, longest = example_rows(job), layout.row_tokens(job)
    rows, mean = max(1, each * examples / model.layout.data), min(longest, mean_tokens(job))
    if job.settings.token_batching == "none":
        return passes.batch_of(rows, each * size, mean, longest, padded_over=each * examples)
    return passes.packed_batch(rows, budget or each * size * longest, mean, longest)


def _generation(job: Job, hardware: Hardware, policy: TrainedModel) -> list[Phase]:
    """Where the engine shares its GPUs, the trainer's state waits on the host meanwhile."""
    settings, pool = job.settings, layout.generation_pool(job, hardware)
    engine = decoding.serving_engine(job, pool)
    engines = max(1, pool.gpu_count // engine.tensor)
    prompt = min(prompt_tokens(job), layout.row_tokens(job) - 1)
    lengths = prompt, min(response_tokens(job), layout.row_tokens(job) - prompt)
    requests = decoding.round_of(job, layout.generated_completions(job), engines, *lengths)
    sent_bytes = policy.weight_bytes(BF16)
    refit = decoding.refit_terms(engine, sent_bytes)
    add(refit, policy.rates.exchange(sent_bytes, hardware.gpu_count))
    if not settings.rollout_gpus:
        held_bytes = policy.held_bytes + 2 * FP32 * policy.trained_parameters / policy.state_shards
        refit |= decoding.sleep_terms(engine, keeps_weights=True) | exchanges.offload(held_bytes)
    return [*decoding.generation("generation", engine, requests), Phase("refit", 1, refit)]
