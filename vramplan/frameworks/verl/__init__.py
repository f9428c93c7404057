"""verl: `python -m verl.trainer.main_ppo`, with FSDP or Megatron, and vLLM or SGLang."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vramplan.core import Job
from vramplan.core.settings import Tuning, Value
from vramplan.core.versions import Releases
from vramplan.frameworks.verl import export, fitted, keys, memory, rules, settings, space
from vramplan.frameworks.verl.settings import ACTOR, ENTRY, VERSION
from vramplan.launch.command import Command, ReadPart, TrialPart
from vramplan.memory import inference
from vramplan.memory.lengths import cap_tokens

if TYPE_CHECKING:
    from vramplan.launch.launches import Launch


class Verl(Command):
    name = "verl"
    kinds = ("grpo", "ppo")
    settings = settings
    memory = memory
    rules = rules
    space = space
    export = export
    releases = {
        "verl_version": Releases(known=VERSION, oldest="0.2", newest="0.10"),
        # The one that was measured, which needs a little more than the newest.
        "vllm_version": inference.RELEASES._replace(known="0.18.0"),
    }
    priors = fitted.PRIORS
    outside_torch, cached = fitted.OUTSIDE_TORCH, fitted.CACHED
    kinds_share_terms = True
    start_up_seconds = 340  # RLVRAMBench's runs of one step
    entry_points = ENTRY
    log_signs = (b"verl/", b"actor_rollout_ref", b"(TaskRunner", b"(WorkerDict", b"vLLMHttpServer")
    backend_keys = (keys.ENGINE, f"{ACTOR}.strategy", "critic.strategy", "model_engine")
    # verl hides vLLM's memory lines unless the level is already exported.
    trial_env = {"VLLM_LOGGING_LEVEL": "INFO"}
    with_fixed_batch = staticmethod(space.with_default_batch)
    traits = staticmethod(fitted.traits)
    seen_during = staticmethod(fitted.seen_during)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.verl import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.verl import trial

        return trial

    def takes(self, program: "Launch") -> bool:
        """A program of any name that is given the overrides of verl's config."""
        return any(
            each.text.lstrip("+").startswith("actor_rollout_ref.") for each in program.arguments
        )

    def implied(self, given: Mapping[str, Value]) -> Mapping[str, Value]:
        return settings.implied(given)

    def needs_bf16(self, job: Job) -> bool:
        """Always: verl computes in bf16, with FlashAttention-2, however the weights are stored."""
        return True

    def needless(self, job: Job) -> Tuning:
        """Shards over all GPUs, and requests of the caps where vLLM holds the whole context."""
        is_longer = (job.settings.max_model_len or 0) > cap_tokens(job)
        shards: Tuning = {"fsdp_size": -1} if (job.settings.fsdp_size or 0) > 0 else {}
        return shards | ({"max_model_len": cap_tokens(job)} if is_longer else {})


FRAMEWORK = Verl()
