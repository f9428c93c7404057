LOG = (
    "\x1b[36m(vLLMHttpServer pid=9)\x1b[0m ValueError: No available memory for the cache blocks. "
    "[bold]\x1b]0;title\x07\n"
)


def test_it_says_the_stage_and_the_direction_in_the_frameworks_spelling(cli, tmp_path):
    log = tmp_path / "run.log"
    log.write_text(LOG)
    done = cli("explain", log)
    assert done.status == 0
    assert "Out of memory in start-up" in done.stdout
    assert "Raise actor_rollout_ref.rollout.gpu_memory_utilization" in done.stdout
    assert "[bold]" in done.stdout
    assert "\x1b" not in done.stdout


def test_json_from_standard_input(cli):
    found = cli("explain", "-", "--json", stdin=f"one\r\n{LOG}").json
    assert (found["memory"], found["stage"], found["line"]) == (True, "startup", 2)
    assert found["changes"][0]["direction"] == "raise"


def test_a_failure_that_is_not_about_memory_is_called_that(cli):
    assert "not about memory" in cli("explain", "-", stdin="KeyError: 'prompt'").stdout


def test_a_log_that_cannot_be_read_is_bad_input(cli, tmp_path):
    (tmp_path / "run.gz").write_text("not gzip")
    assert [cli("explain", tmp_path / name).status for name in ("absent", "run.gz", ".")] == [2] * 3
