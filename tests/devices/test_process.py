import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from vramplan.devices.process import Supervised

# Prints the pid of a grandchild that has left the session and lost its parent.
ESCAPE = """(trap '' TERM; setsid sleep 60 >/dev/null & echo $!)"""


def has_ended(pid, within_seconds=10):
    deadline = time.monotonic() + within_seconds
    while True:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)


def shell(script, **options):
    return Supervised(["bash", "-c", script], stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("script", "code"), [("true", 0), ("exit 7", 7), ("kill -TERM $$", -15), ("kill -9 $$", -9)]
)
def test_the_exit_code_is_the_commands(script, code):
    with shell(script) as process:
        assert process.wait(20) == code


def test_environment_streams_and_descriptors_reach_the_command():
    reading, writing = os.pipe()
    script = f'read word; echo "$word $EXTRA $HOME"; echo side >&{writing}'
    with shell(script, env={"EXTRA": "x"}, stdin=subprocess.PIPE, pass_fds=[writing]) as process:
        process.stdin.write("in\n")
        process.stdin.flush()
        assert process.stdout.read() == f"in x {os.environ['HOME']}\n"
    assert os.read(reading, 16) == b"side\n"
    os.close(reading)
    os.close(writing)


def test_a_missing_program_is_status_127_with_the_reason():
    with Supervised(["no-such-program"], stderr=subprocess.PIPE, text=True) as process:
        assert process.wait(20) == 127
        assert process.stderr.read() == "cannot start no-such-program: No such file or directory\n"


def test_stop_ends_a_tree_that_ignores_sigterm_and_spares_a_bystander():
    bystander = subprocess.Popen(["sleep", "60"])
    try:
        with shell(f"trap '' TERM; {ESCAPE}; sleep 60") as process:
            escaped = int(process.stdout.readline())
            assert process.poll() is None
            assert process.stop(grace_seconds=0.1) == -signal.SIGKILL
        assert has_ended(escaped)
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()


def test_stop_lets_a_command_clean_up_first():
    with shell("trap 'echo tidy; exit 3' TERM; echo up; while :; do sleep 0.05; done") as process:
        process.stdout.readline()
        assert process.stop(grace_seconds=20) == 3
        assert process.stdout.read() == "tidy\n"


def test_what_a_finished_command_left_behind_is_ended():
    with shell(ESCAPE) as process:
        escaped = int(process.stdout.readline())
        assert process.wait(20) == 0
        assert has_ended(escaped, within_seconds=0)


def test_a_signal_is_passed_on_and_the_command_decides():
    with shell("trap 'exit 42' USR1; echo up; while :; do sleep 0.05; done") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(20) == 42


def test_nothing_outlives_a_parent_that_is_killed_outright():
    program = (
        "import sys, time; from vramplan.devices.process import Supervised\n"
        "Supervised(['bash', '-c', sys.argv[1]]); time.sleep(60)"
    )
    command = [sys.executable, "-c", program, f"echo $$; {ESCAPE}; sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
    assert all(map(has_ended, pids))


def test_the_command_does_not_outlive_its_keeper():
    with shell("sleep 60 & echo $!; echo $$; wait") as process:
        pids = [int(process.stdout.readline()) for _ in range(2)]
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait(20) == -signal.SIGKILL
    assert all(map(has_ended, pids))
