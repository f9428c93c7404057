import json

import pytest

from vramplan.core import store
from vramplan.core.paths import DATA_DIR

MODEL = "Qwen/Qwen2.5-3B-Instruct"
SETTINGS = {
    "lora_rank": 64,
    "actor_micro_batch": 4,
    "vllm_gpu_memory_utilization": 0.5,
    "parameter_offload": 0,
    "rollout_tp_size": 1,
    "train_batch_size": 32,
}
HEADER = f"config,model,device,gpu_count,algorithm,{','.join(SETTINGS)}"
ROW = f"a,{MODEL},L40S,2,grpo,{','.join(map(str, SETTINGS.values()))}"
TABLE = f"{HEADER},max_peak_mib\n{ROW},39000\n"
LOG = "INFO [gpu_worker.py:424] Available KV cache memory: 55.25 GiB\n"


@pytest.fixture
def write(tmp_path):
    def save(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def suggested_peak_mib(cli):
    pinned = [item for name, value in SETTINGS.items() for item in ("--set", f"{name}={value}")]
    plan = cli("suggest", "grpo", "--model", MODEL, "--gpu", "L40S", "--gpus", 2, *pinned, "--json")
    return plan.json["candidates"][0]["peak_mib"]


def test_the_next_suggestion_uses_a_table_until_it_is_removed(cli, write):
    before_mib = suggested_peak_mib(cli)
    assert cli("learn", write("ours.csv", TABLE), "--json").json == {"read": 1, "added": 1}
    assert abs(suggested_peak_mib(cli) - 39000) < abs(before_mib - 39000) / 2
    assert cli("learn", "--remove", "ours.csv").stdout == "Removed 1 measurement.\n"
    assert suggested_peak_mib(cli) == before_mib


def test_importing_twice_adds_nothing_however_the_table_was_saved(cli, write):
    cli("learn", write("ours.csv", TABLE))
    from_excel = write("Copy.CSV", TABLE.replace(",", ";").replace("\n", "\r\n"), "utf-8-sig")
    assert cli("learn", from_excel).stdout == "Learned 0 measurements (1 known already).\n"
    assert len(store.load()) == 1


def test_runs_join_their_configurations_in_either_order_or_as_a_folder(cli, write, tmp_path):
    configs = write("configs.csv", f"{HEADER}\n{ROW}\n")
    runs = write(
        "runs.csv",
        "config,seed,outcome,peak_mib\na,1,within_margin,30000\na,2,within_margin,31000\n",
    )
    assert "vramplan learn configs.csv runs.csv" in cli("learn", runs).stderr
    assert cli("learn", runs, configs, "--json").json["added"] == 1
    assert cli("learn", tmp_path, "--json").json == {"read": 1, "added": 0}
    assert store.load()[0].peak_mib == 31000


def test_every_shipped_measurement_can_be_imported(cli):
    assert cli("learn", next(DATA_DIR.rglob("configs.csv")).parent, "--json").json["read"] >= 480


def test_a_vllm_log_needs_only_what_it_does_not_say(cli, write):
    log = write("server.log", LOG)
    assert "--model" in cli("learn", log).stderr
    given = ["--model", MODEL, "--gpu", "H100-80GB", "--set", "gpu_memory_utilization=0.8"]
    assert cli("learn", log, *given).status == 0
    (row,) = cli("learn", "--list", "--json").json["measurements"]
    assert (row["kind"], row["kv_cache_mib"], row["source"]) == ("serve", 56576, "server.log")


def test_an_export_moves_to_a_colleague_and_one_row_can_be_removed(cli, write, tmp_path):
    cli("learn", write("ours.csv", f"{TABLE}{ROW},38000\n"))
    mine = cli("learn", "--list", "--json").json["measurements"]
    assert cli("learn", "--export", tmp_path / "shared").status == 0
    assert "--overwrite" in cli("learn", "--export", tmp_path / "shared").stderr
    assert cli("learn", "--remove", "all", "--json").json == {"removed": 2}
    cli("learn", tmp_path / "shared")
    assert cli("learn", "--list", "--json").json["measurements"] == mine
    cli("learn", "--remove", mine[0]["id"])
    listing = cli("learn", "--list").stdout
    assert (mine[0]["id"] in listing, mine[1]["id"] in listing) == (False, True)


@pytest.mark.parametrize(
    ("peak", "message"),
    [("38.1", "in MiB"), ("40000000000", "Check the unit"), ("lots", "line 3")],
)
def test_one_bad_figure_keeps_everything_out(cli, write, peak, message):
    finished = cli("learn", write("good.csv", TABLE), write("bad.csv", f"{TABLE}{ROW},{peak}\n"))
    assert finished.status == 2
    assert "bad.csv" in finished.stderr
    assert message in finished.stderr
    assert store.load() == []


@pytest.mark.parametrize(
    "change", [{"kind": "dance"}, {"settings": {"no_such": 1}}, {"settings": {"model": 1}}]
)
def test_an_export_that_the_predictor_cannot_use_is_refused(cli, write, change):
    cli("learn", write("ours.csv", TABLE))
    row = json.loads(store.path().read_text())
    finished = cli("learn", write("edited.jsonl", json.dumps(row | change, sort_keys=True)))
    assert (finished.status, len(store.load())) == (2, 1)
    assert "edited.jsonl, measurement 1" in finished.stderr


def test_a_listing_shows_names_as_text(cli, write):
    cli("learn", write("[red]\x1b[2J.csv", TABLE))
    assert r"[red]\x1b[2J.csv" in cli("learn", "--list").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give files"),
        (["--list", "--remove", "all"], "Give files"),
        (["--list", "--gpu", "T4"], "describe files"),
        (["absent.csv"], "no such file"),
        (["--remove", "typo"], "--list"),
        (["--export", "unwritten.jsonl"], "nothing to export"),
    ],
)
def test_bad_usage_names_the_way_out(cli, arguments, message):
    finished = cli("learn", *arguments)
    assert finished.status == 2
    assert message in finished.stderr
