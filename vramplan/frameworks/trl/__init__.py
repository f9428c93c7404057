"""TRL's DPO, reward, SFT and GRPO trainers."""

from typing import TYPE_CHECKING

from vramplan.core import Hardware, Job, Tuning
from vramplan.core.versions import Releases
from vramplan.frameworks.trainer import batch, traits
from vramplan.frameworks.trainer.defaults import TORCH_RELEASES
from vramplan.frameworks.trl import export, history, memory, rules, settings, space, timing
from vramplan.frameworks.trl import releases as by_release
from vramplan.launch.command import LivePart, ReadPart, Steerable, TrialPart
from vramplan.memory import inference_release, terms

if TYPE_CHECKING:
    from vramplan.launch.launches import Launch


class Trl(Steerable):
    name = "trl"
    kinds = ("dpo", "rm", "sft", "grpo")
    settings = settings
    memory = memory
    timing = timing
    rules = rules
    space = space
    export = export
    releases = {
        "trl_version": Releases(known=history.KNOWN, oldest="0.9", newest="1.20"),
        "transformers_version": Releases(
            known=history.KNOWN_TRANSFORMERS, oldest="4.39", newest="5.27"
        ),
        "vllm_version": inference_release.RELEASES,
        "torch_version": TORCH_RELEASES,
        "peft_version": Releases(known="0.22.0", oldest="0.5", newest="0.22"),
        "accelerate_version": Releases(known="1.16.0", oldest="0.24", newest="1.16"),
    }
    priors = terms.TRAINER_PRIORS
    scatter = traits.SCATTER
    start_up_seconds = 20
    cuts_prompts = False
    templates_text = False
    entry_points = "trl dpo|grpo|sft|reward, or a program with its flags"
    backend_keys = ("fsdp", "fsdp_config", "deepspeed", "accelerator_config")
    log_signs = (b"/trl/",)
    implied = staticmethod(settings.implied)
    with_fixed_batch = staticmethod(batch.pin_batch)
    epoch_steps = staticmethod(batch.epoch_steps)

    def reader(self) -> ReadPart:
        from vramplan.frameworks.trl import read

        return read

    def trial(self) -> TrialPart:
        from vramplan.frameworks.trl import trial

        return trial

    def live(self) -> LivePart:
        from vramplan.frameworks.trl import live

        return live

    def takes(self, program: "Launch") -> bool:
        from vramplan.frameworks.trl import programs

        return programs.takes(program)

    def traits(self, job: Job, hardware: Hardware) -> dict[str, float]:
        is_chunked = job.kind != "rm" and by_release.loss_head(job) in ("chunks", "tiles")
        is_trls = not by_release.is_other_trainer(job)
        own = {
            "TRL's chunked loss": is_chunked,
            "TRL's DPO trainer": is_trls and job.kind == "dpo",
            "TRL 1.x": is_trls and history.release_of(job) >= (1, 0),
        }
        return traits.traits(job, hardware, own)

    def unsaid(self, job: Job) -> Tuning:
        """No field caps a prompt; the user's config says if it evaluates, and what the data is."""
        values = job.to_dict()
        names = ("max_prompt_length", "per_device_eval_batch_size", "ref_logps_given")
        return {name: values[name] for name in names if values.get(name)}


FRAMEWORK = Trl()
