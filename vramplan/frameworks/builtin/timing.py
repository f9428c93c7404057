"""The time of one row of a built-in job, on all of its workers."""

import math

from vramplan.core import Hardware, Job
from vramplan.core.step import AssumedLength, Phase, Step
from vramplan.frameworks.builtin import layout, with_vllm
from vramplan.frameworks.builtin.engines import uses_vllm
from vramplan.frameworks.builtin.memory import dtype_bytes, weight_bytes
from vramplan.memory.timing import decoding
from vramplan.memory.timing.model_work import model_work
from vramplan.memory.timing.passes import longest_of
from vramplan.memory.timing.rates import rates_of


def replicas(job: Job, hardware: Hardware) -> int:
    return max(1, hardware.gpus_per_node // job.settings.devices_per_replica) * hardware.nodes


def step(job: Job, hardware: Hardware) -> Step:
    workers = replicas(job, hardware)
    own = (_generation if job.kind == "generate" else _scoring)(
        job, _engine(job, hardware), workers
    )
    phases = [phase._replace(repeats=phase.repeats / workers) for phase in own.phases]
    return own._replace(phases=phases, workers=workers)


def _engine(job: Job, hardware: Hardware) -> decoding.Engine:
    """Our own splits a model by layers, so its devices take turns."""
    settings = job.settings
    if uses_vllm(job) and not hardware.is_cpu:
        return decoding.serving_engine(with_vllm.as_server(job), hardware)
    return decoding.Engine(
        shape=job.shape,
        rates=rates_of(hardware),
        weight_bytes=weight_bytes(job, hardware) * settings.devices_per_replica,
        most_sequences=settings.max_num_seqs,
        most_tokens=settings.max_num_batched_tokens,
        kv_bytes=dtype_bytes(job, hardware),
        runs_transformers=True,
    )


def _generation(job: Job, engine: decoding.Engine, workers: int) -> Step:
    """The samples of a prompt read it once. A known input ends with a batch that drains."""
    settings = job.settings
    cap, samples = settings.max_response_length, settings.rollout_n
    prompt, response = layout.own_prompt_tokens(settings), settings.mean_response_length or cap
    rows = math.ceil((settings.input_rows or 1) / workers)
    longest = longest_of(rows * samples, response, max(cap, response)) if settings.input_rows else 0
    shared = prompt / min(samples, engine.most_sequences)
    requests = decoding.Requests(rows * samples, 0, shared, response, longest)
    # Where rows do not share out evenly, the worker with the most decides.
    share = workers / settings.input_rows if settings.input_rows else 1
    decodes = decoding.generation("decode", engine, requests)
    prefill = decoding.prefill("prefill", engine, rows * prompt, prompt)
    # All sequences attend to the prefix together, so it costs arithmetic and hardly any reading.
    keys = model_work(job.shape).keys_read(settings.shared_prefix_length)
    flops = 4 * job.shape.attention_heads * job.shape.head_dim * keys / engine.tensor
    of_prefix = {"attention": flops / engine.rates.attention_flops}
    decodes += (Phase("decode", rows * samples * response, of_prefix),)
    assumed = {
        "mean_prompt_length": _unknown_prompt(job),
        "mean_response_length": AssumedLength(response, cap),
    }
    return Step(
        [phase._replace(repeats=share * phase.repeats) for phase in (prefill, *decodes)],
        tokens=samples * response,
        assumed={name: each for name, each in assumed.items() if getattr(settings, name) is None},
    )


def _unknown_prompt(job: Job) -> AssumedLength:
    settings = job.settings
    tokens = settings.shared_prefix_length + layout.own_prompt_tokens(settings)
    return AssumedLength(tokens, layout.longest_prompt_tokens(settings))


def _scoring(job: Job, engine: decoding.Engine, workers: int) -> Step:
    """The input's tokens count a prompt with each answer, though it passes the model once."""
    settings, tokens = job.settings, layout.row_tokens(job)
    longest = layout.longest_sequence_tokens(job)
    sequence = settings.mean_length or longest / 2
    stage, repeats, terms = decoding.prefill("passes", engine, tokens, sequence)
    if job.kind == "precompute":  # Every token of an answer goes through the head.
        answer_share = 1 - min(1, layout.own_prompt_tokens(settings) / tokens)
        flops = answer_share * engine.most_tokens * model_work(job.shape).head_flops
        terms = terms | {"matmul": terms["matmul"] + flops / engine.rates.flops}
    return Step(
        [Phase(stage, repeats, terms)],
        tokens=sequence * (settings.mean_answers if job.kind == "score" else 2),
        assumed={} if settings.mean_length else {"mean_length": AssumedLength(sequence, longest)},
    )
