"""Megatron under verl: its stages, its rules, its search, and its keys in both directions."""

import subprocess
from pathlib import Path

import pytest

from tests import launching
from vramplan import Hardware, Job, planner
from vramplan.core import MIB
from vramplan.frameworks.verl import megatron_keys, memory
from vramplan.frameworks.verl.settings import ACTOR, MEGATRON, OPTIMIZER, REF, TRANSFORMER
from vramplan.launch.scripts import read_script

MIXTURE, DENSE = "Qwen/Qwen3-30B-A3B", "Qwen/Qwen2.5-7B-Instruct"
H100S = Hardware("H100-80GB", 8)
JOB = Job("grpo", DENSE, strategy="megatron", train_tp_size=2, assume_lengths="cap")
SCRIPT = f"""python -m verl.trainer.main_ppo model_engine=megatron algorithm.adv_estimator=grpo \\
  actor_rollout_ref.model.path={DENSE} actor_rollout_ref.rollout.name=vllm \\
  {ACTOR}.use_dynamic_bsz=True {MEGATRON}.tensor_model_parallel_size=2"""


def terms(job, stage):
    return memory.footprint(job, H100S).terms[stage]


@pytest.fixture
def script(tmp_path):
    def write(*overrides):
        path = tmp_path / "train.sh"
        path.write_text(" ".join([SCRIPT, *overrides]) + "\n")
        return path

    return write


def test_a_gpu_holds_its_split_of_the_weights_and_a_shard_of_the_optimizer():
    update, parameters = terms(JOB, "update"), JOB.shape.parameters / MIB
    state = [update[name] for name in ("weights", "reference_weights", "gradients")]
    assert state == pytest.approx([parameters, parameters, 2 * parameters], rel=1e-3)
    assert update["optimizer_state"] == pytest.approx(12 * parameters / 8, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"optimizer_offload": True}, {"weights", "gradients", "reference_weights"}),
        ({"parameter_offload": True}, {"optimizer_state"}),
        (
            {"parameter_offload": True, "verl_version": "0.6.1"},
            {"optimizer_state", "reference_weights"},
        ),
        ({"ref_parameter_offload": True, "optimizer_cpu_fraction": 1}, {"weights", "gradients"}),
    ],
)
def test_an_offload_frees_its_part_for_the_engine(settings, left):
    state = {"weights", "gradients", "optimizer_state", "reference_weights"}
    assert terms(JOB.replace(**settings), "rollout").keys() & state == left


def test_the_sync_loads_offloaded_weights_without_their_gradients():
    synced = terms(JOB.replace(parameter_offload=True), "weight_sync")
    assert synced.keys() & {"weights", "gradients", "vllm_weights"} == {"weights", "vllm_weights"}


def test_a_token_budget_is_of_one_context_parallel_gpu():
    dynamic = JOB.replace(use_dynamic_bsz=True)
    split = terms(dynamic.replace(train_cp_size=2), "update")
    assert split["output_head"] == terms(dynamic, "update")["output_head"]
    fixed = JOB.replace(actor_micro_batch=32)
    halved = terms(fixed.replace(train_cp_size=2), "update")
    assert 2 * halved["output_head"] == terms(fixed, "update")["output_head"]


def test_a_critic_is_idle_beside_the_actor_until_it_is_offloaded():
    ppo = Job("ppo", DENSE, **JOB.given)
    assert terms(ppo, "update")["critic_gradients"] > 0
    offloaded = ppo.replace(critic_parameter_offload=True)
    assert "critic_gradients" not in terms(offloaded, "update")
    assert terms(offloaded, "critic")["critic_gradients"] > 0


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"strategy": "fsdp2"}, "needs strategy=megatron"),
        ({"sequence_parallel_size": 2}, "train_cp_size"),
        ({"entropy_chunking": True, "entropy_coeff": 0.01}, "entropy bonus"),
        ({"train_ep_size": 2}, "0 experts"),
        ({"train_pp_size": 2, "train_vpp_size": 2, "train_batch_size": 8}, "interleaved"),
        ({"train_pp_size": 8}, "does not divide the 8 GPUs"),
    ],
)
def test_a_layout_that_does_not_start_is_a_problem(settings, says):
    assert planner.problems(JOB, H100S) == []
    assert says in " ".join(planner.problems(JOB.replace(**settings), H100S))


def test_a_mixture_is_planned_with_expert_parallelism_unless_fsdp_is_asked_for():
    plan = planner.suggest(Job("grpo", MIXTURE), H100S)
    assert plan.fits
    assert plan.best.tuned.items() >= {"strategy": "megatron", "train_ep_size": 8}.items()
    for job in (Job("grpo", MIXTURE, strategy="fsdp2"), Job("grpo", DENSE)):
        assert not any("train_ep_size" in each for each in planner.tunings(job, H100S))


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [
        ([], {"gradient_checkpointing": False, "train_tp_size": 2}),
        ([f"{TRANSFORMER}.recompute_granularity=selective"], {"recompute_modules": ("core_attn",)}),
        ([f"+{OPTIMIZER}.optimizer_offload_fraction=1"], {"optimizer_cpu_fraction": 0}),
        (
            [
                f"+{OPTIMIZER}.optimizer_offload_fraction=0.5",
                f"+{OPTIMIZER}.optimizer_cpu_offload=True",
            ],
            {"optimizer_cpu_fraction": 0.5, "precision_aware_optimizer": False},
        ),
        (["actor_rollout_ref.model.lora_rank=8"], {"lora_rank": 0}),
        (["actor_rollout_ref.model.lora.rank=8"], {"lora_rank": 8}),
    ],
)
def test_a_script_is_read_as_megatron_takes_it(script, overrides, settings):
    reading, _ = read_script(script(*overrides), {})
    assert reading.job().to_dict().items() >= (settings | {"strategy": "megatron"}).items()
    assert reading.unmodelled == []


def test_a_reference_of_another_layout_is_not_modelled(script):
    own = f"{REF}.megatron.tensor_model_parallel_size=4"
    assert read_script(script(own, f"{ACTOR}.use_kl_loss=True"), {})[0].unmodelled == [own]
    assert read_script(script(own), {})[0].unmodelled == []


@pytest.mark.slow
def test_a_fix_stays_with_megatron_and_verl_takes_it(cli, script, verl_refusals):
    path = script(f"{ACTOR}.ppo_max_token_len_per_gpu=32768", "data.max_response_length=32000")
    failed = cli("check", path, "--gpu", "H100", "--json").json
    assert failed["label"] == "memory_failure"
    assert failed["fix"].keys().isdisjoint({"strategy", "gpu_count"})

    subprocess.run(["patch", path], input=failed["diff"], text=True, check=True)

    assert cli("check", path, "--gpu", "H100").status == 0
    words = Path(path).read_text().replace("\\\n", " ").split()[3:]
    assert verl_refusals([words]) == [None]


@pytest.mark.slow
def test_what_a_new_command_leaves_out_is_verls_default(verl_config):
    ppo = Job("ppo", MIXTURE, train_tp_size=2, train_ep_size=4, train_etp_size=1, train_pp_size=2)
    printed = launching.launch_text(ppo, H100S).replace("\\\n", " ").split()[3:]
    composed, whole = verl_config(printed), launching.config(ppo, H100S)
    # Off is megatron-core's own default, for which verl's YAML has no key.
    on_cpu = (megatron_keys.CPU_OPTIMIZER, megatron_keys.twin(megatron_keys.CPU_OPTIMIZER))
    assert (
        dict.fromkeys(on_cpu, False) | {k: composed[k] for k in whole if k not in on_cpu} == whole
    )
