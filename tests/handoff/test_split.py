import datetime
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from vramplan.core.work import PairLogps, RowError
from vramplan.handoff import write_split
from vramplan.inputs import open_table

LOGPS = {"ref_chosen_logps": -1.5, "ref_rejected_logps": -2.0}


def written(folder, rows, failed=()):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outcomes = [
        RowError(index, "why") if index in failed else PairLogps(index, -1.5, -2.0)
        for index in range(len(rows))
    ]
    write_split(folder / "train.parquet", open_table(path), outcomes.copy)
    return folder / "train.parquet"


def test_a_failed_row_stays_with_its_cause_and_sets_no_type(tmp_path):
    rows = [{"id": "007", "chosen": "a"}, {"id": "008", "chosen": 5}]
    assert pq.read_table(written(tmp_path, rows, failed={1})).to_pylist() == [
        {**rows[0], **LOGPS, "error": None},
        {"id": "008", "chosen": None, **dict.fromkeys(LOGPS), "error": "why"},
    ]


def test_late_columns_and_irregular_values_load_in_datasets(tmp_path):
    rows = [{"n": 1, "tools": [{"a": 1}]}] * 1500 + [{"n": 0.5, "tools": [{"b": "2"}], "late": "x"}]
    loaded = datasets.Dataset.from_parquet(str(written(tmp_path, rows)))
    assert [loaded[0], loaded[1500]] == [rows[0] | {"late": None} | LOGPS, rows[-1] | LOGPS]


def test_a_typed_input_keeps_its_types_and_its_old_values_are_replaced(tmp_path):
    columns = {"n": pa.array([7], pa.uint8()), "day": [datetime.date(2020, 1, 2)], "error": ["own"]}
    pq.write_table(pa.table(columns | {"ref_chosen_logps": [0.0]}), tmp_path / "in.parquet")
    table = open_table(tmp_path / "in.parquet")
    write_split(tmp_path / "out.parquet", table, lambda: [RowError(0, "why")])
    result = pq.read_table(tmp_path / "out.parquet")
    assert result.select(list(columns)).equals(pa.table(columns))
    assert result.select(["ref_chosen_logps", "ref_error"]).to_pylist() == [
        {"ref_chosen_logps": None, "ref_error": "why"}
    ]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(0.5) | st.text("ab", max_size=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(values, min_size=1, max_size=3))
def test_any_json_reads_back_with_its_keys_in_order(tmp_path_factory, column):
    rows = [{"tools": [value]} for value in column]
    table = open_table(written(tmp_path_factory.mktemp("split"), rows))
    assert json.dumps([row.fields for row in table]) == json.dumps([row | LOGPS for row in rows])
