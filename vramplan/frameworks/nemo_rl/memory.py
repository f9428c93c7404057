"""Memory of a NeMo RL job, by stage. It follows NeMo RL's source, and no run was measured.

The reference's weights wait in host RAM and are swapped into the policy's place. A colocated
engine and the trainer take turns: each moves to the host while the other works. On separate GPUs
each stage is that of its own pool, so the peak is the fuller pool's.
"""

from dataclasses import replace

from vramplan.core import MIB, CannotJudgeError, Footprint, Hardware, Job, Terms
from vramplan.core.footprint import Stages
from vramplan.core.settings.declare import RL
from vramplan.frameworks.nemo_rl import generation, layout
from vramplan.frameworks.nemo_rl.dtensor import DtensorWorker
from vramplan.frameworks.nemo_rl.megatron import MegatronWorker
from vramplan.frameworks.nemo_rl.worker import ModelRole, PolicyWorker, partner_role, policy_role
from vramplan.frameworks.trainer import process, recipe
from vramplan.memory import cache
from vramplan.memory.inference import EngineShare
from vramplan.memory.runtime import CONTEXT_MIB, NCCL_MIB, process_mib
from vramplan.memory.weights import BF16, FP32

_RELATIVE_ERROR = 0.1  # chosen: as TRL's where that was not compared
# The defaults of NRL_REFIT_BUFFER_MEMORY_RATIO: colocated, and for each of two buffers if not.
_REFIT_SHARE_OF_FREE = 0.3
_BROADCAST_SHARE_OF_CARD = 2 * 0.02


def footprint(job: Job, hardware: Hardware) -> Footprint:
    role = policy_role(job, hardware)
    policy = worker_for(role)
    stages = _policy_stages(role, hardware, policy)
    host_bytes = policy.host_bytes
    if job.kind == "dpo" or (job.kind in RL and job.settings.use_kl_reference):
        host_bytes += policy.held["weights"]
    alone = Footprint(
        stages,
        relative_error=_RELATIVE_ERROR,
        notes=recipe.model_notes(job),
        possible=_possible(job, hardware, policy),
    )
    if job.kind not in RL:
        return replace(alone, host_mib=process.host_mib(job, hardware, host_bytes))

    engine = generation.engine(job, hardware)
    stages = {"refit": _device(role, _refit_tensors(role, policy)), **stages}
    if partner := partner_role(job, hardware):
        worker = worker_for(partner)
        stages |= _partner_stages(partner, worker, policy)
        idle_process = {"partner_context": process_mib(communicates=role.pool.gpu_count > 1)}
        stages = {name: terms | idle_process for name, terms in stages.items()}
        host_bytes += sum(worker.held.values()) if job.kind == "ppo" else worker.held["weights"]
    if job.settings.rollout_gpus:
        stages = _beside_engine(hardware, stages, engine)
    else:
        stages = _with_engine(role, policy, stages, engine)
        host_bytes += sum(policy.held.values()) + engine.weights_mib * MIB
    return replace(
        alone,
        terms=stages,
        admissions=generation.admissions(job, hardware, engine),
        kv_cache_mib=max(0.0, engine.kv_cache_mib),
        host_mib=process.host_mib(job, hardware, host_bytes),
        notes=[*alone.notes, *engine.notes, *_pool_notes(job, hardware)],
    )


def worker_for(role: ModelRole) -> PolicyWorker:
    if role.settings.sequence_parallel_size > 1:
        raise CannotJudgeError("NeMo RL splits a sequence by context parallelism: train_cp_size.")
    if role.settings.strategy != "megatron":
        return DtensorWorker(role)
    if not recipe.mixed_precision(role.job, role.pool):
        raise CannotJudgeError("Megatron in fp32 is not modelled.")
    return MegatronWorker(role)


def _device(role: ModelRole, tensors: Terms, cached: Terms | None = None) -> Terms:
    """The tensors' bytes as MiB, with the runtime and the allocator's cache beside them."""
    terms = process.device_mib(role.pool, tensors, cached)
    if "communication" in terms:
        terms["communication"] = max(NCCL_MIB, role.layout.communication_mib)
    return terms


def _policy_stages(role: ModelRole, hardware: Hardware, policy: PolicyWorker) -> Stages:
    job, settings = role.job, role.settings
    tokens, passes = layout.training_tokens(job, hardware), {}
    if job.kind == "dpo":
        passes["reference"] = policy.inference(tokens, with_state=True)
    if job.kind in RL and not settings.distills:
        scored = layout.scoring_tokens(job, hardware)
        passes["log_probs"] = policy.inference(scored, with_state=settings.rollout_gpus > 0)
    if (examples := settings.per_device_eval_batch_size or 0) > settings.actor_micro_batch:
        passes["evaluation"] = policy.inference(layout.pass_tokens(job, examples), with_state=True)
    training = policy.training(tokens)
    # The Megatron worker empties torch's cache before each step.
    left = {} if settings.strategy == "megatron" else cache.left_by(training)
    return {
        **{name: _device(role, tensors) for name, tensors in passes.items()},
        "training": _device(role, training, {"split_blocks": policy.largest_block(tokens)}),
        "optimizer_step": _device(role, policy.optimizer_step(), left),
    }


