"""LLaMA-Factory's pretraining, SFT, DPO and reward stages."""

from typing import TYPE_CHECKING

from vramplan.core import Hardware, Job, Tuning
from vramplan.core.versions import Releases
from vramplan.frameworks.llama_factory import (
    export,
    history,
    memory,
    rules,
    settings,
    space,
    timing,
)
from vramplan.frameworks.trainer import batch, traits
from vramplan.frameworks.trainer.defaults import TORCH_RELEASES
from vramplan.launch.command import Command, ReadPart, TrialPart
from vramplan.memory import terms

if TYPE_CHECKING:
    from vramplan.launch.launches import Launch


class LlamaFactory(Command):
    name = "llama-factory"
    kinds = ("sft", "dpo", "rm")
    settings = settings
    memory = memory
    timing = timing
    rules = rules
    space = space
    export = export
    releases = {
        "llamafactory_version": Releases(known=history.KNOWN, oldest="0.8", newest="0.9"),
        "torch_version": TORCH_RELEASES,
    }
    priors = terms.TRAINER_PRIORS
    scatter = traits.SCATTER
    start_up_seconds = 40
    entry_points = "llamafactory-cli train"
    backend_keys = ("fsdp", "fsdp_config", "deepspeed", "accelerator_config")
    log_signs = (b"llamafactory",)
    implied = staticmethod(settings.implied)
    with_fixed_batch = staticmethod(batch.pin_batch)
    epoch_steps = staticmethod(batch.epoch_steps)
    claims = staticmethod(history.is_its_own)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.llama_factory import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.llama_factory import trial

        return trial

    def takes(self, program: "Launch") -> bool:
        from vramplan.frameworks.llama_factory import commands

        return commands.takes(program)

    def refuses_overrides(self, launch: "Launch") -> str | None:
        from vramplan.frameworks.llama_factory import commands

        return commands.refuses_overrides(launch)

    def needs_bf16(self, job: Job) -> bool:
        return job.settings.pure_bf16 or bool(job.settings.bf16)

    def traits(self, job: Job, hardware: Hardware) -> dict[str, float]:
        is_partial = job.settings.freeze_trainable_layers or job.settings.lora_modules_to_save
        own = {"training some modules whole": bool(is_partial), "v1": job.settings.v1_trainer}
        return traits.traits(job, hardware, own)

    def unsaid(self, job: Job) -> Tuning:
        """No key names a library's version, and the user's config says whether it evaluates."""
        names = (*history.LIBRARIES, "per_device_eval_batch_size")
        return {name: job.given[name] for name in names if name in job.given}


FRAMEWORK = LlamaFactory()
