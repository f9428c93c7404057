from vramplan.frameworks import axes


def ladders(job, hardware):
    return [axes.grid(job, actor_micro_batch=axes.batch_sizes(job.settings.train_batch_size, 64))]


def side_ladders(job, hardware, tuning):
    return []


def cost(job, hardware):
    return 1 / job.settings.actor_micro_batch


def why(job, hardware):
    return "the fewest passes"
