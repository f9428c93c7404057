"""NeMo RL: its DTensor back end, with a colocated vLLM for GRPO."""

from vramplan.core.versions import Releases
from vramplan.frameworks.nemo_rl import export, memory, rules, settings
from vramplan.frameworks.trainer import batch, space, traits
from vramplan.launch.command import Command, ReadPart, TrialPart
from vramplan.memory import inference, terms


class NemoRl(Command):
    name = "nemo-rl"
    kinds = ("grpo", "dpo", "rm", "sft")
    settings = settings
    memory = memory
    rules = rules
    space = space
    export = export
    releases = {
        "nemo_rl_version": Releases(known="0.7.0", oldest="0.7", newest="0.7"),
        "vllm_version": inference.RELEASES,
    }
    priors = terms.TRAINER_PRIORS
    scatter = traits.SCATTER
    outside_torch = frozenset({"vllm_weights", "vllm_activations", "kv_cache", "cuda_graphs"})
    start_up_seconds = 240
    entry_points = "NeMo RL's examples/run_*.py"
    log_signs = (b"nemo_rl/",)
    traits = staticmethod(traits.traits)
    with_fixed_batch = staticmethod(batch.pin_batch)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.nemo_rl import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.nemo_rl import trial

        return trial


FRAMEWORK = NemoRl()
