from vramplan.frameworks import axes


def ladders(job, hardware):
    return [axes.grid(job, actor_micro_batch=axes.batch_sizes(job.settings.train_batch_size, 64))]


def side_ladders(job, hardware, tuning):
    return []


def handicap(job):
    return 0


def why(job, hardware):
    return "the fewest passes"
