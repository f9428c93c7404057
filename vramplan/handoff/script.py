"""TRL's own `dpo` script and launch rules, with the trainer that reads a precompute folder."""

import functools
import logging
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from vramplan.core import InputError, RunError
from vramplan.handoff import checks
from vramplan.inputs import Provenance

logger = logging.getLogger(__name__)


def train(folder: Path, arguments: list[str], own_flags: list[str]) -> str | None:
    """Run `trl dpo ARGUMENTS` on the folder's rows.

    Returns the output folder in the main training process; None in the other ranks, and in a
    process that only launched them. `own_flags` are this command's, to give to the ranks.
    """
    provenance = checks.require_provenance(folder)
    from vramplan.handoff.trainer import DPOTrainer

    script, config, model, mixture, of_yaml, of_command = _parse(arguments, provenance)
    checks.refuse_other_config(folder, provenance, config)
    if not model.model_name_or_path:
        model.model_name_or_path = provenance.model
    if "LOCAL_RANK" not in os.environ:
        command = ["-m", "vramplan", "train-dpo", str(folder.resolve()), *own_flags]
        if _launch([*of_yaml, *of_command], [*command, *_without(of_command, arguments)]):
            return None
    if script.dataset_name or mixture.datasets:
        logger.info("Training on the rows in %s, in place of the config's dataset.", folder)

    from trl.scripts import dpo

    # The script then asks `get_dataset` for its splits, and None means the folder's.
    script.dataset_name, mixture.datasets = None, [folder]
    with patch.multiple(
        "trl",
        DPOTrainer=functools.partial(DPOTrainer, precomputed=folder),
        get_dataset=lambda _: defaultdict(lambda: None),
    ):
        is_main = config.process_index == 0
        dpo.main(script, config, model, mixture)
    return str(config.output_dir) if is_main else None


def _parse(arguments: list[str], made: Provenance) -> tuple[Any, ...]:
    """The script's four dataclasses, then what it does not know of the YAML and of the command."""
    from trl.scripts import dpo

    parser = dpo.make_parser(prog="vramplan train-dpo")
    parser.set_defaults(max_length=made.max_length)
    try:
        return tuple(
            parser.parse_args_and_config(
                arguments, return_remaining_strings=True, separate_remaining_strings=True
            )
        )
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"TRL refuses the config: {error}") from error


def _without(removed: list[str], arguments: list[str]) -> list[str]:
    """The arguments less `removed`, which is a subsequence of them."""
    pending = removed[::-1]
    return [one for one in arguments if not (pending and one == pending[-1] and pending.pop())]


def _launch(launcher_arguments: list[str], command: list[str]) -> bool:
    """Start the ranks as `trl dpo` would, and wait. False where this process is the only rank."""
    import torch
    from accelerate.commands import config, launch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from trl.cli.accelerate_config import resolve_accelerate_config_argument

    _, not_torchruns = run.get_args_parser().parse_known_args([*launcher_arguments, *command])
    device_count = max(torch.accelerator.device_count(), 1)
    try:
        if not_torchruns or (not launcher_arguments and Path(config.default_config_file).is_file()):
            resolved = resolve_accelerate_config_argument(launcher_arguments)
            launch.launch_command(launch.launch_command_parser().parse_args([*resolved, *command]))
        elif launcher_arguments or device_count > 1:
            run.main(["--nproc_per_node", str(device_count), *launcher_arguments, *command])
        else:
            return False
    except (ChildFailedError, subprocess.CalledProcessError) as error:
        raise RunError("A training process failed. Its own message is above.") from error
    return True
