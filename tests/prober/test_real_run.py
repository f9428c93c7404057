"""`vramplan run PLAN -- COMMAND`."""

import signal
import subprocess
import sys

import pytest

import vramplan
from vramplan.core import store

pytestmark = pytest.mark.slow


def test_it_launches_the_confirmed_overrides_and_records_the_peak(space, capfd, caplog):
    command, plan = space.command(base_mib=space.cap_mib // 2), space.plan
    plan.job = plan.job.replace(actor_micro_batch=4)
    vramplan.probe(plan, command=command)
    caplog.clear()
    launched = vramplan.run(plan, command=command)
    assert (launched.exit_status, space.launches[-1]["pairs"]) == (0, 4)
    assert "--max_steps" not in space.launches[-1]["argv"]
    assert capfd.readouterr().out.count("'loss'") == 5
    assert "confirm" not in caplog.text
    assert launched.peak_mib > space.cap_mib // 2
    assert space.is_trainers_peak(launched.peak_mib)
    assert plan.last_run.peak_mib == launched.peak_mib
    assert (store.load()[-1].source, store.load()[-1].peak_mib) == ("run", launched.peak_mib)


def test_a_failure_passes_on_its_status_and_teaches_nothing(cli, space):
    result = cli("run", space.path, "--", *space.command("crash"))
    assert result.status == 1
    assert "KeyError" in result.stderr
    assert "not confirmed here" in result.stderr
    assert store.load() == []


def test_a_command_that_never_trained_teaches_nothing(space):
    assert vramplan.run(space.plan, command=space.command("idle")).exit_status == 0
    assert store.load() == []


def test_json_is_alone_on_stdout(cli, space):
    result = cli("run", space.path, "--json", "--", *space.command(base_mib=100))
    assert result.json["peak_mib"] > 100
    assert space.is_trainers_peak(result.json["peak_mib"])
    assert "'loss'" in result.stderr


def test_a_signal_reaches_the_trainer_which_decides_the_exit_status(space):
    arguments = ["run", space.path, "--", *space.command("checkpoint")]
    with subprocess.Popen(
        [sys.executable, "-m", "vramplan", *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        space.wait_for_launches(1)
        process.send_signal(signal.SIGTERM)
        assert "saved a checkpoint" in process.communicate()[0]
    assert process.returncode == space.plan.last_run.exit_status == 7
