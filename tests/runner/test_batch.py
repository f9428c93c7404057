"""Whole runs with real workers, broken in the ways that real runs break."""

import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.runner.running import (
    BAD_ROW,
    ROWS,
    assert_equal_up_to_rounding,
    generate_arguments,
    is_gone,
    journalled,
    read_rows,
    started,
    wait_until,
    workers_of,
)
from vramplan.core.errors import InputError, RunError
from vramplan.core.job import Job
from vramplan.core.work import Completions
from vramplan.runner.batch import BatchRun

pytestmark = pytest.mark.slow

SLOWLY = ("--set", "max_num_seqs=2")


def test_every_row_gets_a_line_in_order_and_a_bad_one_an_error(unbroken):
    finished, rows = unbroken
    assert (finished.status, finished.json["rows"], finished.json["failed"]) == (1, ROWS, 1)
    assert f"line {BAD_ROW + 1}" in rows[BAD_ROW]["error"]
    good = rows[:BAD_ROW] + rows[BAD_ROW + 1 :]
    assert [row["id"] for row in good] == [f"{row:03}" for row in range(ROWS) if row != BAD_ROW]
    assert list(good[0]) == ["id", "question", "completions", "completion_tokens", "finish_reasons"]
    assert finished.json["generated_tokens"] == sum(sum(row["completion_tokens"]) for row in good)
    assert finished.json["model_tokens"] > finished.json["generated_tokens"] / 2
    assert finished.json["peak_mib"] == pytest.approx(finished.json["predicted_peak_mib"], rel=0.3)
    assert "tokens/s" in finished.stderr


def test_a_run_that_is_broken_again_and_again_ends_as_an_unbroken_one(
    cli, questions, tiny_model, unbroken, tmp_path
):
    out, gate = tmp_path / "out.jsonl", tmp_path / "gate"
    arguments = generate_arguments(questions, tiny_model, out)

    gate.write_text("100")
    with started([*arguments, "--devices", "cpu:2", *SLOWLY], gate=gate) as run:
        wait_until(lambda: journalled(out) and len(workers_of(run)) == 2, run)
        second = cli(*arguments)
        assert (second.status, "Another run" in second.stderr) == (2, True)
        first_workers = workers_of(run)
        first_workers[0].kill()
        wait_until(lambda: set(workers_of(run)) - set(first_workers), run)
        gate.write_text("200")
        wait_until(lambda: journalled(out) > 100, run)
        everyone = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        wait_until(lambda: all(map(is_gone, everyone)), seconds=30)
        assert "restarting" in run.stderr.read()
    with Path(f"{out}.journal").open("ab") as journal:
        journal.write(b'{"type":"compl')

    before = journalled(out)
    gate.write_text(str(ROWS - 1))
    with started([*arguments, "--devices", "cpu", *SLOWLY], gate=gate) as run:
        wait_until(lambda: journalled(out) > before, run)
        workers = workers_of(run)
        run.send_signal(signal.SIGINT)
        _, messages = run.communicate()
    assert (run.returncode, "Traceback" in messages, "resumes" in messages) == (130, False, True)
    assert all(map(is_gone, workers))
    assert not out.exists()

    before = journalled(out)
    resumed = cli(*arguments, "--devices", "cpu")
    assert resumed.json["resumed_rows"] == before
    assert resumed.json["model_tokens"] < unbroken[0].json["model_tokens"]
    assert_equal_up_to_rounding(read_rows(out), unbroken[1])


@pytest.fixture
def unfinished(tiny_model, tmp_path):
    """A run of two rows with the first in its journal; gives a function that reopens it."""
    model, data = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "in.txt"
    data.write_text("one\ntwo\n")

    def rows_left(**settings):
        job = Job("generate", model, **settings)
        with BatchRun(job, data, tmp_path / "out.jsonl", overwrite=False) as batch:
            return batch.resume(job)

    job = Job("generate", model)
    with BatchRun(job, data, tmp_path / "out.jsonl", overwrite=False) as batch:
        batch.resume(job)
        batch._journal.append([Completions(0, ["a"], [1], ["stop"])])
    return rows_left


def test_tunable_settings_may_change_on_resuming(unfinished):
    assert unfinished(max_num_seqs=3, num_workers=0, mean_prompt_length=9) == 1


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"rollout_n": 1}, {"system": "Be brief."}, {"dtype": "bf16"}, {"stop": "."}],
    ids=str,
)
def test_a_setting_that_changes_results_is_noticed(unfinished, change):
    with pytest.raises(InputError, match=next(iter(change))):
        unfinished(**change)


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("in.txt", "the input changed"),
        ("model/model.safetensors", "the model changed"),
        ("model/chat_template.jinja", "chat_template"),
    ],
)
def test_a_changed_file_is_noticed(unfinished, tmp_path, file, named):
    with (tmp_path / file).open("a") as changed:
        changed.write("x")
    with pytest.raises(InputError, match=named):
        unfinished()


def test_an_input_that_changes_during_the_run_is_not_joined_to_its_results(tiny_model, tmp_path):
    job, data = Job("generate", tiny_model), tmp_path / "in.txt"
    data.write_text("one\n")
    with BatchRun(job, data, tmp_path / "out.jsonl", overwrite=False) as batch:
        batch.resume(job)
        data.write_text("two\n")
        with pytest.raises(RunError, match="changed during the run"):
            batch.write(job)


def test_a_disk_that_fills_under_the_output_costs_no_computing(cli, tiny_model, tmp_path):
    job, data, out = Job("generate", tiny_model, dtype="fp32"), tmp_path / "in.txt", tmp_path / "o"
    data.write_text("one\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with BatchRun(job, data, out, overwrite=False) as batch:
        batch.resume(job)
        batch._journal.append([Completions(0, ["kept"], [1], ["stop"])])
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            with pytest.raises(RunError, match="Every row is kept"):
                batch.write(job)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not out.exists()
    again = cli(
        "run", "generate", data, "--model", tiny_model, "--out", out, "--devices", "cpu", "--json"
    )
    assert (again.status, again.json["model_tokens"]) == (0, 0)
    assert read_rows(out)[0]["completions"] == ["kept"]
