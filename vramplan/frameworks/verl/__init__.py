"""verl: `main_ppo` with FSDP or Megatron and vLLM or SGLang, and the SFT trainers."""

from typing import TYPE_CHECKING

from vramplan.core import Job
from vramplan.core.settings import Tuning
from vramplan.core.versions import Releases
from vramplan.frameworks.verl import fitted, keys
from vramplan.frameworks.verl import kinds as by_kind
from vramplan.frameworks.verl.settings import ACTOR, ENTRY, VERSION, implied
from vramplan.launch.command import Command, ReadPart, TrialPart
from vramplan.memory import inference_release
from vramplan.memory.lengths import cap_tokens

if TYPE_CHECKING:
    from vramplan.launch.launches import Launch
    from vramplan.launch.reading import LoggedCommand


class Verl(Command):
    name = "verl"
    kinds = ("grpo", "ppo", "sft")
    side_kinds = ("sft",)
    settings = by_kind
    memory = by_kind
    timing = by_kind
    rules = by_kind
    space = by_kind
    export = by_kind
    releases = {
        "verl_version": Releases(known=VERSION, oldest="0.2", newest="0.10"),
        # The one that was measured, which needs a little more than the newest.
        "vllm_version": inference_release.RELEASES._replace(known="0.18.0"),
    }
    priors = fitted.PRIORS
    outside_torch, cached = fitted.OUTSIDE_TORCH, fitted.CACHED
    kinds_share_terms = True
    start_up_seconds = 340  # RLVRAMBench's runs of one step
    entry_points = f"{ENTRY}, its recipes or its SFT trainers"
    log_signs = (b"verl/", b"actor_rollout_ref", b"(TaskRunner", b"(WorkerDict", b"vLLMHttpServer")
    backend_keys = (
        *(keys.ENGINE, f"{ACTOR}.strategy", "critic.strategy", "model_engine"),
        *("engine", "optim", "engine.strategy", "model.strategy"),
    )
    # verl hides vLLM's memory lines unless the level is already exported.
    trial_env = {"VLLM_LOGGING_LEVEL": "INFO"}
    implied = staticmethod(implied)
    with_fixed_batch = staticmethod(by_kind.with_default_batch)
    traits = staticmethod(by_kind.traits)
    seen_during = staticmethod(fitted.seen_during)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.verl import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.verl import trials

        return trials

    def command_in_log(self, log: str) -> "LoggedCommand | None":
        from vramplan.frameworks.verl import logs

        return logs.command_in(log)

    def takes(self, program: "Launch") -> bool:
        """A program of any name that is given the overrides of verl's config."""
        return any(
            each.text.lstrip("+").startswith("actor_rollout_ref.") for each in program.arguments
        )

    def needs_bf16(self, job: Job) -> bool:
        """Always: verl computes in bf16, with FlashAttention-2, however the weights are stored."""
        return True

    def needless(self, job: Job) -> Tuning:
        """Shards over all GPUs, and requests of the caps where vLLM holds the whole context."""
        is_longer = job.kind != "sft" and (job.settings.max_model_len or 0) > cap_tokens(job)
        shards: Tuning = {"fsdp_size": -1} if (job.settings.fsdp_size or 0) > 0 else {}
        return shards | ({"max_model_len": cap_tokens(job)} if is_longer else {})


FRAMEWORK = Verl()
