"""A made-up trainer, `toy sft model=... micro=...`: all that a new framework has to write."""

from tests.toy import export, memory, read, rules, settings, space, timing, trial
from vramplan.launch.command import Command, ReadPart, TrialPart


class Toy(Command):
    name = "toy"
    kinds = ("sft",)
    settings = settings
    memory = memory
    timing = timing
    rules = rules
    space = space
    export = export
    start_up_seconds = 1
    entry_points = "toy sft"
    log_signs = (b"/toy/",)

    def reader(self) -> ReadPart:
        return read

    def trial(self) -> TrialPart:
        return trial


FRAMEWORK = Toy()
