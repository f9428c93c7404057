"""The time of a verl step: the rollout, the passes, and handing the weights to the engine."""

import math

from vramplan.core import DTYPE_BYTES, Hardware, Job, ModelShape, Settings, Terms
from vramplan.core.step import AssumedLength, Phase, Step
from vramplan.frameworks.verl import engines, fsdp, placement
from vramplan.frameworks.verl.behaviour import Behaviour, behaviour
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.tokens import StepLengths, sequences_per_step, step_lengths
from vramplan.frameworks.verl.training import critic_of
from vramplan.memory.parallel import ParallelLayout
from vramplan.memory.timing import decoding, exchanges, passes
from vramplan.memory.timing.passes import Batch
from vramplan.memory.timing.rates import add
from vramplan.memory.timing.trained_model import TrainedModel
from vramplan.memory.weights import BF16, FP32

# Nominal: rewards, advantages and Ray's copies on the driver, for the step and for each sample.
_DRIVER_SECONDS, _SAMPLE_SECONDS = 0.1, 1e-3
# Nominal: each rank puts a model together in host RAM, and then all of a node share its bandwidth.
_SUMMON_SECONDS_PER_BYTE, _SHARED_SECONDS_PER_BYTE = 0.6e-9, 0.1e-9
# Nominal: what a run's first step spends on compiling kernels, and on pinning host memory.
_FIRST_STEP = {
    "rollout": {"first_rollout": 3.0},
    "log_prob": {"first_pass": 5.0},
    "update": {"first_update": 1.0},
    "other": {"first_rest": 2.0},
}
_FIRST_COPY_SHARE = 0.3


def step(job: Job, hardware: Hardware) -> Step:
    settings, does = job.settings, behaviour(job)
    lengths = step_lengths(job, hardware.gpu_count)
    trainers = placement.of_trainer(settings, hardware)
    actor = trained_model(job.shape, settings, trainers, does)
    samples = sequences_per_step(job)
    *rollout, sync = _rollout(job, hardware, lengths, actor, does)
    phases = [
        *rollout,
        *_scorers(job, hardware, lengths),
        *_log_probs(settings, lengths, actor, does),
        *_critic(job, trainers, lengths, does),
        *update(settings, lengths, actor),
        *_offloads("update", settings, actor, trains=True),
        sync,
        Phase("other", 1, {"driver": _DRIVER_SECONDS + _SAMPLE_SECONDS * samples}),
    ]
    is_first = settings.total_training_steps == 1
    return Step(
        phases + _first_step(phases) if is_first else phases,
        tokens=samples * (lengths.prompt_tokens + lengths.response_tokens),
        assumed=_assumed(settings, lengths),
        background="rollout" if settings.rollout_gpus else None,
    )


def trained_model(
    shape: ModelShape, settings: Settings, pool: Hardware, does: Behaviour
) -> TrainedModel:
    """The actor or the critic, on the trainer's GPUs."""
    if is_megatron(settings):
        own = TrainedModel.of(shape, settings, pool, ParallelLayout.of(settings, pool.gpu_count))
        return own._replace(gradient_bytes=FP32, recomputes_head=settings.use_fused_kernels)
    layout = ParallelLayout(gpus=pool.gpu_count, context=settings.sequence_parallel_size)
    on_host = fsdp.steps_on_host(settings)
    return TrainedModel.of(shape, settings, pool, layout)._replace(
        shard_gpus=fsdp.shard_count(settings, pool.gpu_count),
        attention="flash_attention_2",
        stored_bytes=DTYPE_BYTES.get(settings.dtype, BF16),
        gradient_bytes=FP32,
        recomputes_head=settings.use_fused_kernels,
        streams_weights=on_host,
        host_optimizer_share=on_host,
        reduces_each_pass=not does.defers_reduction,
        loops_experts=True,
    )


def update(
    settings: Settings, lengths: StepLengths, model: TrainedModel, stage: str = "update"
) -> tuple[Phase, ...]:
    size = settings.critic_micro_batch if stage == "critic" else None
    rows, budget = lengths.mini_batch_sequences, settings.ppo_max_token_len_per_gpu
    batch = _batch(lengths, model, rows, size or settings.actor_micro_batch, budget)
    updates = (settings.ppo_epochs or 1) * lengths.sequences / rows
    return passes.training(
        stage, model, batch._replace(passes=updates * batch.passes, updates=updates)
    )


def _batch(lengths: StepLengths, model: TrainedModel, rows: float, size: int, budget: int) -> Batch:
    settings = lengths.settings
    mean = lengths.padded_tokens or lengths.prompt_tokens + lengths.response_tokens
    longest = max(mean, lengths.longest_prompt_tokens + lengths.longest_response_tokens)
    if settings.use_dynamic_bsz:
        return passes.packed_batch(rows, budget * model.layout.context, mean, longest)
    padded_over = 1 if settings.use_remove_padding else min(size, rows)
    return passes.batch_of(rows, size, mean, longest, padded_over)


def _scoring_batch(lengths: StepLengths, model: TrainedModel, size: int | None) -> Batch:
    settings = lengths.settings
    size = size or settings.rollout_logprob_micro_batch or settings.actor_micro_batch
    budget = settings.log_prob_max_token_len_per_gpu or settings.ppo_max_token_len_per_gpu
    return _batch(lengths, model, lengths.sequences, size, budget)


