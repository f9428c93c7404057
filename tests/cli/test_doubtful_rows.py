"""Rows that must not be approved, or learned from, as they stand."""

import csv
import json

import pytest

from vramplan import CannotJudgeError, Hardware, Job, Predictor

HEADER = (
    "algorithm,model,device,gpu_count,lora_rank,actor_micro_batch,vllm_gpu_memory_utilization,"
    "peak_mib,outcome\n"
)
QWEN = "Qwen/Qwen2.5-7B-Instruct"
TOO_LARGE = f"grpo,{QWEN},A100-40GB,2,64,8,0.6"


@pytest.fixture
def table(tmp_path):
    def write(content):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def predicted(cli, table, tmp_path):
    def predict(content, *options):
        out = tmp_path / "out.csv"
        assert cli("predict", table(content), "--out", out, "--overwrite", *options).status == 0
        return list(csv.DictReader(out.read_text().splitlines()))

    return predict


@pytest.mark.parametrize("result", [",within_margin", ",ran", "37000,"])
def test_one_claim_far_under_a_narrow_interval_approves_nothing(cli, table, predicted, result):
    learned = cli("learn", table(f"{HEADER}{TOO_LARGE},{result}\n"), "--json").json
    assert (learned["added"], len(learned["set_aside"])) == (0, 1)
    [row] = predicted(f"{HEADER}{TOO_LARGE},,\n")
    assert row["predicted_label"] == "memory_failure"


@pytest.mark.parametrize("damage", [b'"', b"\0", b"\xff"])
def test_a_damaged_line_of_a_table_costs_only_itself(cli, table, damage):
    rows = [f"grpo,{QWEN},A100-40GB,2,64,{size},0.6,,oom\n".encode() for size in (8, 16, 32)]
    rows[1] = damage + rows[1]
    learned = cli("learn", table(b"".join([HEADER.encode(), *rows])), "--json").json
    assert learned["added"] == 2
    assert ["line 3" in each["message"] for each in learned["set_aside"]] == [True]


def test_a_pool_alone_is_a_result(cli, table):
    rows = f"algorithm,model,device,max_model_len,kv_cache_gib\nserve,{QWEN},H100-80GB,4096,54\n"
    assert cli("learn", table(rows), "--json").json["added"] == 1


def test_a_servers_blank_cells_take_the_defaults_of_its_card(predicted):
    rows = "algorithm,model,device,max_model_len,max_num_seqs,max_num_batched_tokens\n"
    blank, given = predicted(
        rows + "serve,Qwen/Qwen3-8B,L4,8192,,\nserve,Qwen/Qwen3-8B,L4,8192,256,2048\n"
    )
    assert blank["predicted_peak_mib"] == given["predicted_peak_mib"]
    assert blank["predicted_approved"] == "True"


@pytest.mark.parametrize(
    ("column", "cells", "says"),
    [
        ("quantization", f"sft,{QWEN},H100-80GB,nf4", "cannot be trained"),
        ("max_model_len", "serve,Qwen/Qwen3-8B,H100-80GB,131072", "model's context"),
        ("trl_version", "grpo,Qwen/Qwen2.5-0.5B,H100-80GB,0.9.6", "not modelled"),
        ("attn_implementation", "sft,Qwen/Qwen2.5-0.5B,T4,flash_attention_2", "Ampere"),
    ],
)
def test_a_row_that_its_framework_refuses_is_not_approved(predicted, column, cells, says):
    framework = "vllm" if cells.startswith("serve") else "trl"
    [row] = predicted(f"algorithm,model,device,{column},framework\n{cells},{framework}\n")
    assert row["predicted_approved"] == "False"
    assert says in row["predicted_notes"]


def test_a_fit_leaves_out_peaks_below_the_weights(cli, table, tmp_path):
    (folder := tmp_path / "runs").mkdir()
    rows = "algorithm,model,device,gpu_count,dtype,lora_rank,actor_micro_batch,peak_mib\n"
    good = f"sft,{QWEN},H100-80GB,1,bf16,8,1,18000\n"
    (folder / "trainer_runs.csv").write_text(rows + good + good.replace("18000", "900"))
    done = cli("predict", table(rows + good), "--train", folder, "--out", tmp_path / "out.csv")
    assert "1 of 2 runs cannot be true" in done.stderr


def test_a_paged_optimizer_spills_to_the_host_and_not_out_of_torchs_counters():
    job = Job("sft", QWEN, dtype="bf16", optim="paged_adamw_32bit", actor_micro_batch=1)
    prediction = Predictor.load().predict(job, Hardware("A100-40GB"))
    weights_and_gradients_mib = 4 * job.shape.parameters / 2**20
    assert prediction.allocated_mib == pytest.approx(weights_and_gradients_mib, rel=0.1)
    assert prediction.host_mib > 45_000


def test_a_chance_agrees_with_an_interval_that_passes_the_margin():
    older = {"trl_version": "0.13.0", "transformers_version": "4.47.0"}
    job = Job(
        "sft", QWEN, dtype="bf16", max_length=2048, lora_rank=16, actor_micro_batch=4, **older
    )
    hardware = Hardware("H100-80GB")
    prediction = Predictor.load().predict(job, hardware)
    assert prediction.peak_high_mib > hardware.limit_mib
    assert prediction.p_fit <= 0.95


@pytest.mark.parametrize(("kind", "version"), [("dpo", "0.21.0"), ("sft", "1.6.0")])
def test_a_trainer_that_was_not_measured_is_extrapolated(kind, version):
    job = Job(kind, "Qwen/Qwen2.5-1.5B-Instruct", trl_version=version, actor_micro_batch=1)
    assert Predictor.load().predict(job, Hardware("A100-80GB")).basis == "extrapolated"


@pytest.mark.slow
def test_an_unknown_quantisation_is_not_guessed(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "aqlm"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(CannotJudgeError, match="aqlm"):
        Job("serve", tmp_path).shape  # noqa: B018
