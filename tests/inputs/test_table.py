import csv
import gzip
import io
import json
import os
import threading
import tracemalloc

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramplan.core.errors import InputError
from vramplan.inputs import open_table, plain_number
from vramplan.inputs.formats import json_rows
from vramplan.inputs.rows import MAX_ROW_CHARACTERS

ROWS = [{"id": "007", "prompt": "Café, or tea?"}, {"id": "1e3", "prompt": 'Say "hi"\ntwice'}]
CSV = 'id,prompt\n007,"Café, or tea?"\n1e3,"Say ""hi""\ntwice"\n'
SEMICOLONS = 'id;prompt\n007;Café, or tea?\n1e3;"Say ""hi""\ntwice"\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "It's late"}]


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def write(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return write


def fields(path, column=None):
    return [row.error or row.fields for row in open_table(path, column)]


SAME_ROWS = {
    "plain.csv": CSV,
    "excel.CSV": "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "title.csv": "Questions, for the demo\n\n" + SEMICOLONS,
    "padded-title.csv": "Prompt,\n,\n" + CSV,
    "separator-line.csv": "sep=;\n" + SEMICOLONS,
    "comment.csv": "# one, two, three\n" + CSV,
    "blank-rows.csv": "\n" + CSV.replace("1e3", ",\n\n1e3") + " \n",
    "spaces.csv": 'id, prompt\n007, "Café, or tea?"\n1e3, "Say ""hi""\ntwice"\n',
    "trailing.csv": 'id,prompt,\n007,"Café, or tea?",\n1e3,"Say ""hi""\ntwice",\n',
    "joined.csv": CSV.replace("1e3", "\ufeffid,prompt\n1e3"),
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them_give_the_same_rows(write, name):
    table = open_table(write(name, SAME_ROWS[name]))
    assert [row.fields for row in table] == ROWS
    assert (table.count(), table.columns) == (2, ["id", "prompt"])


@pytest.mark.parametrize("name", ["excel.CSV", "title.csv", "jq.jsonl", "zipped.jsonl.gz"])
def test_standard_input_is_recognised_and_can_be_read_again(write, monkeypatch, name):
    content = write(name, SAME_ROWS[name]).read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert fields("-") == fields("-") == fields(open_table("-").path) == ROWS
    assert open_table(open_table("-").path).name == "standard input"


def test_a_named_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[JSONL]).start()
    assert fields(pipe) == fields(pipe) == ROWS


@pytest.mark.parametrize("name", ["prompts.txt", "prompts"])
def test_text_is_a_prompt_on_each_line(write, name):
    prompts = ["[INST] one, two", "Is this a, question, or not?", '"a\u2028b"']
    table = open_table(write(name, "\ufeff" + "\r\n\r\n".join(prompts)))
    assert [(row.line, row.fields["prompt"]) for row in table] == list(
        zip([1, 3, 5], prompts, strict=True)
    )


def test_parquet_and_saved_datasets(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "one.parquet")
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(test=dataset.take(1), train=dataset).save_to_disk(tmp_path / "splits")
    for name in ("one.parquet", "saved", "splits"):
        assert fields(tmp_path / name) == ROWS


def test_irregular_messages_that_datasets_stores_as_json(write, tmp_path):
    rows = [{"messages": [*CHAT, {"role": "assistant", "tool_calls": [{"a": 1}]}]}]
    path = write("tools.jsonl", json.dumps(rows[0]))
    datasets.Dataset.from_json(str(path), cache_dir=tmp_path).to_parquet(tmp_path / "t.parquet")
    assert fields(tmp_path / "t.parquet") == rows


@pytest.mark.parametrize("cell", [json.dumps(CHAT), CHAT])
def test_messages_in_a_cell(write, cell):
    text = pd.DataFrame({"Messages": [cell], "other": [json.dumps(CHAT)]}).to_csv(index=False)
    assert fields(write("chat.csv", text)) == [{"Messages": CHAT, "other": json.dumps(CHAT)}]


def test_a_row_that_holds_a_column_name_is_not_the_header(write):
    path = write("kinds.csv", "text,kind\nWhy?,question\n")
    assert fields(path, "text") == fields(path) == [{"text": "Why?", "kind": "question"}]


def test_one_column_keeps_its_commas_and_tabs_keep_their_quotes(write):
    one_column = write("one.csv", 'prompt\na, b; c\n"d, e"\nf, question\n')
    assert [row["prompt"] for row in fields(one_column)] == ["a, b; c", "d, e", "f, question"]
    tabs = write("q.tsv", 'id\tprompt\n1\t"Hi" in French\n')
    assert fields(tabs) == [{"id": "1", "prompt": '"Hi" in French'}]


@pytest.mark.parametrize(
    ("name", "bad_line", "cause"),
    [
        ("a.jsonl", '{"prompt": "cut', "not valid JSON"),
        ("a.jsonl", "42", "a row is an object"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "occurs twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"a": ' * 40 + "1" + "}" * 40, "nested deeper"),
        ("a.jsonl", "[" * 100_000, "nested deeper"),
        ("a.jsonl", "x" * (MAX_ROW_CHARACTERS + 5), "longer than the limit"),
        ("a.csv", "1,one, two", "quote cells that contain ','"),
        ("a.csv", "1", "this row 1"),
        ("a.csv", '1,"a" b', "quote does not close"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_row_spoils_only_itself(write, name, bad_line, cause):
    head, good = ("id,prompt", "1,a") if name == "a.csv" else ("", '{"id": "1", "prompt": "a"}')
    first, bad, last = open_table(write(name, "\n".join([head, good, bad_line, good])))
    assert first.fields == last.fields == {"id": "1", "prompt": "a"}
    assert (bad.line, last.line, last.index) == (3, 4, 2)
    assert cause in bad.error


@pytest.mark.parametrize(
    "row",
    [
        '{"id": 123456789012345678901234567890, "a": [1e0, 0.1, -0.0, 1e999, 1E-2, -0]}',
        '{"a": [NaN, Infinity, -Infinity], "NaN": "NaNaN to Infinity"}',
        r'{"a": "\ud83d\ude00 \u00e9 \\u00e9 \\\u00e9 \u0000 \u005cu0000 \/", "b": [{}, [], ","]}',
        r'"half \ud83d of one"',
        r'"half \ude00 of one"',
        '{"prompt": "a", "prompt": "b"}',
        '[{"role": "user", "content": "a"}]',
        "42",
        "[" * 5000 + "]" * 5000,
    ],
    ids=lambda row: row[:20],
)
@pytest.mark.parametrize("read_characters", [1, 2, 3, 1000])
def test_an_array_has_the_values_and_errors_of_json_lines(write, monkeypatch, row, read_characters):
    monkeypatch.setattr(json_rows, "_READ_CHARACTERS", read_characters)
    lines = write("same.jsonl", f'\n"a"\n{row}\n"b"\n')
    array = write("same.json", f'[\n"a",\n{row},\n"b"\n]')
    assert repr(list(open_table(array))) == repr(list(open_table(lines)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", " \n", "no rows"),
        ("empty.json", "[]", "no rows"),
        ("blank.json", "\n", "no rows"),
        ("header.csv", "id,prompt\n", "no rows"),
        ("latin.txt", b"ok\n" * 5000 + b"caf\xe9\n", "line 5001: this is not UTF-8"),
        ("wide.csv", CSV.encode("utf-16"), "save it as UTF-8"),
        ("open.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: a quote does not close"),
        ("twice.csv", "prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("cut.json", '[\n{"prompt": "a"},\n{"prompt": ', "line 3: not valid JSON"),
        ("comma.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: not valid JSON"),
        ("digits.json", f'[{{"n": {"1" * 5000}, "x": 0.5}}]', "too many digits"),
        (
            "long.json",
            '[\n"' + "x" * (MAX_ROW_CHARACTERS + 200_000) + '"]',
            "longer than the limit",
        ),
        ("cut.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "damaged or cut short"),
        ("cut.parquet", b"PAR1 and no more", "not a complete Parquet"),
        ("book.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_an_unusable_file_is_refused_with_its_name_and_cause(write, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        open_table(write(name, content)).count()


def test_missing_files_and_folders_without_data(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        open_table(tmp_path / "absent.txt")
    with pytest.raises(InputError, match="holds no saved dataset"):
        open_table(tmp_path)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_rows_are_streamed(tmp_path, suffix):
    frame = pd.DataFrame({"prompt": [f"{index} " + "x" * 1000 for index in range(8000)], "n": 1})
    path = tmp_path / f"large.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.table(frame), path, compression="none")
    elif suffix == "csv":
        frame.to_csv(path)
    else:
        frame.to_json(path, orient="records", lines=suffix == "jsonl")
    table = open_table(path)
    tracemalloc.start()
    assert sum(row.error is None for row in table) == 8000
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 2


def test_the_digest_follows_the_content_alone(write):
    paths = [write("d.jsonl", JSONL), write("d.gz", gzip.compress(JSONL.encode()))]
    plain, zipped, other = (open_table(p).digest() for p in [*paths, write("e.jsonl", JSONL * 2)])
    assert plain == zipped != other


@pytest.mark.parametrize(
    ("text", "plain"), [("0,6", "0.6"), ("0,625", "0.625"), ("1,5e-3", "1.5e-3"), ("a,b", "a,b")]
)
def test_decimal_commas(text, plain):
    assert plain_number(text) == plain


def test_a_comma_that_could_mark_thousands_is_refused():
    with pytest.raises(ValueError, match=r"1024 or 1\.024"):
        plain_number("1,024")


cells = st.text(st.sampled_from(list('ab07 ,;|\t"\n#é')), max_size=12)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.tuples(cells, cells.filter(str.strip)), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_reads_back(write, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("id", "Prompt"), *rows])
    assert fields(write("any.csv", text.getvalue())) == [{"id": a, "Prompt": b} for a, b in rows]


@given(st.lists(json_values, min_size=1, max_size=5), st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_json_array_reads_back_wherever_it_is_cut(write, values, indent, read_characters):
    rows = [{"prompt": value} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_CHARACTERS", read_characters)
        assert fields(write("any.json", json.dumps(rows, indent=indent))) == rows


@given(
    st.binary(max_size=40) | st.text('[]{}":,\n\\;1e-a ', max_size=40).map(str.encode),
    st.sampled_from(["", ".txt", ".csv", ".json", ".jsonl", ".parquet"]),
    st.sampled_from([b"", b"id,prompt\n", b'[{"a":', b"\x1f\x8b", b"\xff\xff\xff\xff"]),
)
def test_any_bytes_give_rows_or_a_message(write, content, suffix, start):
    path = write(f"noise{suffix}", start + content)
    try:
        table = open_table(path)
        assert [row.index for row in table] == list(range(table.count()))
    except InputError as error:
        assert str(error).startswith(str(path))
