"""The inference engines of a verl run: the policy's, a reward model's and a teacher's."""

import math
from dataclasses import dataclass, replace

import msgspec

from vramplan.core import MIB, Hardware, InputError, Job, Terms
from vramplan.core.footprint import Admission
from vramplan.core.models import load_shape
from vramplan.frameworks.verl import checkpoint, placement
from vramplan.frameworks.verl.tokens import StepLengths
from vramplan.memory import inference, inference_pools
from vramplan.memory.inference import EngineShare
from vramplan.memory.inference_parts import layer_pass_mib
from vramplan.memory.layers import logits_bytes
from vramplan.memory.parallel import layer_parameters
from vramplan.memory.weights import FP32

# These two only scale terms whose coefficients are fitted from 0.
_WIDEST_MEASURED_BATCH = 256
_LOG_LONGEST_MEASURED_RUN = math.log(100)
_SCORER_DEFAULTS = {"enforce_eager": True, "max_num_seqs": 1024}


@dataclass(frozen=True)
class Server:
    """One GPU's part of an engine. Its terms are named for vLLM, whichever it is."""

    job: Job
    share: EngineShare
    gpu_count: int
    admissions: tuple[Admission, ...]

    @property
    def resident(self) -> Terms:
        """What stays while it sleeps."""
        return {"vllm_buffers": self.share.buffers_mib, "cuda_graphs": self.share.graphs_mib}

    @property
    def weights(self) -> Terms:
        dropped_mib = inference.dropped_head_mib(self.job.shape, self.job.settings.rollout_tp_size)
        return {"vllm_weights": self.share.weights_mib, "vllm_dropped_head": dropped_mib}

    @property
    def kv_cache_mib(self) -> float:
        return max(0.0, self.share.kv_cache_mib)

    @property
    def awake(self) -> Terms:
        pool = {"kv_cache": self.kv_cache_mib, "vllm_idle_activations": self.share.activations_mib}
        return self.weights | pool

    def generating(self, lengths: StepLengths) -> Terms:
        """What a step's requests add to `awake`."""
        settings = self.job.settings
        engines = max(1, self.gpu_count // settings.rollout_tp_size)
        requests = max(1, settings.train_batch_size * settings.rollout_n / engines)
        prefill_tokens = min(settings.max_num_batched_tokens, requests * lengths.prompt_tokens)
        running = min(settings.max_num_seqs, requests)
        sampler_mib = logits_bytes(self.job.shape, running, *[FP32] * 4) / MIB
        # Each batch size can leave blocks of its own in vLLM's cache, and a wide batch has many.
        cached_mib = sampler_mib * min(1, running / _WIDEST_MEASURED_BATCH)
        return {
            "prefill": layer_pass_mib(self.job, prefill_tokens),
            "sampler": sampler_mib,
            "sampler_cache": cached_mib,
            "sampler_growth": cached_mib * lengths.log_steps / _LOG_LONGEST_MEASURED_RUN,
        }


def policy(job: Job, hardware: Hardware, held_mib: float) -> Server:
    """`held_mib` is in use on a GPU as the engine starts: all contexts, and any trainer."""
    served = checkpoint.as_served(job)
    if job.settings.rollout_engine == "sglang":  # The key is one of vLLM's arguments.
        served = served.replace(kv_cache_dtype=None)
    if job.settings.rollout_dp_size > 1:
        served = _with_spread_experts(served)
    return _server(served, hardware, held_mib, job.settings.lora_rank)


def scorers(job: Job) -> dict[str, Job]:
    """The models that only read samples, by their stage, each as the job of its engine."""
    settings = job.settings
    teacher = (settings.teacher_model or job.model) if settings.distills else None
    named = {"reward": settings.reward_model, "teacher": teacher}
    return {role: _scorer_job(job, role, model) for role, model in named.items() if model}


def scorer_gpus(job: Job, hardware: Hardware, role: str) -> Hardware:
    own = getattr(job.settings, f"{role}_gpus")
    return placement.part(hardware, own) if own else placement.of_trainer(job.settings, hardware)


def scorer(role: str, served: Job, hardware: Hardware, held_mib: float) -> Server:
    server = _server(served, hardware, held_mib, 0)
    own = (replace(each, message=of_scorer(role, each.message)) for each in server.admissions)
    return replace(server, admissions=tuple(replace(each, is_kv_pool=False) for each in own))


def of_scorer(role: str, message: str) -> str:
    """A message on an engine, with the names that its settings have for this model."""
    for prefix, name in (("vllm_", "gpu_memory_"), ("rollout_", "tp_size"), ("", "max_model_len")):
        message = message.replace(prefix + name, f"{role}_{name}")
    return f"For the {role} model, {message}"


def _scorer_job(job: Job, role: str, model: str) -> Job:
    settings = job.settings
    try:
        shape = job.shape if model == job.model else load_shape(model, settings.trust_remote_code)
    except InputError as error:
        raise InputError(f"{error} It is the {role} model: --set {role}_model=MODEL.") from error
    shared = ("vllm_version", "rollout_engine", "max_prompt_length", "max_response_length")
    return Job(job.kind, model, job.framework, shape=shape).replace(
        **{name: job.given.get(name) for name in shared},
        **_SCORER_DEFAULTS,
        rollout_tp_size=getattr(settings, f"{role}_tp_size"),
        vllm_gpu_memory_utilization=getattr(settings, f"{role}_gpu_memory_utilization"),
        max_model_len=getattr(settings, f"{role}_max_model_len") or shape.max_positions,
    )


def _server(job: Job, hardware: Hardware, held_mib: float, lora_rank: int) -> Server:
    share = inference.engine(job, hardware, lora_rank=lora_rank)
    if job.settings.rollout_engine != "sglang":
        return Server(job, share, hardware.gpu_count, share.admissions(held_mib))
    # SGLang takes its fraction of what is free as it starts, where vLLM takes it of the card.
    free_share = max(0.0, 1 - held_mib / share.usable_mib)
    share = inference_pools.with_static_share(
        replace(share, budget_mib=free_share * share.budget_mib)
    )
    return Server(job, share, hardware.gpu_count, (inference_pools.static_share_check(share),))


def _with_spread_experts(job: Job) -> Job:
    """The data-parallel ranks of one engine each have all dense weights, and share the experts."""
    routed = layer_parameters(job.shape).routed
    elsewhere = round(routed * (1 - 1 / job.settings.rollout_dp_size))
    shape = msgspec.structs.replace(job.shape, parameters=job.shape.parameters - elsewhere)
    return Job(job.kind, job.model, job.framework, shape=shape).replace(**job.given)
