import resource
import shutil
from pathlib import Path

import pytest

from vramplan.core.errors import InputError, RunError
from vramplan.core.work import Completions, PairLogps, RowError
from vramplan.runner.journal import Journal

SAMPLE = Path(__file__).parents[1] / "samples" / "journal-v1.jsonl"
RUN = {"job": "generate", "seed": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl.journal"


def scores(*rows):
    return [PairLogps(row, -1.0 - row, -2.0) for row in rows]


def leave(path, results, rows=5):
    with Journal(path) as journal:
        journal.begin(RUN, rows, overwrite=False)
        journal.append(results)


def finished(path, rows=5, run=RUN, overwrite=False):
    with Journal(path) as journal:
        journal.begin(run, rows, overwrite=overwrite)
        return [row for row in range(rows) if journal.has(row)]


def test_the_first_format_still_opens_and_failed_rows_are_tried_again(path):
    shutil.copy(SAMPLE, path)
    with Journal(path) as journal:
        journal.begin(RUN, 3, overwrite=False)
        assert not journal.has(1)
        assert list(journal.results(range(0, 3, 2))) == [
            PairLogps(0, -12.5, -20.25),
            Completions(2, ["Four.", "4"], [3, 2], ["stop", "stop"]),
        ]


def test_a_newer_format_is_refused(path):
    path.write_text(SAMPLE.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(InputError, match="Upgrade vramplan"):
        finished(path)


def test_results_come_back_in_row_order(path):
    with Journal(path) as journal:
        journal.begin(RUN, 4, overwrite=False)
        journal.append(scores(3, 0))
        journal.append([RowError(2, "bad\nrow"), *scores(1)])
        expected = [*scores(0, 1), RowError(2, "bad\nrow"), *scores(3)]
        assert list(journal.results(range(4))) == expected


def test_a_cut_at_any_byte_keeps_every_whole_line_and_can_be_completed(path):
    leave(path, scores(2, 0))
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        with Journal(path) as journal:
            journal.begin(RUN, 3, overwrite=False)
            assert journal.resumed_rows == max(0, whole[:size].count(b"\n") - 1)
            journal.append(scores(*(row for row in range(3) if not journal.has(row))))
            assert list(journal.results(range(3))) == scores(0, 1, 2)
        assert finished(path, 3) == [0, 1, 2]


def test_a_damaged_line_costs_only_its_own_row(path):
    leave(path, scores(0, 1, 2))
    path.write_bytes(path.read_bytes().replace(b'"row":1', b"\0\0\xff\0\0\0\0"))
    assert finished(path) == [0, 2]


def test_a_full_disk_is_an_error_that_loses_nothing(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Journal(path) as journal:
        journal.begin(RUN, 5, overwrite=False)
        journal.append(scores(0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 70, limits[1]))
        try:
            with pytest.raises(RunError, match="same command to resume"):
                journal.append(scores(1, 2, 3))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert finished(path) == [0, 1]


def test_another_run_is_named_and_replaces_the_journal_only_when_asked(path):
    leave(path, scores(0))
    with pytest.raises(InputError, match="seed was 0 and is 7"):
        finished(path, run=RUN | {"seed": 7})
    assert finished(path, overwrite=True) == [0]
    assert finished(path, run=RUN | {"seed": 7}, overwrite=True) == []


def test_someone_elses_file_is_left_alone(path):
    path.write_text("my notes")
    with pytest.raises(InputError, match="not a journal"):
        finished(path)
    assert path.read_text() == "my notes"


def test_a_second_run_is_refused_while_the_first_lives(path):
    with Journal(path):
        with pytest.raises(InputError, match="Another run"):
            Journal(path)
        assert path.exists()
    assert not path.exists()
