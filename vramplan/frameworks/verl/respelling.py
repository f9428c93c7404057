"""A job written back in the keys of the release, or the fork, that a script is for."""

from collections.abc import Mapping
from typing import Any

from vramplan.core import DECLARATIONS, Hardware, Job
from vramplan.core.settings import Key
from vramplan.frameworks.verl import history, keys, renames
from vramplan.frameworks.verl.compose import Composed


def respelled(
    composed: Composed, values: dict[str, Any], job: Job, hardware: Hardware
) -> dict[str, Any]:
    """`values` are by today's keys. Those that the program would refuse are left out."""
    own = {}
    for key, value in values.items():
        old_key = key.removesuffix("_per_gpu")
        if old_key != key and composed.counts_over_all_gpus(old_key):
            samples = composed.samples_in_micro_batch(renames.OVER_ALL_GPUS[old_key], job)
            own[old_key] = max(1, value // samples) * renames.data_parallel_ranks(job, hardware)
        elif key in composed.spellings:
            own[composed.spellings[key]] = value
            own |= {key: value} if key in composed.written else {}
        elif _takes(composed, key):
            own[key] = value
    if "async_training.require_batches" in composed.written:  # It insists on a batch of 0.
        own.pop("data.train_batch_size", None)
    return own


def _takes(composed: Composed, key: str) -> bool:
    if key in composed.written or key.startswith("hydra."):
        return True
    if key == keys.CRITIC_TOKENS:
        return not composed.is_before(history.ENGINE_WORKERS)
    if not history.is_tracked(key):
        return composed.start.verls is None and not composed.proof
    return key not in composed.todays


def keyless(composed: Composed, table: Mapping[str, Key]) -> set[str]:
    """The tunable settings that this program has no key for."""
    spelled = {*composed.spellings, *(f"{key}_per_gpu" for key in renames.OVER_ALL_GPUS)}
    return {
        name
        for name, key in table.items()
        if DECLARATIONS[name].tunable and key.names
        if key.names[0] not in spelled and not _takes(composed, key.names[0])
    }


def version_notes(composed: Composed) -> list[str]:
    another = "For another: --set verl_version=VERSION."
    if composed.start.verls is not None:
        folder = composed.start.folder or "this checkout"
        return [
            f"Keys and defaults are those of the config in {folder}, which is judged as verl "
            f"{composed.release}. {another}"
        ]
    if not composed.proof:
        return []
    return [
        f"From {', '.join(list(dict.fromkeys(composed.proof))[:3])}, the script is taken to be for "
        f"verl {composed.release}, and gets that release's defaults. {another}"
    ]
