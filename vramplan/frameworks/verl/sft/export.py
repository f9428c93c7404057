"""An SFT job as the overrides of its trainer, in the job's release."""

from collections.abc import Mapping
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.core.versions import version_of
from vramplan.frameworks.verl import export, history, megatron_keys, renames
from vramplan.frameworks.verl.settings import is_megatron
from vramplan.frameworks.verl.sft.actor import as_actor
from vramplan.frameworks.verl.sft.settings import ENTRY, MAX_LENGTH, OLD_ENTRY, own_key
from vramplan.launch.keys import shell_text

MODEL_KEYS = ("model.path", "model.partial_pretrain")
_ALWAYS_SHOWN = (MAX_LENGTH, "data.train_batch_size", "data.max_token_len_per_gpu")


def config(job: Job, hardware: Hardware) -> dict[str, Any]:
    actors = export.config(as_actor(job), hardware)
    values = {own: value for key, value in actors.items() if (own := own_key(key))}
    values[MAX_LENGTH] = job.settings.max_length
    if job.settings.fsdp_sft_trainer:
        values = {renames.OLD_SFT_KEYS.get(key, key): value for key, value in values.items()}
    groups = dict.fromkeys(("engine", "optim"), "megatron") if is_megatron(job.settings) else {}
    return groups | accepted(job, values)


def accepted(job: Job, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the job's trainer has a key for."""
    known = _defaults(job)
    return {k: values[k] for k in sorted(values) if k in known or megatron_keys.is_open(k)}


def launch_text(job: Job, hardware: Hardware) -> str:
    defaults = _defaults(job)
    needed = {
        key: value
        for key, value in config(job, hardware).items()
        if key in _ALWAYS_SHOWN or defaults.get(key) != value
    }
    comment = "# Add your own data.train_files and trainer.default_local_dir.\n"
    launcher = ["--standalone"]
    if hardware.nodes > 1:
        comment += "# On each node; add torchrun's --node_rank and --master_addr.\n"
        launcher = [f"--nnodes={hardware.nodes}"]
    entry = OLD_ENTRY if job.settings.fsdp_sft_trainer else ENTRY
    head = ["torchrun", *launcher, f"--nproc_per_node={hardware.gpus_per_node}", "-m", entry]
    return comment + shell_text(head, export.arguments(needed))


def _defaults(job: Job) -> Mapping[str, Any]:
    tree = "sft_megatron" if is_megatron(job.settings) else "sft"
    tree = "old_sft" if job.settings.fsdp_sft_trainer else tree
    return history.defaults(tree, history.release_for(tree, version_of(job, "verl_version")))
