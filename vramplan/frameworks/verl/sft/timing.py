"""The time of an SFT step in verl, which is an RL step's update and nothing else."""

from vramplan.core import Hardware, Job
from vramplan.core.step import Step
from vramplan.frameworks.verl import timing
from vramplan.frameworks.verl.behaviour import behaviour
from vramplan.frameworks.verl.sft.actor import as_actor, is_padded
from vramplan.frameworks.verl.tokens import step_lengths
from vramplan.memory.lengths import assumed_lengths, mean_tokens


def step(job: Job, hardware: Hardware) -> Step:
    actor = as_actor(job)
    model = timing.trained_model(job.shape, actor.settings, hardware, behaviour(actor))
    return Step(
        timing.update(actor.settings, step_lengths(actor, hardware.gpu_count), model),
        tokens=job.settings.train_batch_size * mean_tokens(actor),
        assumed={} if is_padded(job) else assumed_lengths(job),
    )
