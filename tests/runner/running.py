"""`vramplan run generate` as a process of its own, to be watched and broken."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROWS = 300
BAD_ROW = 7


def write_questions(path, rows=ROWS):
    lines = [
        json.dumps({"id": f"{row:03}", "question": f"What is {row} + 1?"}) for row in range(rows)
    ]
    lines[BAD_ROW] = '{"id": broken'
    path.write_text("\n".join(lines) + "\n")
    return path


def generate_arguments(questions, model, out, *more):
    sampling = ["--n", "2", "--max-new-tokens", "12", "--seed", "3"]
    arguments = ["run", "generate", questions, "--model", model, "--out", out, *sampling, *more]
    return [*map(str, arguments), "--no-probe", "--json"]


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_equal_up_to_rounding(rows, expected):
    """Other batches round differently, which now and then tips a draw to the next token."""
    assert [row.get("id") for row in rows] == [row.get("id") for row in expected]
    differing = [row for row, same in zip(rows, expected, strict=True) if row != same]
    assert len(differing) <= 2
    assert not any("error" in row for row in differing)


def journalled(out):
    """Rows that finished well."""
    journal = Path(f"{out}.journal")
    return journal.read_bytes().count(b'"completions"') if journal.exists() else 0


@contextmanager
def started(arguments, env=None, gate=None):
    program = [Path(__file__).with_name("gated_run.py"), gate] if gate else ["-m", "vramplan"]
    process = subprocess.Popen(
        [sys.executable, *program, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def workers_of(process):
    """The processes that hold a model: children of a keeper that, unlike a tokeniser, map torch."""
    workers = []
    for keeper in psutil.Process(process.pid).children():
        with suppress(psutil.Error):  # It ended meanwhile.
            for child in keeper.children():
                if any("libtorch" in part.path for part in child.memory_maps()):
                    workers.append(child)
    return workers


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
