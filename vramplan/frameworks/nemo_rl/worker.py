"""One of a job's models, and what each back end must say of the GPU that holds it."""

from dataclasses import dataclass, replace
from typing import Protocol

from vramplan.core import Hardware, Job, ModelShape, Settings, Terms
from vramplan.core.models import load_shape
from vramplan.frameworks.nemo_rl import layout
from vramplan.memory.parallel import ParallelLayout


class PolicyWorker(Protocol):
    """Bytes on its fullest GPU. `tokens` are those of a whole micro-batch."""

    @property
    def held(self) -> Terms:
        """Between two steps."""

    @property
    def host_bytes(self) -> float:
        """What it keeps in host RAM even while it trains."""

    def inference(self, tokens: int, *, with_state: bool) -> Terms:
        """A pass without gradients: beside the weights alone, or beside all that is held."""

    def training(self, tokens: int) -> Terms: ...

    def optimizer_step(self) -> Terms: ...

    def largest_block(self, tokens: int) -> float: ...


@dataclass(frozen=True, kw_only=True)
class ModelRole:
    """The policy, the critic or the teacher, on the GPUs that train."""

    job: Job
    shape: ModelShape
    settings: Settings
    pool: Hardware
    micro_batches: int
    has_vocabulary_head: bool

    @property
    def layout(self) -> ParallelLayout:
        return ParallelLayout.of(self.settings, self.pool.gpu_count)


def policy_role(job: Job, hardware: Hardware) -> ModelRole:
    settings = job.settings
    if settings.distills:  # Its loss takes all logits in fp32, whatever the config says.
        settings = replace(settings, logprob_chunk_size=None, loss_head=None)
    return ModelRole(
        job=job,
        shape=job.shape,
        settings=settings,
        pool=layout.training_pool(job, hardware),
        micro_batches=layout.micro_batches(job, hardware),
        has_vocabulary_head=job.kind != "rm",
    )


def partner_role(job: Job, hardware: Hardware) -> ModelRole | None:
    """PPO's critic, or the teacher. It has the policy's back end and GPUs, and a layout of its own.

    Sequence parallelism is counted only where experts demand it.
    """
    own = job.settings
    if not (job.kind == "ppo" or own.distills):
        return None
    policy, model = policy_role(job, hardware), own.critic_model or own.teacher_model
    shape = load_shape(model, own.trust_remote_code) if model else job.shape
    checkpoints = own.critic_gradient_checkpointing
    settings = replace(
        policy.settings,
        train_tp_size=own.partner_tp_size,
        train_cp_size=own.partner_cp_size,
        train_pp_size=own.partner_pp_size,
        train_ep_size=own.partner_ep_size,
        tp_sequence_parallel=bool(shape.experts),
        gradient_checkpointing=own.gradient_checkpointing if checkpoints is None else checkpoints,
        first_stage_layers=None,
        last_stage_layers=None,
        fsdp_replicas=1,
        lora_rank=0,
        parameter_offload=False,
        optimizer_cpu_fraction=0,
        recompute_modules=None,
    )
    return replace(
        policy,
        shape=shape,
        settings=settings,
        micro_batches=max(2, own.partner_pp_size, policy.micro_batches),
        has_vocabulary_head=own.distills,
    )
