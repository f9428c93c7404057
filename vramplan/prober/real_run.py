"""`run PLAN -- COMMAND`: the user's real job, with the plan's overrides and its peak recorded."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, TextIO

from vramplan.core import Hardware, Label
from vramplan.core.measurement import now
from vramplan.core.plan import Plan, RunRecord
from vramplan.devices import trainer_env
from vramplan.devices.keeper import GROUP_SIGNALS
from vramplan.devices.process import Supervised
from vramplan.predictor import Predictor
from vramplan.prober.adoption import adopt
from vramplan.prober.commands import check_command, trainer_monitor, trainers_in_tree
from vramplan.prober.context import check_confirmation, hardware_here
from vramplan.prober.log_watch import CHUNK_BYTES, LogWatch
from vramplan.prober.run_steering import RunSteering
from vramplan.prober.ways import Way
from vramplan.runner.records import finished_label, record_run

logger = logging.getLogger(__name__)

SIGNALLED_STATUS = 128
LEAST_SHARE_OF_PREDICTED = 0.5
"""The share of its prediction under which a command did something else than the planned job."""


class Launched(NamedTuple):
    exit_status: int
    """128 + N after signal N, as in a shell."""
    seconds: float
    peak_mib: float | None
    """None on a card that cannot be read from outside the trainer."""
    settings_arrived: bool | None
    """Whether its Trainer had them. None where no Trainer was expected to say."""


def launch(plan: Plan, command: Sequence[str]) -> Launched:
    """Run the command to its end. Once it trains, it is never stopped."""
    way, hardware = check_command(plan, command), hardware_here(plan)
    arguments = command
    if way is not Way.INSIDE:
        adoption = adopt(plan, command, hardware, Predictor.load())
        check_confirmation(plan, command)
        arguments = adoption.arguments(plan.tuned_job, hardware)
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="vramplan-", ignore_cleanup_errors=True) as scratch,
        trainer_monitor(hardware, enforce=False) as monitor,
    ):
        steering = RunSteering(plan, command, hardware, way, Path(scratch))
        env = {"PYTHONUNBUFFERED": "1", **trainer_env(hardware), **steering.env}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with Supervised(arguments, env=env, **pipes) as process, _forwarding_signals(process):
            monitor.watch(0, process.pid)
            exit_code, out_of_memory = _relay_until_exit(process, steering)
        arrived = steering.conclude(exit_code)
    status = exit_code if exit_code >= 0 else SIGNALLED_STATUS - exit_code
    seconds = round(time.monotonic() - started, 2)
    sampled_mib = round(monitor.peak_mib / trainers_in_tree(hardware), 1)
    peak_mib = sampled_mib if monitor.sees_devices else None
    plan.timeline = monitor.timeline if monitor.sees_devices else None
    plan.last_run = RunRecord(peak_mib=peak_mib, seconds=seconds, exit_status=status, created=now())
    if steering.ran_the_plan:
        _learn(plan, hardware, plan.last_run, out_of_memory)
    return Launched(status, seconds, peak_mib, arrived)


@contextlib.contextmanager
def _forwarding_signals(process: Supervised) -> Iterator[None]:
    """Pass signals on to the trainer, which may want to write a checkpoint before it ends."""
    may_handle = threading.current_thread() is threading.main_thread()
    usual = {
        number: signal.signal(number, lambda received, _: process.send_signal(received))
        for number in GROUP_SIGNALS
        if may_handle and signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _relay_until_exit(process: Supervised, steering: RunSteering) -> tuple[int, bool]:
    """The exit code, and whether the output told of running out of memory."""
    logs = LogWatch(), LogWatch()
    relays = [
        threading.Thread(target=_relay, args=route, daemon=True)
        for route in ((process.stdout, sys.stdout, logs[0]), (process.stderr, sys.stderr, logs[1]))
    ]
    for relay in relays:
        relay.start()
    while (exit_code := process.wait(steering.poll_seconds)) is None:
        steering.attend(process)
    for relay in relays:
        relay.join()
    return exit_code, any(log.is_raised or (exit_code and log.ended_for_memory) for log in logs)


def _relay(source: IO[bytes], target: TextIO, log: LogWatch) -> None:
    """Copy a pipe to its end, even to a closed target: a full pipe would block the trainer."""
    with source:
        while chunk := os.read(source.fileno(), CHUNK_BYTES):
            log.feed(chunk)
            with contextlib.suppress(OSError, ValueError):
                if hasattr(target, "buffer"):
                    target.buffer.write(chunk)
                else:  # A notebook's stream takes only text.
                    target.write(chunk.decode(errors="replace"))
                target.flush()


def _learn(plan: Plan, hardware: Hardware, run: RunRecord, out_of_memory: bool) -> None:
    least_mib = LEAST_SHARE_OF_PREDICTED * plan.best.prediction.peak_low_mib
    if out_of_memory and run.exit_status:
        label: Label = "memory_failure"
    elif run.exit_status or out_of_memory or run.peak_mib is None or run.peak_mib < least_mib:
        return
    else:
        label = finished_label(run.peak_mib, hardware)
    job = plan.tuned_job
    if job.applies("assume_lengths"):  # A real run's responses are not forced to their cap.
        job = job.replace(assume_lengths="typical")
    record_run(job, hardware, label, peak_mib=run.peak_mib, seconds=run.seconds)
