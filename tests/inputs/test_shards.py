"""Folders, globs and data sets of the hub."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vramplan import InputError
from vramplan.inputs import open_table

ULTRAFEEDBACK = [
    f"data/{split}-0000{shard}-of-00002.parquet"
    for split in ("train_prefs", "train_sft", "test_prefs")
    for shard in range(2)
]


@pytest.fixture
def read(tmp_path):
    """Makes files of one row, which is the file's name, and gives those that are read."""

    def names_read(names, path="", **options):
        for name in names:
            (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".parquet"):
                pq.write_table(pa.table({"prompt": [name]}), file)
            else:
                file.write_text(
                    f"prompt\n{name}" if ".csv" in name else json.dumps({"prompt": name})
                )
        return [row.fields["prompt"] for row in open_table(tmp_path / path, **options)]

    return names_read


@pytest.mark.parametrize(
    ("names", "options", "count"),
    [
        (["data/train-00000-of-00001-1f3a.parquet", "data/test-00000-of-00001.parquet"], {}, 1),
        (["part-9.jsonl", "part-10.jsonl", "dataset_info.json", ".cache/a.json"], {}, 2),
        (["a.csv", "b.csv", "context.txt"], {}, 2),
        (["train_1.jsonl", "train_2.jsonl", "train_sft.jsonl", "dev.jsonl"], {}, 2),
        (["gsm_train.jsonl", "gsm_test.jsonl"], {}, 1),
        (["train/0000.parquet", "test/0000.parquet"], {}, 1),
        (["train/en/0.jsonl", "test/en/0.jsonl"], {}, 1),
        (["split=train/0.parquet", "split=test/0.parquet"], {}, 1),
        (["train-prefs/a.jsonl", "train-sft/a.jsonl"], {"split": "train-prefs"}, 1),
        (["trainset.jsonl", "testset.jsonl"], {}, 1),
        (["train.jsonl", "test.parquet"], {}, 1),
        (["code.jsonl", "math.jsonl", "unit_test.jsonl"], {"split": "other"}, 2),
        (["test/a.jsonl", "train/a.jsonl"], {"split": "test"}, 1),
        (["main/train.jsonl", "socratic/train.jsonl"], {"subset": "main"}, 1),
        (ULTRAFEEDBACK, {"split": "train_prefs"}, 2),
        (ULTRAFEEDBACK, {"path": "data/train_p*"}, 2),
        (ULTRAFEEDBACK, {"path": "**/*.parquet", "split": "train_prefs", "limit": 1}, 1),
        (["a[1].jsonl", "a1.jsonl"], {"path": "a[1].jsonl"}, 1),
    ],
)
def test_one_split_is_read_in_order(read, names, options, count):
    assert read(names, **options) == names[:count]


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (
            ULTRAFEEDBACK,
            {},
            "never merged; choose with --split from test_prefs, train_prefs, train_sft",
        ),
        (ULTRAFEEDBACK, {"path": "data/train*"}, "never merged"),
        (ULTRAFEEDBACK, {"split": "train"}, "no split 'train'"),
        (["main/train.jsonl", "socratic/train.jsonl"], {}, "--subset"),
        (["a.jsonl"], {"path": "a.jsonl", "split": "test"}, "one file has no splits"),
        (["a.jsonl"], {"path": "*.parquet"}, "check the path"),
    ],
)
def test_what_is_ambiguous_is_refused(read, names, options, cause):
    with pytest.raises(InputError, match=cause):
        read(names, **options)


def test_a_bad_line_is_placed_in_its_own_file(tmp_path):
    (tmp_path / "a.jsonl").write_text('"one"\n"two"\n')
    (tmp_path / "b.jsonl").write_text('"three"\n{\n')
    table = open_table(tmp_path)
    assert [table.where(row) for row in table if row.error] == [f"{tmp_path / 'b.jsonl'}, line 2"]


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as `datasets` needs to load one repository."""

    FILES = {  # noqa: RUF012
        f"data/{split}-00000-of-00001.jsonl": json.dumps({"prompt": split}).encode()
        for split in ("train_prefs", "train_sft")
    }
    COMMIT = "a" * 40

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        files = [
            {"type": "file", "path": n, "size": len(b), "oid": n} for n, b in self.FILES.items()
        ]
        folder = {"type": "directory", "path": "data", "oid": "data"}
        if "/resolve/" in path:
            body = self.FILES.get(path.split("/resolve/")[1].partition("/")[2])
        elif "/tree/" in path:
            is_all = "recursive=true" in self.path.lower()
            listed = files if path.endswith("/data") else [folder, *files * is_all]
            body = json.dumps(listed).encode()
        elif "paths-info" in path:
            body = json.dumps([folder, *files]).encode()
        else:
            body = json.dumps({"id": "example/set", "sha": self.COMMIT, "siblings": []}).encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": self.COMMIT, "ETag": f'"{abs(hash(path))}"'}
        headers |= {"X-Error-Code": "EntryNotFound"} if body is None else {}
        for name, value in (headers | {"Content-Length": len(body or b"")}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_hub_id_goes_through_the_datasets_library(tmp_path):
    script = """
import datasets
from vramplan import InputError
from vramplan.inputs import open_table

datasets.config.USE_PARQUET_EXPORT = False  # It would ask another host.
print([row.fields for row in open_table("example/set", split="train_sft")])
try:
    open_table("example/set")
except InputError as error:
    print(error)
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        hub |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | hub, capture_output=True, text=True
        )
        server.shutdown()
    assert done.stdout.splitlines() == [
        "[{'prompt': 'train_sft'}]",
        "example/set: splits are never merged; choose with --split from train_prefs, train_sft.",
    ], done.stderr
