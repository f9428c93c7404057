"""A job's launch, by whichever framework it names."""

from vramplan.launch.command import command_of


def config(job, hardware):
    return command_of(job).export.config(job, hardware)


def overrides(job, hardware):
    return command_of(job).overrides(job, hardware)


def launch_text(job, hardware):
    return command_of(job).export.launch_text(job, hardware)


def trial_overrides(job, hardware, scratch):
    tool = command_of(job)
    changes = tool.trial().config(job, hardware, scratch)
    return tool.export.arguments(config(job, hardware) | changes)


def trial_doubt(job, log, scratch):
    return command_of(job).trial().doubt(job, log, scratch)
