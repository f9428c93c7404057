"""vramplan's own engines, for generation, scoring and DPO's reference log-probs."""

from vramplan.core.framework import Framework
from vramplan.frameworks.builtin import memory, rules, settings, space


class Builtin(Framework):
    name = "builtin"
    kinds = ("generate", "score", "precompute")
    settings = settings
    memory = memory
    rules = rules
    space = space
    start_up_seconds = 10
    runs_here = True
    takes_first_fit = True


FRAMEWORK = Builtin()
