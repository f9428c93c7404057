"""vramplan's own jobs: generation, scoring and DPO's reference log-probs."""

from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, Job, Tuning
from vramplan.core.framework import Framework
from vramplan.frameworks.builtin import engines, memory, rules, settings, space, timing


class Builtin(Framework):
    name = "builtin"
    kinds = ("generate", "score", "precompute")
    settings = settings
    memory = memory
    timing = timing
    rules = rules
    space = space
    start_up_seconds = 10
    runs_here = True
    takes_first_fit = True

    def chosen(self, job: Job, hardware: Hardware) -> Tuning:
        return {"engine": engines.choose(job, hardware)} if job.kind == "generate" else {}

    def variant(self, settings: Mapping[str, Any]) -> str:
        return settings.get("engine") or engines.OWN


FRAMEWORK = Builtin()