def _partner_stages(role: ModelRole, partner: PolicyWorker, policy: PolicyWorker) -> Stages:
    """The policy's weights may stay on the GPU meanwhile."""
    beside, tensors = {"policy_weights": policy.held["weights"]}, partner_tensors(role, partner)
    return {name: _device(role, terms | beside) for name, terms in tensors.items()}


def partner_tensors(role: ModelRole, partner: PolicyWorker) -> Stages:
    job, settings = role.job, role.settings
    if settings.distills:
        tokens = layout.pass_tokens(job, settings.ref_logprob_micro_batch or 1)
        return {"teacher": partner.inference(tokens, with_state=False)}
    tokens = layout.pass_tokens(job, settings.critic_micro_batch or settings.actor_micro_batch)
    return {"critic_training": partner.training(tokens), "critic_step": partner.optimizer_step()}


def _possible(job: Job, hardware: Hardware, policy: PolicyWorker) -> Stages:
    """Where lengths vary, each pass that is longer than all before it needs new segments."""
    if hardware.is_cpu or not recipe.lengths_may_vary(job.without(["train_mb_tokens"])):
        return {}
    largest = policy.largest_block(layout.training_tokens(job, hardware))
    outgrown = {"outgrown_blocks": largest / MIB}
    return dict.fromkeys(("training", "optimizer_step"), outgrown)


def _refit_tensors(role: ModelRole, policy: PolicyWorker) -> Terms:
    """Weights are sent one whole tensor at a time: gathered, then joined or cast."""
    settings, shape = role.settings, role.shape
    held = policy.held if settings.rollout_gpus else {"weights": policy.held["weights"]}
    gathered_bytes = BF16 if settings.strategy == "megatron" else FP32
    largest = shape.vocab_size * shape.hidden_size
    return held | {"refit_tensor": largest * (gathered_bytes + BF16)}


def _beside_engine(hardware: Hardware, stages: Stages, engine: EngineShare) -> Stages:
    buffers = {"refit_buffer": _BROADCAST_SHARE_OF_CARD * hardware.card.total_mib}
    runtime = process.device_mib(hardware, {})
    return stages | {
        "refit": stages["refit"] | buffers,
        "generation": runtime | process.generating_mib(engine) | buffers,
    }


def _with_engine(
    role: ModelRole, policy: PolicyWorker, stages: Stages, engine: EngineShare
) -> Stages:
    if role.settings.rollout_engine == "megatron":
        return _with_own_engine(role, policy, stages, engine)
    context = {"vllm_context": float(CONTEXT_MIB)}
    idle = {name: mib for name, mib in stages["refit"].items() if name == "partner_context"}
    asleep = context | process.asleep_mib(engine)
    stages = {name: terms | asleep for name, terms in stages.items()}
    refit = stages.pop("refit") | {"vllm_weights": engine.weights_mib}
    free_mib = max(0.0, role.pool.card.total_mib - sum(refit.values()))
    return {
        "refit": refit | {"refit_buffer": _REFIT_SHARE_OF_FREE * free_mib},
        "generation": _device(role, {}) | idle | context | process.generating_mib(engine),
        **stages,
    }


def _with_own_engine(
    role: ModelRole, policy: PolicyWorker, stages: Stages, engine: EngineShare
) -> Stages:
    """It runs in the trainer's process, and keeps its pool through training.

    In a layout other than the trainer's it has weights of its own.
    """
    settings = role.settings
    kept = {"kv_cache": engine.kv_cache_mib, "cuda_graphs": engine.graphs_mib}
    trained = settings.train_tp_size, settings.train_ep_size, settings.train_pp_size
    is_same = trained == (settings.rollout_tp_size, settings.rollout_ep_size, 1)
    generating = {
        "vllm_weights": 0 if is_same else engine.weights_mib,
        "vllm_activations": engine.activations_mib,
    }
    stages = stages | {"generation": stages["refit"] | _device(role, policy.held) | generating}
    return {name: terms | kept for name, terms in stages.items()}


def _pool_notes(job: Job, hardware: Hardware) -> list[str]:
    if not (generating := job.settings.rollout_gpus):
        return []
    return [
        f"`generation` is on the {generating} GPUs that only generate, and every other stage on "
        f"the {layout.training_gpus(job, hardware)} that train. The peak is the fuller pool's."
    ]
