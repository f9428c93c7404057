"""Fixtures over verl's real wheel, which is not installed: it would pull in a GPU stack."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

from vramplan.frameworks.verl.settings import VERSION

CONFIG_FOLDER = "verl/trainer/config"


@pytest.fixture(scope="session")
def verl_config_folder(pytestconfig):
    """In the unpacked wheel, which pip fetches once into pytest's cache."""
    cache = pytestconfig.cache.mkdir(f"verl-wheel-{VERSION}")
    with FileLock(cache / "lock"):
        if not (cache / "complete").exists():
            download = ["download", "--quiet", "--no-deps", "--ignore-requires-python"]
            pip = [sys.executable, "-m", "pip", *download, "--dest", cache, f"verl=={VERSION}"]
            subprocess.run(pip, check=True)
            with zipfile.ZipFile(next(cache.glob("*.whl"))) as wheel:
                wheel.extractall(cache)
            (cache / "complete").touch()
    return cache / CONFIG_FOLDER


@pytest.fixture(scope="session")
def verl_config(verl_config_folder):
    """Composes overrides as verl does, and gives every value by its dotted key."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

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


@pytest.fixture(scope="session")
def verl_refusals(verl_config_folder, tiny_model):
    """For each list of overrides, what verl's own `validate_config` says against it, or None."""

    def refusals(launches, config_name="ppo_trainer"):
        program = Path(__file__).with_name("verl_validation.py")
        command = [sys.executable, program, verl_config_folder, tiny_model, config_name]
        finished = subprocess.run(
            command, input=json.dumps(launches), capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout.splitlines()[-1])

    return refusals
