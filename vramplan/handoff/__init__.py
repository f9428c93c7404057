"""From `run precompute` to TRL: the folder that is written, and the trainer that reads it."""

from typing import TYPE_CHECKING

from vramplan.handoff.folder import training_hint, write_provenance, write_split
from vramplan.inputs.provenance import PROVENANCE_FILE

if TYPE_CHECKING:
    from vramplan.handoff.trainer import DPOTrainer

__all__ = ["PROVENANCE_FILE", "DPOTrainer", "training_hint", "write_provenance", "write_split"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The trainer, loaded only when it is asked for: TRL is an extra, and slow to import."""
        if name != "DPOTrainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from vramplan.handoff.trainer import DPOTrainer

        return DPOTrainer
