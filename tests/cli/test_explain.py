from pathlib import Path

import pytest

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


LOGS = Path(__file__).parents[1] / "samples" / "logs"


@pytest.mark.parametrize(
    ("name", "kind", "settings", "says"),
    [
        ("L01.log", "too_few_state_blocks", ["max_num_seqs", "vllm_gpu_memory_utilization"], "969"),
        ("L02.log", "weights_do_not_fit", ["gpu_count"], "bitsandbytes"),
        ("L06.log", "context_too_long", ["max_model_len"], "86080 would fit"),
        (
            "L11.log",
            "device_oom",
            ["gpu_count", "rollout_tp_size"],
            "Other processes hold 13.7 GiB",
        ),
        ("L13.log", "host_oom", ["activation_offload", "dataloader_num_workers"], "229.84 GB"),
        ("sglang.log", "wakeup_oom", None, "take its memory back"),
        ("rotated.log.1", "device_oom", None, "GPU ran out"),
    ],
)
def test_the_advice_follows_from_what_the_log_shows(cli, name, kind, settings, says):
    found = cli("explain", LOGS / name, "--json").json
    assert (found["kind"], found["memory"]) == (kind, True)
    assert settings in (None, [each["setting"] for each in found["changes"]])
    assert says in str([found["cause"], found["changes"]])


def test_a_log_that_cannot_be_decoded_is_refused(cli):
    finished = cli("explain", LOGS / "utf16.log")
    assert (finished.status, "UTF-16" in finished.stderr) == (2, True)


def test_unknown_words_about_memory_are_shown(cli):
    found = cli("explain", "-", "--json", stdin="fine\nour allocator is out of memory\n").json
    assert (found["kind"], found["line"], found["memory"]) == ("unknown_memory", 2, False)


def test_in_a_container_the_process_is_no_neighbour_of_its_own(cli):
    line = (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
        "capacity of 40.00 GiB of which 1.00 GiB is free. Process 7 has 39.00 GiB memory in use. "
        "Of the allocated memory 28.00 GiB is allocated by PyTorch, and 10.00 GiB is reserved "
        "by PyTorch but unallocated."
    )
    cause = cli("explain", "-", "--json", stdin=line).json["cause"]
    assert ("Other processes" in cause, "10.0 GiB is reserved" in cause) == (False, True)
