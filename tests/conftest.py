import json
import os
import signal
import sysconfig
from dataclasses import dataclass

import pytest
from click.testing import CliRunner
from hypothesis import settings

from tests.tiny import REAL_MODEL, save_tiny_model
from tests.verl_wheel import verl_config, verl_config_folder, verl_refusals  # noqa: F401 (fixtures)

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# A command's `python` or `torchrun` is this environment's, whether or not that was activated.
os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])

# A shell's background job ignores Ctrl-C, and so would every process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"real_model", "verl_config_folder"} & set(item.fixturenames):
            item.add_marker(pytest.mark.network)


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """Nothing touches the real user's folders, not even a fixture with a wide scope."""
    folder = tmp_path_factory.mktemp("shared-home")
    (folder / "cache").mkdir()
    os.environ["VRAMPLAN_HOME"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path_factory, shared_home):
    """Each test has measurements of its own; the cache of shapes is shared."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "cache").symlink_to(shared_home / "cache")
    os.environ["VRAMPLAN_HOME"] = str(folder)
    yield folder
    os.environ["VRAMPLAN_HOME"] = str(shared_home)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a tokenizer and a chat template."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-reward"), rates=True)


@pytest.fixture(scope="session")
def real_model():
    return REAL_MODEL


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in this process. An exception that escapes it fails the test."""
    from vramplan.cli.main import main

    def invoke(*arguments, stdin=None):
        result = CliRunner().invoke(
            main, [str(a) for a in arguments], stdin, catch_exceptions=False
        )
        return Finished(result.exit_code, result.stdout, result.stderr)

    return invoke
