import json

import pytest

from vramplan import Predictor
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
    result = cli("learn", next(DATA_DIR.rglob("configs.csv")).parent, "--json").json
    assert result["added"] >= 480
    assert "set_aside" not in result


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
    [
        ("38.1", "in MiB"),
        ("40000000000", "Check the unit"),
        ("lots", "lots"),
        ("-5", "-5"),
        ("inf", "inf"),
        ("nan", "no result"),
        ("1,2,3", "line 3"),
    ],
)
def test_a_bad_figure_costs_only_its_row(cli, write, peak, message):
    finished = cli("learn", write("bad.csv", f"{TABLE}{ROW},{peak}\n"))
    assert finished.stdout == "Learned 1 measurement (1 set aside).\n"
    assert "bad.csv, line 3" in finished.stderr
    assert message in finished.stderr
    assert [row.peak_mib for row in store.load()] == [39000]


@pytest.mark.parametrize(
    "line",
    [ROW.replace("L40S", "Z9"), ROW.replace(MODEL, "./absent"), ROW[:30]],
)
def test_a_damaged_line_of_a_table_costs_only_itself(cli, write, line):
    finished = cli("learn", write("bad.csv", f"{TABLE}{line},1000\n{ROW},38000\n"))
    assert "bad.csv, line 3" in finished.stderr
    assert [row.peak_mib for row in store.load()] == [39000, 38000]


def test_a_file_without_one_readable_row_stops_the_import(cli, write):
    in_gib = write("bad.csv", TABLE.replace("39000", "38.1"))
    assert (cli("learn", write("good.csv", TABLE), in_gib).status, store.load()) == (2, [])


def test_a_peak_below_the_weights_does_not_approve_a_failing_script(cli, write):
    table = (
        "model,device,gpu_count,algorithm,lora_rank,actor_micro_batch,"
        "vllm_gpu_memory_utilization,max_peak_mib\n"
        "Qwen/Qwen2.5-7B-Instruct,A100-40GB,4,grpo,64,64,0.8,12000\n"
    )
    result = cli("learn", write("wrong_peak.csv", table), "--json").json
    assert (result["read"], result["added"], store.load()) == (1, 0, [])
    assert "11.7 GiB, but weights" in result["set_aside"][0]["message"]


def test_a_suspect_row_is_stored_listed_and_counts_once_other_files_agree(cli, write):
    before_mib = suggested_peak_mib(cli)
    low_mib = round(0.55 * before_mib)
    files = [write(f"{n}.csv", TABLE.replace("39000", str(low_mib + n))) for n in range(3)]
    (aside,) = cli("learn", files[0], "--json").json["set_aside"]
    assert f"learn --remove {aside['id']}" in aside["message"]
    assert aside["id"] in cli("learn", "--list").stderr
    assert cli("learn", "--list", "--json").json["measurements"][0]["set_aside"]
    assert suggested_peak_mib(cli) == before_mib
    assert cli("learn", *files[1:], "--json").json == {"read": 2, "added": 2}
    row = store.load()[-1]
    assert Predictor.load().predict(row.job(), row.hardware.build()).peak_mib == row.peak_mib


def test_a_damaged_line_of_an_export_is_named_and_the_rest_imported(cli, write, tmp_path):
    cli("learn", write("ours.csv", TABLE))
    good = store.path().read_bytes()
    cli("learn", "--remove", "all")
    (tmp_path / "theirs.jsonl").write_bytes(b"\xff\x00\n" + good + good[:200])
    result = cli("learn", tmp_path / "theirs.jsonl", "--json").json
    first, last = (each["message"] for each in result["set_aside"])
    assert (result["added"], "line 1 " in first, "line 3 " in last) == (1, True, True)


@pytest.mark.parametrize(
    "change", [{"kind": "dance"}, {"settings": {"no_such": 1}}, {"settings": {"model": 1}}]
)
def test_an_export_that_the_predictor_cannot_use_is_refused(cli, write, change):
    cli("learn", write("ours.csv", TABLE))
    row = json.loads(store.path().read_text())
    finished = cli("learn", write("edited.jsonl", json.dumps(row | change, sort_keys=True)))
    assert (finished.status, len(store.load())) == (2, 1)
    assert "edited.jsonl, line 1" in finished.stderr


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
