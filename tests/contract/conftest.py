import os
from pathlib import Path

import pytest

from tests.frameworks.nemo_rl.examples import EXAMPLES, example_text


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with the files that the printed commands name.

    NeMo RL's examples are those of the checkout in NEMO_RL_CHECKOUT, where that is set.
    """
    monkeypatch.chdir(tmp_path)
    for kind in ("dpo", "rm", "sft", "grpo"):
        Path(f"{kind}.yaml").write_text("output_dir: out\n")
    if checkout := os.environ.get("NEMO_RL_CHECKOUT"):
        Path("examples").symlink_to(Path(checkout, "examples"))
    else:
        Path("examples/configs").mkdir(parents=True)
        for kind, name in EXAMPLES.items():
            Path(f"examples/configs/{name}.yaml").write_text(example_text(kind))
    return tmp_path
