from vramplan.launch.hydra import override
from vramplan.launch.keys import shell_text, written

MODEL_KEYS = ("model",)


def config(job, hardware):
    return {"model": job.model, **written(job)}


def arguments(values):
    return [override(key, value) for key, value in values.items()]


def launch_text(job, hardware):
    return shell_text(["toy", "sft"], arguments(config(job, hardware)))
