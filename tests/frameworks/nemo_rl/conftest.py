import pytest

from tests.frameworks.nemo_rl.examples import base_text
from vramplan.frameworks.nemo_rl import read as nemo_rl


@pytest.fixture
def recipe(tmp_path):
    """Writes a file that inherits from an example."""

    def write(text, kind="grpo"):
        (tmp_path / "base.yaml").write_text(base_text(kind))
        path = tmp_path / "recipes" / "mine.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"defaults: ../base.yaml\n{text}")
        return path

    return write


@pytest.fixture
def read(recipe):
    return lambda text, kind="grpo", env=None: nemo_rl.read(recipe(text, kind), env or {})
