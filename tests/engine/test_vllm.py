"""The real vLLM behind `run`. On the CPU, set the variables that docs/engines.md lists."""

import json
import socket
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest

from vramplan import Plan
from vramplan.devices import has_gpu
from vramplan.runner.journal import Journal

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed"),
]
ROWS = [
    {"prompt": "Name a red fruit."},
    {"prompt": ""},
    {"prompt": "Count: one, two, one, two,", "max_tokens": 5},
    {"prompt": "Why is the sky blue?"},
]
GREEDY = ("--temperature", 0, "--repetition-penalty", 1.3, "--logprobs", "--stop", " because")


@pytest.fixture
def generate(cli, real_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))

    def run(out, *options):
        given = ("--model", real_model, "--dtype", "float32", "--n", 2, "--max-new-tokens", 24)
        done = cli("run", "generate", "rows.jsonl", *given, *options, "--out", out, "--json")
        assert done.status == 1, done.stderr
        return done.json, [json.loads(line) for line in Path(out).read_text().splitlines()]

    return run


def test_greedy_text_and_log_probs_equal_the_built_in_engines(generate):
    (report, theirs), (_, ours) = (generate(e, *GREEDY, "--engine", e) for e in ("vllm", "builtin"))
    assert (report["engine"], report["failed"]) == ("vllm", 1)
    for one, other in zip(theirs, ours, strict=True):
        logps = [row.pop("completion_logprobs", [[]])[0] for row in (one, other)]
        assert (one, logps[0]) == (other, pytest.approx(logps[1], abs=1e-3))
    assert theirs[2]["completion_tokens"] == [5, 5]


def test_an_adapter_under_a_multimodal_models_names_is_applied(generate, real_model):
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(lora_alpha=2, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(real_model), config).save_pretrained("a")
    saved = load_file(file := "a/adapter_model.safetensors").items()
    save_file({n.replace(".layers.", ".language_model.layers."): t.clone() for n, t in saved}, file)
    runs = [("builtin",), ("builtin", "--adapter", "a"), ("vllm", "--adapter", "a")]
    base, ours, theirs = (
        generate(f"out{at}", *GREEDY, "--engine", *run)[1][0]["completion_logprobs"][0][0]
        for at, run in enumerate(runs)
    )
    assert abs(theirs - ours) < abs(base - ours) / 10


def test_a_resumed_run_keeps_its_engine_and_its_seeds(generate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "discard", lambda _: None)
        _, whole = generate("out", "--engine", "vllm", "--top-k", 30, "--min-p", 0.02)
    journal = Path("out.journal")
    header, *results = journal.read_text().splitlines(keepends=True)
    journal.write_text(header + next(line for line in results if "texts" in line))
    Path("out").unlink()
    report, resumed = generate("out", "--top-k", 30, "--min-p", 0.02)
    assert (report["engine"], report["resumed_rows"], resumed) == ("vllm", 1, whole)
    assert len(set(whole[3]["completions"])) == 2


def test_completions_follow_a_schema(generate):
    colour = {"colour": {"enum": ["red", "blue"]}}
    schema = {"type": "object", "properties": colour, "required": ["colour"]}
    Path("schema.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    report, rows = generate("out", "--json-schema", "schema.json", "--temperature", 0)
    assert report["engine"] == "vllm"
    assert json.loads(rows[0]["completions"][0]) in ({"colour": "red"}, {"colour": "blue"})


def test_a_probe_confirms_a_plan(cli, generate, real_model):
    given = (
        "--model",
        real_model,
        "--engine",
        "vllm",
        "--data",
        "rows.jsonl",
        "--out",
        "plan.yaml",
    )
    assert cli("suggest", "generate", *given).status == 0
    assert cli("probe", "plan.yaml", "--attempts", 1, "--budget", "10m").status == 0
    assert Plan.load("plan.yaml").confirmed.settings["engine"] == "vllm"


def server_command():
    """`vllm serve` needs a distribution named vllm. A build of another name has the module."""
    if any(distributions(name="vllm")):
        return Path(sys.executable).with_name("vllm"), "serve"
    return sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"


def test_a_probe_starts_a_real_server_on_loopback_and_ends_it(
    cli, real_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")  # Else it is a share of the whole machine.
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = unused.getsockname()
    plan = tmp_path / "plan.yaml"
    given = ("--model", real_model, "--set", "max_model_len=512", "--set", "enforce_eager=true")
    device = "0" if has_gpu() else "cpu"
    assert cli("suggest", "serve", *given, "--devices", device, "--out", plan).status == 0
    serve = (*server_command(), real_model, "--host", address[0], "--port", address[1])
    done = cli("probe", plan, "--attempts", 1, "--budget", "15m", "--json", "--", *serve)
    assert done.status == 0, done.stderr
    assert done.json["peak_mib"] > 1024
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
