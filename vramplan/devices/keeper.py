"""The small process that stands between `Supervised` and its command.

Run as `python keeper.py PARENT_PID COMMAND...`. On Linux it adopts every descendant that loses
its parent, so a daemon that forks twice or starts a session of its own still belongs to the
tree. It ends the tree when the command ends or the parent dies, and exits as the command did.
It is run by path and imports little, because its start-up and memory count towards a trial's.
"""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time

PR_SET_PDEATHSIG = 1  # this and the next are from <linux/prctl.h>
PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.02  # these three times are chosen to be short beside a trial
PARENT_POLL_SECONDS = 0.1
LINGER_SECONDS = 0.5  # lets a `tee` of the command write its last lines
CANNOT_START_STATUS = 127  # as a shell's
GROUP_SIGNALS = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def start(command: list[str]) -> "subprocess.Popen[bytes]":
    for number in GROUP_SIGNALS:
        # These are meant for the command. Unlike SIG_IGN, a handler is not inherited by it;
        # one that was ignored already (nohup) stays so.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    try:
        return subprocess.Popen(
            command,
            close_fds=False,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        sys.stderr.write(f"cannot start {command[0]}: {error.strerror}\n")
        sys.exit(CANNOT_START_STATUS)


def kill_descendants() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def kill_when_orphaned(parent_pid: int) -> None:
    # Polled, not a pipe: a child that the parent forked would hold the pipe open.
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    kill_descendants()


def wait_for(command_pid: int) -> int:
    """Reap adopted processes until the command itself ends; return its exit code."""
    while True:
        pid, status = os.wait()
        if pid == command_pid:
            return os.waitstatus_to_exitcode(status)


def end_leftovers() -> None:
    deadline = time.monotonic() + LINGER_SECONDS
    with contextlib.suppress(ChildProcessError):  # raised once no descendant is left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            if time.monotonic() > deadline:
                kill_descendants()
            time.sleep(POLL_SECONDS)


def exit_like(exit_code: int) -> None:
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def main(parent_pid: int, command: list[str]) -> None:
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    child = start(command)
    threading.Thread(target=kill_when_orphaned, args=(parent_pid,), daemon=True).start()
    exit_code = wait_for(child.pid)
    end_leftovers()
    exit_like(exit_code)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
