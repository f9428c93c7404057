"""When no tuning fits: which change to the hardware or to the job itself would."""

from collections.abc import Iterator

from vramplan.core import DECLARATIONS, Hardware, Job, Plan, Tuning
from vramplan.core.cards import catalog
from vramplan.core.carriage import carries
from vramplan.core.settings.declare import BUILTIN, TRAINING
from vramplan.core.units import format_mib, round_up
from vramplan.planner.preparation import prepare
from vramplan.planner.search import Search
from vramplan.predictor import Predictor

MOST_GPUS = 512
GPU_COUNTS = [*range(1, 9), 16, 24, 32, 48, 64, 96, 128, 256, MOST_GPUS]
_LORA_RANK = 32
_SCORER_UTILIZATION = 0.8
_SHORTEST_TOKENS = 128
_ANOTHER_MACHINE = {"memory_mib": None, "devices": (), "occupied_mib": 0}


def fewest_gpus(
    job: Job, hardware: Hardware, predictor: Predictor, at_least: int = 1
) -> Hardware | None:
    """The fewest of these cards on which some tuning is approved: 1 to 8, then whole nodes."""
    resized = (with_gpu_count(hardware, count) for count in GPU_COUNTS if count >= at_least)
    return next((each for each in resized if _fits(job, each, predictor)), None)


def with_gpu_count(hardware: Hardware, count: int) -> Hardware:
    """More or fewer of the same card, on nodes of the same size."""
    node_size = hardware.gpus_per_node
    nodes = count // node_size if hardware.nodes > 1 and count % node_size == 0 else None
    devices = hardware.devices[:count] if count <= len(hardware.devices) else ()
    return hardware.replace(gpu_count=count, nodes=nodes, devices=devices)


def ways_out(plan: Plan, predictor: Predictor) -> list[str]:
    """Changes that would fit, each checked by a search of its own.

    Those that leave the result alone come first.
    """
    # Accumulation follows from the effective batch, so it moves with any other change.
    job, hardware = plan.base_job.without(["gradient_accumulation_steps"]), plan.hardware
    ways = list(_unpinnings(plan, job, predictor))
    implies_batch = plan.job.given.keys() & {"train_batch_size", "gradient_accumulation_steps"}
    is_batch_assumed = job.kind in TRAINING and not implies_batch
    resizable = job.replace(train_batch_size=None) if is_batch_assumed else job
    ways += _other_hardware(resizable, hardware, predictor)
    for options, price in _other_tunings(job):
        if changes := _first_fitting(job, options, hardware, predictor):
            ways.append(f"{_flags(changes)} would fit, and leaves the result alone. {price}")
    for options in _other_jobs(job, hardware):
        if changes := _first_fitting(job, options, hardware, predictor):
            changed = job.replace(**changes)
            is_stored = "quantization" in changes and not carries(changed, "quantization")
            needs = " It takes a checkpoint that is stored so." if is_stored else ""
            ways.append(f"{_flags(changes)} would fit, but changes the job itself.{needs}")
    return ways or ["No single change makes it fit. Try a smaller model, or larger cards."]


def blocker(plan: Plan, predictor: Predictor) -> str:
    """The stage that keeps a plan from fitting, whichever tuning is tried."""
    hardware, nearest = plan.hardware, plan.best.prediction
    least = Search(plan.base_job, hardware, predictor).least_mib()
    stage = max(least, key=least.__getitem__)
    if least[stage] > hardware.limit_mib:
        return (
            f"What blocks it is {stage}: at least {format_mib(least[stage])} under any tuning, "
            f"where {format_mib(hardware.limit_mib)} may be used."
        )
    if nearest.refusal:
        return f"What blocks it is {nearest.limiting_stage}. {nearest.refusal}"
    if hardware.host_memory_mib and (nearest.host_mib or 0) > hardware.host_memory_mib:
        return (
            f"What blocks it is host RAM: about {format_mib(nearest.host_mib or 0)} on a node that "
            f"has {format_mib(hardware.host_memory_mib)}."
        )
    return f"Each stage fits under some tuning. In the best, {nearest.limiting_stage} is too close."


def _fits(job: Job, hardware: Hardware, predictor: Predictor) -> bool:
    return Search(prepare(job, hardware), hardware, predictor).anything_fits()


def _first_fitting(
    job: Job, options: list[Tuning], hardware: Hardware, predictor: Predictor
) -> Tuning | None:
    return next((each for each in options if _fits(job.replace(**each), hardware, predictor)), None)


def _flags(changes: Tuning) -> str:
    return " ".join(f"--set {name}={value}" for name, value in changes.items())


