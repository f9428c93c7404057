import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vramplan.core.errors import InputError
from vramplan.core.job import Job
from vramplan.core.work import Completions, PairLogps, RowError
from vramplan.inputs import open_table
from vramplan.inputs.layouts import RowLayout, is_raw
from vramplan.runner.batch import BatchRun
from vramplan.runner.journal import Journal
from vramplan.runner.outputs import PrecomputeFolder, RowsFile, output_row

ANSWER = Completions(0, ["é"], [2], ["stop"])


def write(output, job, inputs, results):
    with Journal(output.journal_path) as journal:
        journal.begin({}, len(results), overwrite=False)
        journal.append(results)
        output.write(job, [open_table(path) for path in inputs], journal)
        journal.discard()


def test_an_input_field_in_the_way_of_a_result_is_kept_under_another_name():
    fields = {"prompt": "p", "error": "mine", "input_error": "older", "system": "Ramble."}
    job = Job("generate", "any", system="Be brief.")
    assert output_row(job, fields, RowError(0, "ours"))[0] == {
        "prompt": "p",
        "input_input_error": "mine",
        "input_error": "older",
        "input_system": "Ramble.",
        "system": "Be brief.",
        "error": "ours",
    }


def test_values_that_json_lacks_pass_through(tmp_path):
    output, job = RowsFile(tmp_path / "out.jsonl"), Job("generate", "any")
    columns = {"prompt": ["p"], "day": [datetime.date(2024, 2, 1)], "blob": [b"\xff"]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    write(output, job, [tmp_path / "in.parquet"], [ANSWER])
    row = json.loads(output.path.read_bytes())
    assert (row["day"], row["blob"], row["completions"]) == ("2024-02-01", "/w==", ["é"])


def test_replacing_a_folder_drops_its_old_eval_set_and_keeps_other_files(tiny_model, tmp_path):
    output, job = PrecomputeFolder(tmp_path / "ref"), Job("precompute", tiny_model, dtype="fp32")
    data = tmp_path / "in.jsonl"
    data.write_text('{"prompt": "p", "chosen": "a", "rejected": "b"}\n')
    write(output, job, [data, data], [PairLogps(0, -1, -2), PairLogps(1, -3, -4)])
    assert pq.read_table(output.path / "eval.parquet")["ref_chosen_logps"].to_pylist() == [-3]
    (output.path / "notes.txt").touch()
    with pytest.raises(InputError, match="--overwrite"):
        output.check(overwrite=False)
    with pytest.raises(InputError, match="is an input"):
        BatchRun(job, output.path / "train.parquet", output.path, overwrite=True)
    write(output, job, [data], [PairLogps(0, -1, -2)])
    names = sorted(file.name for file in output.path.iterdir())
    assert names == ["notes.txt", "provenance.json", "train.parquet"]


def test_a_second_round_keeps_no_score_of_the_first_and_records_its_prompt():
    fields = {"question": "Why?", "in_french": "Pourquoi ?", "completions": ["old"], "scores": [1]}
    job = Job("generate", "any", column="in_french", raw=True)
    row, _ = output_row(job, fields, Completions(0, ["new"], [1], ["stop"]))
    assert ("scores" in row, row["input_scores"]) == (False, [1])
    assert (RowLayout().restate(row)["prompt"], is_raw(row)) == ("Pourquoi ?", True)
