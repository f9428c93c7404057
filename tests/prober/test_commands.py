"""Commands that are refused before anything starts."""

import pytest

import vramplan


def test_a_script_that_swallows_its_arguments_is_refused_with_the_change(cli, space):
    (space.folder / "train.sh").write_text("touch started\ntrl dpo --config dpo.yaml\n")
    for step in ("probe", "run"):
        result = cli(step, space.path, "--", "bash", "train.sh")
        assert result.status == 2
        assert '+ trl dpo --config dpo.yaml "$@"' in result.stderr
    assert not (space.folder / "started").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["sbatch", "job.sh"],
        ["env", "A=1", "/opt/slurm/bin/sbatch", "--wait", "job.sh"],
        ["bash", "submit.sh"],
        ["bash", "-c", 'sbatch job.sh "$@"', "bash"],
    ],
)
def test_launchers_that_detach_are_refused(cli, space, command):
    (space.folder / "submit.sh").write_text('touch started\nsbatch job.sh "$@"\n')
    result = cli("probe", space.path, "--", *command)
    assert result.status == 2
    assert "`sbatch`" in result.stderr
    assert "inside the allocation" in result.stderr
    assert not (space.folder / "started").exists()


def test_a_script_that_submits_itself_only_outside_an_allocation_runs_inside_one(
    cli, space, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    resubmit = 'if [ -z "$SLURM_JOB_ID" ]; then echo; sbatch "$0"; exit; fi'
    (space.folder / "train.sh").write_text(f'{resubmit}\n{" ".join(space.command())} "$@"\n')
    assert cli("probe", space.path, "--", "bash", "train.sh").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs your own command"),
        (["--", "./no-such-program"], "Cannot start ./no-such-program"),
        (["--budget", "soon", "--", "true"], "not a time"),
    ],
)
def test_bad_usage(cli, space, arguments, message):
    before = space.path.read_text()
    result = cli("probe", space.path, *arguments)
    assert result.status == 2
    assert message in result.stderr
    assert space.path.read_text() == before


def test_a_command_given_as_one_string_is_refused(space):
    with pytest.raises(vramplan.InputError, match="list of arguments"):
        vramplan.probe(space.plan, command="bash train.sh")