def _other_tunings(job: Job) -> Iterator[tuple[list[Tuning], str]]:
    """What a search leaves out unless it is asked: steps from the mildest on, and their price."""
    settings = job.settings
    if job.applies(name := "per_device_eval_batch_size") and (getattr(settings, name) or 0) > 1:
        yield [{name: size} for size in (4, 2, 1)], "Evaluation takes longer."
    if job.applies("use_fused_kernels") and not job.shape.logit_softcap:
        fused: Tuning = {"use_fused_kernels": True}
        yield [fused, fused | {"activation_offload": True}], "Its speed was never measured."
    for role, is_there in {"reward": settings.reward_model, "teacher": settings.distills}.items():
        if is_there and job.applies(size := f"{role}_tp_size"):
            share = {f"{role}_gpu_memory_utilization": _SCORER_UTILIZATION}
            wider = [{size: gpus} for gpus in (2, 4, 8) if gpus > getattr(settings, size)]
            steps: list[Tuning] = [{**each, **more} for more in ({}, share) for each in wider]
            yield [*steps, {**share}], f"It gives the {role} model more room."
    if job.applies("offload_policy"):
        on_host: Tuning = {"strategy": "fsdp2", "offload_policy": True}
        yield [on_host], "The optimizer then steps on the CPU, which is slow."
    if job.applies("train_pp_size") and settings.strategy != "megatron":
        yield [{"strategy": "megatron"}], "It needs Megatron installed."


def _unpinnings(plan: Plan, job: Job, predictor: Predictor) -> Iterator[str]:
    pinned = [name for name in plan.job.given if DECLARATIONS[name].tunable]
    groups = [[name] for name in pinned] + ([pinned] if len(pinned) > 1 else [])
    for names in groups:
        if _fits(job.without(names), plan.hardware, predictor):
            yield f"Leave {', '.join(names)} to the planner."
            return


def _other_hardware(job: Job, hardware: Hardware, predictor: Predictor) -> Iterator[str]:
    any_host = hardware.replace(host_memory_mib=None)
    if any_host != hardware and _fits(job, any_host, predictor):
        fitting = Search(prepare(job, any_host), any_host, predictor).candidates()
        least_mib = min(candidate.prediction.host_mib or 0 for candidate in fitting)
        yield f"Nodes with {format_mib(least_mib)} of host RAM would fit."
    if hardware.is_cpu or hardware.memory_mib is not None:
        if enough_mib := _enough_memory_mib(job, hardware, predictor):
            yield f"A cap of {format_mib(enough_mib)} would fit: --memory {enough_mib}MiB."
        if hardware.is_cpu:
            return
    if more := fewest_gpus(job, hardware, predictor, at_least=hardware.gpu_count + 1):
        yield f"{more.gpu_count} of these GPUs would fit: --gpus {more.gpu_count}."
    same_maker = (card for card in catalog().values() if card.backend == hardware.card.backend)
    for card in sorted(same_maker, key=lambda card: round(card.total_mib / 1024)):
        if card.total_mib < 1.1 * hardware.card.total_mib:
            continue
        if _fits(job, other := hardware.replace(card=card, **_ANOTHER_MACHINE), predictor):
            yield f"{other} would fit: --gpu {card.name}."
            return


def _enough_memory_mib(job: Job, hardware: Hardware, predictor: Predictor) -> int | None:
    cap_mib = hardware.capacity_mib
    while (cap_mib := round_up(cap_mib * 1.15, 128)) <= hardware.card.total_mib:
        if _fits(job, hardware.replace(memory_mib=cap_mib), predictor):
            return cap_mib
    return None


def _other_jobs(job: Job, hardware: Hardware) -> Iterator[list[Tuning]]:
    """For each way to shrink the job, its steps from the mildest on."""
    settings = job.settings
    half = "bfloat16" if hardware.card.bf16 or hardware.is_cpu else "float16"
    if job.kind in TRAINING and not settings.lora_rank:
        yield [{"lora_rank": _LORA_RANK}, {"lora_rank": _LORA_RANK, "dtype": half}]
    if settings.dtype == "float32" or (job.kind in BUILTIN and settings.dtype == "auto"):
        yield [{"dtype": half}]
    if job.applies("load_in_4bit") and settings.quantization in (None, "none"):
        yield [{"quantization": "nf4", "lora_rank": settings.lora_rank or _LORA_RANK}]
    if job.kind == "serve":
        yield [{"quantization": "fp8"}, {"quantization": "int4"}]
        yield _halvings("max_model_len", settings.max_model_len or job.shape.max_positions or 0)
    elif job.applies("max_response_length"):
        yield _halvings("max_response_length", settings.max_response_length)
    else:
        yield _halvings("max_length", settings.max_length)


def _halvings(name: str, tokens: int) -> list[Tuning]:
    shorter = (tokens // divisor for divisor in (2, 4, 8, 16, 32))
    return [{name: length} for length in shorter if length >= _SHORTEST_TOKENS]
