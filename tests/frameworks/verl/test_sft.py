"""verl's two SFT trainers: how their scripts are read, and what they hold."""

from pathlib import Path

import pytest

from tests import launching
from vramplan import Hardware, Job, planner
from vramplan.core import MIB
from vramplan.launch.scripts import read_script

QWEN = "Qwen/Qwen2.5-1.5B-Instruct"
GPUS = Hardware("H100-80GB", 4)
H100 = ("--gpu", "H100-80GB", "--json")
NEWER = f"torchrun --nnodes 2 --nproc-per-node=4 -m verl.trainer.sft_trainer model.path={QWEN}"
OLDER = "torchrun --standalone --nproc_per_node=4 -m verl.trainer.fsdp_sft_trainer"
OLDER += f" model.partial_pretrain={QWEN}"
OLDER_JOB = Job("sft", QWEN, "verl", fsdp_sft_trainer=True, verl_version="0.7.0")


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        Path("train.sh").write_text(text + "\n")
        return Path("train.sh")

    return write


def update(job):
    return job.tool.memory.footprint(job, GPUS).terms["update"]


def test_sft_is_still_planned_for_trl_by_default():
    assert Job("sft", QWEN).framework == "trl"


def test_a_script_gets_the_trainers_defaults_and_torchruns_gpus(written):
    reading = read_script(written(f"{NEWER} engine.fsdp_size=4 model.use_liger=True"), {})[0]
    usual = {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 8192, "train_batch_size": 256}
    assert reading.settings.items() >= (usual | {"fsdp_size": 4, "max_length": 1024}).items()
    assert (reading.kind, reading.gpu_count, reading.nodes) == ("sft", 8, 2)
    assert (reading.unmodelled, reading.problems) == (["model.use_liger=True"], [])


def test_megatrons_keys_are_read(written):
    own = "engine=megatron optim=megatron engine.pipeline_model_parallel_size=2"
    own += " engine.override_transformer_config.recompute_granularity=selective"
    reading = read_script(written(f"{NEWER} {own}"), {})[0]
    expected = {"strategy": "megatron", "train_pp_size": 2, "recompute_modules": ("core_attn",)}
    assert (reading.settings.items() >= expected.items(), reading.unmodelled) == (True, [])


@pytest.mark.parametrize(
    ("text", "status", "says"),
    [
        (f"{NEWER} engine=veomni", 3, "engine=veomni"),
        (NEWER.replace("node=4", "node=$1"), 2, "--gpus"),
        (f"{NEWER} data.max_lenght=9", 1, "misspelling of data.max_length"),
        (f"{NEWER} data.max_length=9000", 1, "cannot hold a row of 9000"),
        (f"{OLDER} data.micro_batch_size_per_gpu=5", 1, "must divide the 64 rows"),
    ],
)
def test_what_cannot_run_or_be_judged_says_why(cli, written, text, status, says):
    done = cli("check", written(text), *H100)
    assert (done.status, says in str(done.json)) == (status, True)


def test_the_older_trainers_fix_is_in_its_own_keys(cli, written):
    found = cli("check", written(f"{OLDER} data.max_length=16384"), *H100).json
    assert found["versions"]["verl"]["version"] == "0.7.0"
    assert found["settings"]["strategy"] == "fsdp2"
    assert found["fix"]
    assert "engine." not in found["diff"]


def test_the_older_trainers_command_reads_back(cli, written):
    plan = planner.suggest(OLDER_JOB.replace(lora_rank=8), GPUS)
    found = cli("check", written(launching.launch_text(plan.tuned_job, GPUS)), *H100).json
    assert (found["stages"], found["problems"]) == (plan.best.prediction.stages, [])


def test_only_the_older_trainer_pads_short_rows():
    newer = Job("sft", QWEN, "verl")
    assert update(OLDER_JOB.replace(mean_length=100)) == update(OLDER_JOB)
    assert update(newer.replace(mean_length=100))["logits"] < update(newer)["logits"] / 3


@pytest.mark.slow
def test_the_older_loss_is_what_torch_holds():
    """The older trainer's lines, with the cast that CUDA's autocast makes."""
    import torch
    from torch.profiler import profile

    rows, length, vocabulary = 4, 16, OLDER_JOB.shape.vocab_size
    weights = torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)
    with profile(profile_memory=True) as profiled:
        logits = weights.expand(rows, length + 1, vocabulary).clone()
        shifted = logits[..., :-1, :].contiguous().view(-1, vocabulary)
        labels = torch.zeros(rows * length, dtype=torch.long)
        torch.nn.functional.cross_entropy(shifted.float(), labels).backward()
    events = (e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]")
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    peak_mib = torch.tensor(sizes).cumsum(0).max().item() / MIB

    job = OLDER_JOB.replace(actor_micro_batch=rows, max_length=length)
    assert update(job)["logits"] == pytest.approx(peak_mib, rel=0.02)


def test_a_trial_proves_only_a_pass_that_is_always_full(tmp_path):
    log = tmp_path / "log"
    log.write_text("step:1 - train/loss:1.0\nstep:2 - train/loss:0.9\n")
    budgeted = Job("sft", QWEN, "verl", use_dynamic_bsz=True)
    assert launching.trial_doubt(budgeted, log, tmp_path) is None
    assert "seldom" in launching.trial_doubt(Job("sft", QWEN, "verl"), log, tmp_path)
    assert "trainer.total_training_steps=2" in launching.trial_overrides(budgeted, GPUS, tmp_path)
