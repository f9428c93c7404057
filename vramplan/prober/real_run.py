"""`run PLAN -- COMMAND`: the user's real job, with the plan's overrides and its peak recorded."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TextIO

from vramplan.core import DoesNotFitError, Hardware, InputError, Label, store
from vramplan.core.measurement import Measurement, now
from vramplan.core.plan import Plan, RunRecord
from vramplan.devices import trainer_env
from vramplan.devices.keeper import GROUP_SIGNALS
from vramplan.devices.process import Supervised
from vramplan.devices.software import package_versions
from vramplan.predictor import Predictor
from vramplan.prober.adoption import adopt
from vramplan.prober.commands import check_command, trainer_monitor, trainers_in_tree
from vramplan.prober.confirm import SavePath
from vramplan.prober.context import hardware_here, is_confirmed_here
from vramplan.prober.log_watch import CHUNK_BYTES, LogWatch
from vramplan.prober.observation import finished_label

logger = logging.getLogger(__name__)

SIGNALLED_STATUS = 128
LEAST_SHARE_OF_PREDICTED = 0.5
"""A command that ends well below its prediction did something else than the planned job."""


@dataclass(frozen=True)
class Launched:
    exit_status: int
    """The command's own; 128 + N after signal N, as in a shell."""
    seconds: float
    peak_mib: float | None
    """None on a card that cannot be read from outside the trainer."""
    predicted_peak_mib: float


def launch(
    plan: Plan, command: Sequence[str], *, save_to: SavePath = None, quiet_stdout: bool = False
) -> Launched:
    """Run the command to its end, never stopping it. `quiet_stdout` sends its stdout to stderr."""
    check_command(plan, command)
    hardware = hardware_here(plan)
    adoption = adopt(plan, command, hardware, Predictor.load())
    _check_confirmation(plan, command)
    arguments = adoption.arguments(plan.tuned_job, hardware)
    started = time.monotonic()
    with trainer_monitor(hardware, enforce=False) as monitor:
        env = {"PYTHONUNBUFFERED": "1", **trainer_env(hardware)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with Supervised(arguments, env=env, **pipes) as process, _forwarding_signals(process):
            monitor.watch(0, process.pid)
            exit_code, out_of_memory = _relay_until_exit(process, quiet_stdout)
    launched = Launched(
        exit_status=exit_code if exit_code >= 0 else SIGNALLED_STATUS - exit_code,
        seconds=round(time.monotonic() - started, 2),
        peak_mib=round(monitor.peak_mib / trainers_in_tree(hardware), 1)
        if monitor.sees_devices
        else None,
        predicted_peak_mib=plan.best.prediction.peak_mib,
    )
    _learn(plan, hardware, launched, out_of_memory)
    plan.timeline = monitor.timeline if monitor.sees_devices else None
    plan.last_run = RunRecord(
        peak_mib=launched.peak_mib,
        seconds=launched.seconds,
        exit_status=launched.exit_status,
        created=now(),
    )
    if save_to is not None:
        try:
            plan.save(save_to)
        except InputError as error:  # The command's exit status matters more.
            logger.warning("The run was not recorded in the plan. %s", error)
    return launched


def _check_confirmation(plan: Plan, command: Sequence[str]) -> None:
    if is_confirmed_here(plan, command):
        return
    if plan.best.prediction.label == "memory_failure":
        raise DoesNotFitError(
            f"This plan is expected to run out of memory on {plan.hardware}. `vramplan check` "
            "names a change that fits, and `vramplan probe` tries it as it is."
        )
    logger.warning("These settings are not confirmed here. `vramplan probe` confirms them.")


@contextlib.contextmanager
def _forwarding_signals(process: Supervised) -> Iterator[None]:
    """The trainer decides what a signal means: it may want to write a checkpoint first."""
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


def _relay_until_exit(process: Supervised, quiet_stdout: bool) -> tuple[int, bool]:
    """The exit code, and whether the output told of running out of memory."""
    routes = [
        (process.stdout, sys.stderr if quiet_stdout else sys.stdout),
        (process.stderr, sys.stderr),
    ]
    logs = [LogWatch() for _ in routes]
    relays = [
        threading.Thread(target=_relay, args=(*route, log), daemon=True)
        for route, log in zip(routes, logs, strict=True)
    ]
    for relay in relays:
        relay.start()
    while (exit_code := process.wait(1.0)) is None:
        pass
    for relay in relays:
        relay.join()
    return exit_code, any(log.memory_line for log in logs)


def _relay(source: IO[bytes], target: TextIO, log: LogWatch) -> None:
    """It reads on when the target is closed: a full pipe would block the trainer for good."""
    with source:
        while chunk := os.read(source.fileno(), CHUNK_BYTES):
            log.feed(chunk)
            with contextlib.suppress(OSError, ValueError):
                if hasattr(target, "buffer"):
                    target.buffer.write(chunk)
                else:  # A notebook's stream takes only text.
                    target.write(chunk.decode(errors="replace"))
                target.flush()


def _learn(plan: Plan, hardware: Hardware, launched: Launched, out_of_memory: bool) -> None:
    label: Label
    peak_mib = launched.peak_mib
    least_mib = LEAST_SHARE_OF_PREDICTED * plan.best.prediction.peak_low_mib
    if out_of_memory and launched.exit_status:
        label = "memory_failure"
    elif launched.exit_status or out_of_memory or peak_mib is None or peak_mib < least_mib:
        return
    else:
        label = finished_label(peak_mib, hardware)
    job = plan.tuned_job
    if job.applies("assume_lengths"):  # A real run's responses are not forced to their cap.
        job = job.replace(assume_lengths="typical")
    observed = {"peak_mib": peak_mib, "seconds": launched.seconds, "stack": package_versions()}
    store.append(Measurement.of(job, hardware, label, source="run", **observed))
