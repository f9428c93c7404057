from vramplan.core.step import Step
from vramplan.memory.parallel import ParallelLayout
from vramplan.memory.timing import passes
from vramplan.memory.timing.trained_model import TrainedModel


def step(job, hardware):
    settings, tokens = job.settings, job.settings.max_length
    model = TrainedModel.of(job.shape, settings, hardware, ParallelLayout(gpus=1))
    batch = passes.batch_of(settings.train_batch_size, settings.actor_micro_batch, tokens, tokens)
    return Step(passes.training("update", model, batch), settings.train_batch_size * tokens)
