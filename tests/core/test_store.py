import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from vramplan.core import store
from vramplan.core.errors import InputError
from vramplan.core.hardware import Hardware
from vramplan.core.job import Job
from vramplan.core.measurement import Measurement

SAMPLE = Path(__file__).parents[1] / "samples" / "measurements-v1.jsonl"


def measured(peak_mib, **observed):
    job = Job("grpo", "Qwen/Qwen2.5-7B-Instruct", lora_rank=8, lora_target_modules="q_proj")
    hardware = Hardware("A100-40GB", 4)
    return Measurement.of(job, hardware, "within_margin", peak_mib=peak_mib, **observed)


def peaks():
    return [measurement.peak_mib for measurement in store.load()]


def test_the_first_version_of_the_format_opens():
    (measurement,) = store.read_export(SAMPLE)
    assert measurement.job().settings.lora_rank == 64
    assert (measurement.hardware.build().capacity_mib, measurement.peak_mib) == (40960, 33386)


def test_rows_come_back_in_order_and_rebuild_their_job():
    assert store.load() == []
    store.append(measured(100))
    store.append(measured(200, source="line\u2028break"))
    assert peaks() == [100, 200]
    assert store.load()[0].job().settings.lora_target_modules == ("q_proj",)


def test_the_same_run_under_another_name_or_date_is_not_added_again():
    assert len(store.merge([measured(100, source="a.csv"), measured(100), measured(200)])) == 2
    again = [measured(100.0, source="b.csv", created="2001-01-01"), measured(300)]
    assert store.merge(again) == again[1:]
    assert peaks() == [100, 200, 300]


def test_processes_and_threads_that_write_at_once_lose_nothing():
    program = (
        "import sys, msgspec, pathlib; from vramplan.core import store\n"
        "(row,) = store.read_export(pathlib.Path(sys.argv[1]))\n"
        "for n in range(10):\n"
        "    store.append(msgspec.structs.replace(row, peak_mib=int(sys.argv[2]) + n))"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, SAMPLE, n]) for n in ("10", "20")]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(store.append, map(measured, range(30, 60))))
    assert [writer.wait() for writer in writers] == [0, 0]
    assert sorted(peaks()) == list(range(10, 60))


def test_unreadable_rows_are_skipped_aloud_and_survive_other_edits(caplog):
    newer = json.dumps({"version": 99, "anything": "else"})
    store.path().write_text(f"{newer}\n\n{{broken\n")
    store.merge([measured(100), measured(200)])
    assert store.remove(lambda measurement: measurement.peak_mib == 100) == 1
    assert peaks() == [200]
    assert "2 of your measurements are not used" in caplog.text
    assert "Upgrade vramplan" in caplog.text
    assert store.path().read_text().startswith(f"{newer}\n\n{{broken\n")


@pytest.mark.parametrize(
    "damage",
    [b"\xff\xfe\n", b'{"version": 2, "model": "\xe9"}\n', b"\0" * 50 + b"\n", b'{"versi\n'],
    ids=["binary", "latin-1", "nuls", "truncated"],
)
def test_a_damaged_line_costs_only_itself(damage, caplog):
    good = msgspec.json.encode(measured(100)) + b"\n"
    store.path().write_bytes(good + damage + b"\0\0" + good + good[:99])
    store.append(measured(200))
    assert peaks() == [100, 100, 200]
    assert "2 of your measurements are not used" in caplog.text
    assert damage in store.path().read_bytes()


def test_an_export_saved_on_windows_reads_the_same(tmp_path):
    rows = [measured(100), measured(200)]
    store.export(rows, tmp_path / "clean.jsonl")
    text = (tmp_path / "clean.jsonl").read_text().replace("\n", "\r\n\r\n")
    (tmp_path / "saved.jsonl").write_bytes(text.encode("utf-8-sig"))
    read = store.read_export(tmp_path / "saved.jsonl")
    assert list(map(store.identify, read)) == list(map(store.identify, rows))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"version": 99}', "line 2 has format version 99"),
        ('{"prompt": "hi"}', "line 2 has no format version"),
        ('{"version": 1}', "line 2 is not a measurement"),
        ('{"version": ' + "[" * 100_000, "line 2 is not a measurement"),
    ],
    ids=["newer", "foreign", "incomplete", "deep"],
)
def test_one_bad_row_refuses_an_export(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_text(f"{msgspec.json.encode(measured(1)).decode()}\n{line}\n")
    with pytest.raises(InputError, match=message):
        store.read_export(tmp_path / "rows.jsonl")


def test_a_home_that_cannot_be_written_does_not_fail_a_run(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VRAMPLAN_HOME", str(tmp_path / "file" / "home"))
    store.append(measured(100))
    assert "VRAMPLAN_HOME" in caplog.text
    with pytest.raises(InputError, match="VRAMPLAN_HOME"):
        store.merge([measured(100)])


def test_a_speed_is_kept_but_a_table_imported_before_speeds_were_is_not_added_again():
    store.append(measured(100))
    store.append(measured(200, tokens_per_second=90))
    assert store.merge([measured(100, step_seconds=12.5), measured(300, step_seconds=7)])
    speeds = [(row.peak_mib, row.step_seconds, row.tokens_per_second) for row in store.load()]
    assert speeds == [(100, None, None), (200, None, 90), (300, 7, None)]
