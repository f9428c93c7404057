"""`vramplan probe PLAN -- COMMAND` on the CPU, with real processes under a real cap."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import vramplan
from vramplan import prober
from vramplan.core import store
from vramplan.prober.budget import Budget

pytestmark = pytest.mark.slow


def outcomes(result):
    return [trial["outcome"] for trial in result.json["trials"]]


def test_one_launch_confirms_the_pick_and_a_second_probe_launches_nothing(cli, space):
    pick = space.plan.best.tuned
    result = cli("probe", space.path, "--json", "--", *space.command(base_mib=200))
    assert (result.status, result.json["confirmed"]) == (0, True)
    [trial] = result.json["trials"]
    assert trial["outcome"] == "within_margin"
    assert trial["settings"].items() >= pick.items()
    assert trial["peak_mib"] > 200
    assert space.is_trainers_peak(trial["peak_mib"])
    assert "Sampling memory of cpu on" in result.stderr

    plan = space.plan
    assert plan.confirmed.tuned == pick
    assert "torch" in plan.confirmed.environment
    assert max(plan.timeline.device_mib[0]) > 200
    [measurement] = store.load()
    assert (measurement.source, measurement.peak_mib) == ("probe", trial["peak_mib"])

    again = cli("probe", space.path, "--", *space.command(base_mib=200))
    assert (again.status, len(space.launches)) == (0, 1)
    assert "Confirmed on" in again.stdout


def test_a_trial_leaves_no_output_behind(cli, space):
    cli("probe", space.path, "--", *space.command())
    arguments = space.launches[0]["argv"]
    assert not Path(arguments[arguments.index("--output_dir") + 1]).parent.exists()
    assert {path.name for path in space.folder.iterdir()} == {
        "plan.yaml",
        "launches.jsonl",
        "peaks",
    }


def test_past_the_cap_it_steps_down_and_keeps_the_effective_batch(cli, space):
    result = cli("probe", space.path, "--json", "--", *space.command_that_fits_four_pairs())
    assert outcomes(result)[0] == "memory_failure"
    assert result.json["confirmed"]
    settings = space.plan.settings
    assert (settings["actor_micro_batch"], settings["gradient_accumulation_steps"]) == (4, 2)
    failed = [each for each in space.plan.candidates if each.tuned["actor_micro_batch"] == 8]
    assert [each.prediction.approved for each in failed] == [False]
    assert [each.outcome for each in store.load()] == outcomes(result)


def test_above_the_margin_does_not_confirm_and_attempts_are_hard(cli, space):
    command = space.command(base_mib=round(0.95 * space.cap_mib))
    result = cli("probe", space.path, "--attempts", 1, "--json", "--", *command)
    assert (result.status, outcomes(result)) == (1, ["above_margin"])
    assert len(space.launches) == 1
    assert space.plan.confirmed is None


@pytest.mark.parametrize("behaviour", ["stubborn", "flood"])
def test_the_budget_holds_and_ends_only_its_own_tree(cli, space, budget_runs_once, behaviour):
    """Left alone, one trainer would succeed after a minute, and the other never end."""
    budget_runs_once(lambda: space.launches)
    with subprocess.Popen(["sleep", "60"]) as bystander:
        result = cli(
            "probe", space.path, "--budget", "4s", "--json", "--", *space.command(behaviour)
        )
        assert bystander.poll() is None
        bystander.kill()
    assert (result.status, outcomes(result)) == (1, ["timeout"])
    assert "may not hold one trial" in result.stderr
    assert not any(map(psutil.pid_exists, space.launches[0]["pids"]))
    assert store.load() == []


def test_a_budget_counts_from_its_start_and_keeps_time_back_to_stop():
    assert 0 < Budget(7200, started=time.monotonic() - 3600).left_seconds < 3600
    assert Budget(3600, started=time.monotonic() - 3599.9).left_seconds < 0


def test_an_out_of_memory_that_hangs_is_a_memory_failure(cli, space):
    result = cli("probe", space.path, "--attempts", 1, "--json", "--", *space.command("oom"))
    [trial] = result.json["trials"]
    assert trial["outcome"] == "memory_failure"
    assert "Tried to allocate 2.00 GiB" in trial["message"]
    assert not psutil.pid_exists(space.launches[0]["pids"][0])


def test_a_trial_is_not_failed_by_its_own_output(cli, space):
    result = cli("probe", space.path, "--json", "--", *space.command("chatty"))
    assert (result.status, outcomes(result)) == (0, ["within_margin"])


def test_another_error_stops_the_probe_shows_the_log_and_teaches_nothing(cli, space):
    result = cli("probe", space.path, "--json", "--", *space.command("crash"))
    assert (result.status, outcomes(result)) == (1, ["error"])
    assert "  KeyError: [bold]'chosen'\n" in result.stderr
    assert store.load() == []
    with pytest.raises(vramplan.RunError, match="KeyError"):
        vramplan.probe(space.plan, command=space.command("crash"))


def test_exit_status_zero_without_steps_confirms_nothing(cli, space):
    result = cli("probe", space.path, "--json", "--", *space.command("idle"))
    assert (result.status, outcomes(result)) == (1, ["error"])
    assert "confirms nothing" in result.stderr
    assert store.load() == []


def test_an_interrupted_probe_keeps_its_trials_and_resumes(cli, space):
    hangs = [space.folder / f"hang-at-{pairs}" for pairs in (1, 2, 4)]
    for hang in hangs:
        hang.touch()
    arguments = ["probe", space.path, "--json", "--", *space.command_that_fits_four_pairs()]
    with subprocess.Popen([sys.executable, "-m", "vramplan", *arguments]) as process:
        space.wait_for_launches(2)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert not psutil.pid_exists(space.launches[1]["pids"][0])
    assert [trial.outcome for trial in space.plan.trials] == ["memory_failure"]

    for hang in hangs:
        hang.unlink()
    result = cli(*arguments)
    assert (result.json["confirmed"], result.json["earlier_trials"]) == (True, 1)
    assert [launch["pairs"] for launch in space.launches].count(8) == 1


def test_a_confirmation_holds_only_for_what_was_probed(space, caplog):
    script = space.folder / "train.sh"
    script.write_text(f'{" ".join(space.command())} "$@"\n')
    command = ["bash", "train.sh"]
    plan = vramplan.probe(space.plan, command=command, save_to=space.path)
    assert prober.is_confirmed_here(space.plan, command)

    plan.job = plan.job.replace(max_length=256)
    assert not prober.is_confirmed_here(plan, command)
    plan = space.plan
    plan.hardware = plan.hardware.replace(memory_mib=1000)
    assert not prober.is_confirmed_here(plan, command)

    upgrade = space.folder / "site" / "vllm-9.9.dist-info"
    upgrade.mkdir(parents=True)
    (upgrade / "METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(upgrade.parent)
        assert not prober.is_confirmed_here(space.plan, command)
    assert "and is 9.9" in caplog.text

    script.write_text(f"export SOMETHING=1\n{script.read_text()}")
    assert not prober.is_confirmed_here(space.plan, command)


def test_a_setting_pinned_after_planning_is_what_the_trial_runs(space):
    plan = space.plan
    plan.job = plan.job.replace(actor_micro_batch=2)
    vramplan.probe(plan, command=space.command())
    [launch] = space.launches
    accumulation = launch["argv"].index("--gradient_accumulation_steps") + 1
    assert (launch["pairs"], launch["argv"][accumulation]) == (2, "2")
    assert plan.settings["gradient_accumulation_steps"] == 4
