"""NeMo RL: its DTensor and Megatron back ends, and the engines that generate for them."""

from vramplan.core import Hardware, Job
from vramplan.core.versions import Releases
from vramplan.frameworks.nemo_rl import export, layout, memory, rules, settings, space, timing
from vramplan.frameworks.trainer import traits
from vramplan.launch.command import Command, ReadPart, TrialPart
from vramplan.memory import inference_release, megatron_layouts, terms

_FEW_TOKENS = 4096  # Smaller passes count alike, as they do for the measured runs.


class NemoRl(Command):
    name = "nemo-rl"
    kinds = ("grpo", "ppo", "dpo", "rm", "sft")
    settings = settings
    memory = memory
    timing = timing
    rules = rules
    space = space
    export = export
    releases = {
        "nemo_rl_version": Releases(known="0.7.0", oldest="0.7", newest="0.7"),
        "vllm_version": inference_release.RELEASES,
    }
    priors = terms.TRAINER_PRIORS
    scatter = traits.SCATTER
    outside_torch = frozenset(
        {"vllm_weights", "vllm_activations", "kv_cache", "cuda_graphs", "partner_context"}
    )
    start_up_seconds = 240
    entry_points = "NeMo RL's examples/run_*.py"
    log_signs = (b"nemo_rl/",)
    implied = staticmethod(settings.implied)
    with_fixed_batch = staticmethod(layout.with_fixed_batch)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.nemo_rl import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.nemo_rl import trial

        return trial

    def traits(self, job: Job, hardware: Hardware) -> dict[str, float]:
        own = job.settings
        switches = {
            "generation on GPUs of its own": own.rollout_gpus > 0,
            "an engine other than vLLM": own.rollout_engine != "vllm",
            "fp8": own.rollout_fp8 or own.fp8_training,
            "a critic or a teacher": job.kind == "ppo" or own.distills,
        }
        tokens = {"micro-batch tokens": max(layout.training_tokens(job, hardware), _FEW_TOKENS)}
        return traits.traits(job, hardware, megatron_layouts.traits(own) | switches) | tokens


FRAMEWORK = NemoRl()
