"""A few steps of the user's own SFT command, and whether they were the worst case."""

from pathlib import Path
from typing import Any

from vramplan.core import Hardware, Job
from vramplan.frameworks.verl import trial
from vramplan.frameworks.verl.sft import export
from vramplan.frameworks.verl.sft.actor import is_padded


def config(job: Job, hardware: Hardware, scratch: Path) -> dict[str, Any]:
    """verl saves after its last step whatever it is told, so the checkpoint is left empty."""
    values = {
        "trainer.logger": ["console"],
        "trainer.resume_mode": "disable",
        "trainer.save_freq": -1,
        "trainer.test_freq": -1,
        "trainer.default_hdfs_dir": None,
        "trainer.total_training_steps": trial.STEPS,
        "trainer.total_epochs": trial.STEPS,
        "trainer.default_local_dir": str(scratch / "checkpoints"),
        "checkpoint.save_contents": [],
        "trainer.checkpoint.save_contents": [],
    }
    return export.accepted(job, values) | {"hydra.run.dir": str(scratch / "hydra")}


def doubt(job: Job, log: Path, scratch: Path) -> str | None:
    if not (job.settings.use_dynamic_bsz or is_padded(job)):
        return (
            "rows stay as the data has them, so two steps seldom meet the fullest micro-batch; "
            "with use_dynamic_bsz=true a budget fills every pass"
        )
    return trial.doubt_of_run(job, log, scratch, export.config(job, Hardware("80GiB")))
