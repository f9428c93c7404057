"""vLLM's server: `vllm serve`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vramplan.core import Measurement
from vramplan.frameworks.vllm import export, memory, rules, settings, space, timing
from vramplan.launch.command import Command, ReadPart, TrialPart
from vramplan.memory import inference_release


class Vllm(Command):
    name = "vllm"
    kinds = ("serve",)
    settings = settings
    memory = memory
    timing = timing
    rules = rules
    space = space
    export = export
    releases = {"vllm_version": inference_release.RELEASES._replace(oldest="0.6")}
    start_up_seconds = 60
    sets_own_margin = True
    entry_points = "vllm serve"
    backend_keys = ("tensor_parallel_size", "data_parallel_size")
    log_signs = (b"/vllm/", b"(APIServer", b"(EngineCore")
    card_defaults = staticmethod(settings.server_defaults)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.vllm import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.vllm import trial

        return trial

    def is_ready(self, line: str) -> bool:
        return bool(re.search(r"Application startup complete|Starting vLLM (?:API )?server", line))

    def measurements_from_log(
        self, path: Path, card: str | None, model: str | None, settings: Mapping[str, Any]
    ) -> Sequence[Measurement]:
        from vramplan.frameworks.vllm.startup import measurements_from_log

        return measurements_from_log(path, card, model, settings)


FRAMEWORK = Vllm()
