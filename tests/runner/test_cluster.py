import json
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.runner import loopback_cluster
from tests.runner.running import (
    assert_equal_up_to_rounding,
    generate_arguments,
    journalled,
    read_rows,
    started,
    wait_until,
)
from vramplan.devices.process import Supervised

pytestmark = pytest.mark.slow

pytest.importorskip("ray")


@pytest.fixture
def cluster():
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        env = loopback_cluster.environment(folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with Supervised([sys.executable, loopback_cluster.__file__], env=env, **pipes) as nodes:
            address = next(line.split()[1] for line in nodes.stdout if line.startswith("address "))
            assert address.startswith("127.0.0.1:")
            yield nodes, address, env


def actors(nodes):
    found = []
    for process in psutil.Process(nodes.pid).children(recursive=True):
        try:
            if "ReplicaActor" in " ".join(process.cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found


def test_a_node_that_dies_midway_loses_nothing(cluster, questions, tiny_model, unbroken, tmp_path):
    nodes, address, env = cluster
    out = tmp_path / "out.jsonl"
    more = ("--ray", address, "--set", "max_num_seqs=4")
    with started(generate_arguments(questions, tiny_model, out, *more), env) as run:
        wait_until(lambda: journalled(out) > 20, run)
        assert len(actors(nodes)) == 2
        print("kill the second node", file=nodes.stdin, flush=True)
        printed, messages = run.communicate(timeout=240)
    assert "stopped (on 127.0.0.1" in messages
    assert json.loads(printed)["peak_mib"] > 100
    assert_equal_up_to_rounding(read_rows(out), unbroken[1])
    wait_until(lambda: not actors(nodes), seconds=30)


def test_an_address_with_no_cluster_is_refused_at_once(cli, questions, tiny_model, tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        finished = cli(*generate_arguments(questions, tiny_model, tmp_path / "o", "--ray", address))
    assert (finished.status, "Cannot join the Ray cluster" in finished.stderr) == (2, True)
    assert not list(tmp_path.iterdir())