def _log_probs(
    settings: Settings, lengths: StepLengths, actor: TrainedModel, does: Behaviour
) -> list[Phase]:
    """With LoRA the reference is the actor without adapters. FSDP keeps another on the host."""
    phases: list[Phase] = []
    batch = _scoring_batch(lengths, actor, None)
    if not settings.bypass_mode:
        phases += passes.scoring("log_prob", actor, batch)
        phases += _offloads("log_prob", settings, actor)
    if settings.use_kl_reference and settings.lora_rank:
        phases += passes.scoring("reference", actor.without_adapter(), batch)
        phases += _offloads("reference", settings, actor)
    elif settings.use_kl_reference:
        reference = actor._replace(streams_weights=not is_megatron(settings))
        batch = _scoring_batch(lengths, actor, settings.ref_logprob_micro_batch)
        phases += passes.scoring("reference", reference, batch)
        if is_megatron(settings) and does.offloads_reference:
            phases.append(Phase("reference", 1, exchanges.offload(actor.held_bytes)))
    return phases


def _critic(job: Job, trainers: Hardware, lengths: StepLengths, does: Behaviour) -> list[Phase]:
    if not (found := critic_of(job)):
        return []
    shape, settings = found
    critic = trained_model(shape, settings, trainers, does)._replace(has_head=False)
    batch = _scoring_batch(lengths, critic, settings.critic_micro_batch)
    return [
        *passes.scoring("critic", critic, batch),
        *_offloads("critic", settings, critic),
        *update(settings, lengths, critic, "critic"),
        *_offloads("critic", settings, critic, trains=True),
    ]


def _offloads(
    stage: str, settings: Settings, model: TrainedModel, trains: bool = False
) -> list[Phase]:
    """What is fetched from the host for a stage, and sent back after it."""
    moved_bytes = settings.parameter_offload * model.held_bytes
    if trains and settings.optimizer_offload:
        state_bytes = (3 if is_megatron(settings) else 2) * FP32 * model.trained_parameters
        moved_bytes += (1 - model.host_optimizer_share) * state_bytes / model.state_shards
    is_moved = moved_bytes and not model.streams_weights
    return [Phase(stage, 1, exchanges.offload(moved_bytes))] if is_moved else []


def _rollout(
    job: Job, hardware: Hardware, lengths: StepLengths, actor: TrainedModel, does: Behaviour
) -> list[Phase]:
    """The engine falls asleep as the rollout ends, and wakes for the sync, which comes last."""
    settings = job.settings
    pool = placement.of_rollouts(settings, hardware)
    engine = decoding.with_adapter(decoding.serving_engine(job, pool), job)
    count = max(1, pool.gpu_count // settings.rollout_tp_size)
    tokens = lengths.prompt_tokens, lengths.response_tokens
    requests = decoding.round_of(job, sequences_per_step(job), count, *tokens)
    phases = list(decoding.generation("rollout", engine, requests))
    sync = _sync_terms(settings, actor, engine, does)
    if settings.free_cache_engine and not settings.rollout_gpus:
        sleep = decoding.sleep_terms(engine, keeps_weights=bool(settings.lora_rank))
        phases.append(Phase("rollout", 1, {"parking": sleep.pop("parking")}))
        sync |= sleep
    return [*phases, Phase("weight_sync", 1, sync)]


def _sync_terms(
    settings: Settings, actor: TrainedModel, engine: decoding.Engine, does: Behaviour
) -> Terms:
    """An adapter is small, unless FSDP1 has to put the whole model together to find it."""
    sent_bytes = (actor.adapter.parameters or actor.shape.parameters) * actor.stored_bytes
    terms = decoding.refit_terms(engine, sent_bytes)
    add(terms, actor.rates.exchange(sent_bytes, actor.layout.gpus))
    is_layered = settings.lora_rank and settings.layered_summon and settings.strategy == "fsdp"
    if is_layered and not does.summons_by_layer:
        each_seconds = (
            _SUMMON_SECONDS_PER_BYTE + actor.rates.gpus_per_node * _SHARED_SECONDS_PER_BYTE
        )
        terms["host_summon"] = each_seconds * actor.weight_bytes(actor.stored_bytes)
    return terms


def _scorers(job: Job, hardware: Hardware, lengths: StepLengths) -> list[Phase]:
    """A reward model and a teacher each read every sample once."""
    row_tokens, phases = lengths.prompt_tokens + lengths.response_tokens, []
    for role, served in engines.scorers(job).items():
        pool = engines.scorer_gpus(job, hardware, role)
        engine = decoding.serving_engine(served, pool)
        rows = math.ceil(sequences_per_step(job) * engine.tensor / pool.gpu_count)
        phases.append(decoding.prefill(role, engine, rows * row_tokens, row_tokens))
    return phases


def _first_step(phases: list[Phase]) -> list[Phase]:
    """A run of one step has no steady one."""
    copies = [
        Phase(stage, _FIRST_COPY_SHARE * repeats, {"first_copies": terms[name]})
        for stage, repeats, terms in phases
        for name in ("offload", "host_summon")
        if name in terms
    ]
    stages = {phase.stage for phase in phases}
    return copies + [Phase(at, 1, terms) for at, terms in _FIRST_STEP.items() if at in stages]


def _assumed(settings: Settings, lengths: StepLengths) -> dict[str, AssumedLength]:
    both = {
        "mean_prompt_length": (lengths.prompt_tokens, lengths.longest_prompt_tokens),
        "mean_response_length": (lengths.response_tokens, lengths.longest_response_tokens),
    }
    return {name: AssumedLength(*both[name]) for name in both if getattr(settings, name) is None}
