import subprocess
import sys
import zipfile

import pytest
from filelock import FileLock
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from vramplan.frameworks.verl.settings import VERSION

CONFIG_FOLDER = "verl/trainer/config"


@pytest.fixture(scope="session")
def verl_config_folder(pytestconfig):
    """The YAML of the real wheel, which pip fetches once into pytest's cache."""
    cache = pytestconfig.cache.mkdir(f"verl-{VERSION}")
    with FileLock(cache / "lock"):
        if not (cache / "complete").exists():
            download = ["download", "--quiet", "--no-deps", "--ignore-requires-python"]
            pip = [sys.executable, "-m", "pip", *download, "--dest", cache, f"verl=={VERSION}"]
            subprocess.run(pip, check=True)
            with zipfile.ZipFile(next(cache.glob("*.whl"))) as wheel:
                names = [name for name in wheel.namelist() if name.startswith(CONFIG_FOLDER)]
                wheel.extractall(cache, [name for name in names if name.endswith(".yaml")])
            (cache / "complete").touch()
    return cache / CONFIG_FOLDER


@pytest.fixture(scope="session")
def verl_config(verl_config_folder):
    """Composes overrides as verl does, and gives every value by its dotted key."""

    def flat(tree, prefix=""):
        for name, value in tree.items():
            if isinstance(value, dict) and value:
                yield from flat(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    def composed(overrides=()):
        with initialize_config_dir(config_dir=str(verl_config_folder), version_base=None):
            config = compose("ppo_trainer", overrides=list(overrides))
        return dict(flat(OmegaConf.to_container(config, resolve=True)))

    return composed
