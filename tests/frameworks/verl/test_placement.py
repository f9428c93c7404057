"""Where verl's state and engines are: shards, the host, GPUs of their own, and other models."""

import pytest

from tests import launching
from vramplan import Hardware, Job, Predictor, planner
from vramplan.frameworks.verl import memory
from vramplan.frameworks.verl.settings import ACTOR, FSDP, REWARD, ROLLOUT, TEACHER
from vramplan.launch.scripts import read_script
from vramplan.planner.ways_out import blocker

QWEN = "Qwen/Qwen2.5-7B-Instruct"
H100S = Hardware("H100-80GB", 8)
JOB = Job("grpo", QWEN, assume_lengths="cap")
START = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {ROLLOUT}.name=vllm \\
  actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.model.path="""
CASES = {
    "fsdp_size": f"Qwen/Qwen3-32B trainer.nnodes=4 {ROLLOUT}.tensor_model_parallel_size=4 "
    f"{FSDP}.fsdp_size=4",
    "reward_model": f"Qwen/Qwen3-8B {REWARD}.enable=True {REWARD}.rollout.name=vllm "
    f"{REWARD}.model_path=Qwen/Qwen2.5-72B-Instruct {REWARD}.rollout.tensor_model_parallel_size=1",
    "eager_entropy": "Qwen/Qwen3-8B data.max_response_length=16384 "
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=32768 "
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu=65536 {FSDP}.optimizer_offload=True "
    f"actor_rollout_ref.actor.use_torch_compile=False {FSDP}.use_torch_compile=False",
    "offload_policy": f"Qwen/Qwen3-32B {ACTOR}.strategy=fsdp2 {FSDP}.offload_policy=True "
    f"{ROLLOUT}.tensor_model_parallel_size=4 {ACTOR}.ppo_max_token_len_per_gpu=4096",
}


def terms(job, stage, hardware=H100S):
    return memory.footprint(job, hardware).terms[stage]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "status", "highest", "advice"),
    [
        ("fsdp_size", 1, "optimizer_step", "fsdp_size=-1"),
        ("reward_model", 1, "reward", "reward_tp_size="),
        ("eager_entropy", 1, "log_prob", ""),
        ("offload_policy", 0, "rollout", ""),
    ],
)
def test_a_large_setting_decides_the_verdict(cli, tmp_path, case, status, highest, advice):
    (path := tmp_path / "train.sh").write_text(START + CASES[case] + "\n")
    done = cli("check", path, "--gpu", "H100-80GB", "--json")
    stages = done.json["stages"]
    assert (done.status, max(stages, key=stages.get), done.json["unmodelled"]) == (
        status,
        highest,
        [],
    )
    assert advice in " ".join([done.json["diff"], *done.json["ways_out"]])


def test_fsdp_size_replicates_the_state():
    halved = terms(JOB.replace(fsdp_size=4), "update")
    assert halved["optimizer_state"] == 2 * terms(JOB, "update")["optimizer_state"]
    assert terms(JOB.replace(fsdp_size=32), "update") == terms(JOB, "update")
    assert "fsdp_size" in planner.problems(JOB.replace(fsdp_size=3), H100S)[0]


def test_only_fsdp2_steps_on_the_host():
    job = JOB.replace(offload_policy=True)
    assert terms(job, "update") == terms(JOB, "update")
    second = job.replace(strategy="fsdp2")
    assert terms(second, "update").keys().isdisjoint({"weights", "gradients", "optimizer_state"})
    assert memory.footprint(second, H100S).host_mib > memory.footprint(job, H100S).host_mib


@pytest.mark.parametrize(("version", "switch"), [("0.9.1", "use"), ("0.7.1", "actor")])
def test_each_release_has_one_switch_that_compiles_the_entropy(version, switch):
    for name in ("use", "actor"):
        job = JOB.replace(verl_version=version, **{f"{name}_torch_compile": False})
        assert ("eager_entropy" in terms(job, "log_prob")) == (name == switch)


def test_sglang_takes_its_share_of_what_the_trainer_leaves():
    job = JOB.replace(rollout_engine="sglang", strategy="fsdp2")
    resident, offloaded = (
        terms(job, "wake_up"),
        terms(job.replace(parameter_offload=True), "wake_up"),
    )
    assert offloaded["kv_cache"] - resident["kv_cache"] == pytest.approx(resident["weights"] / 2)


def test_on_their_own_gpus_rollouts_and_training_do_not_meet():
    job = JOB.replace(rollout_gpus=4, vllm_gpu_memory_utilization=0.85)
    assert "weights" not in terms(job, "rollout")
    update = terms(job, "update")
    assert "cuda_graphs" not in update
    assert update["weights"] == terms(JOB, "update", Hardware("H100-80GB", 4))["weights"]
    assert "weights" in terms(job.replace(hybrid_engine=True), "rollout")
    assert "none to train on" in planner.problems(job.replace(rollout_gpus=8), H100S)[0]


def test_a_data_parallel_engine_shares_out_only_experts():
    dense, mixture = JOB, Job("grpo", "Qwen/Qwen3-30B-A3B", rollout_tp_size=2)
    whole, spread = (
        [
            terms(job.replace(rollout_dp_size=size), "wake_up")["vllm_weights"]
            for job in (dense, mixture)
        ]
        for size in (1, 2)
    )
    assert spread[0] == whole[0]
    assert 0.5 < spread[1] / whole[1] < 0.55


def test_a_reward_model_sleeps_beside_the_trainer_or_has_its_own_gpus():
    job = JOB.replace(reward_model="Qwen/Qwen2.5-1.5B-Instruct")
    assert terms(job, "update")["contexts"] > terms(JOB, "update")["contexts"]
    assert terms(job, "reward").keys() >= {"weights", "kv_cache"}
    assert "weights" not in terms(job.replace(reward_gpus=4), "reward")
    assert "kv_cache" not in terms(job.replace(verl_version="0.6.1"), "reward")


@pytest.mark.parametrize(("tokens", "status"), [(4096, 0), (32768, 3)])
def test_a_top_k_loss_passes_only_with_room_for_its_logits(cli, tmp_path, tokens, status):
    taught = f"distillation.enabled=True distillation.nnodes=1 {TEACHER}.model_path={QWEN} "
    taught += "distillation.distillation_loss.loss_mode=forward_kl_topk"
    budget = f"{ACTOR}.ppo_max_token_len_per_gpu={tokens}"
    (path := tmp_path / "train.sh").write_text(f"{START}{QWEN} {taught} {budget}\n")
    assert cli("check", path, "--gpu", "H100-80GB").status == status


def test_without_a_pass_for_the_old_log_probs_only_the_reference_scores():
    job = JOB.replace(bypass_mode=True)
    assert "entropy_softmax" in terms(JOB, "log_prob").keys() - terms(job, "log_prob").keys()
    assert "scoring_logits" not in terms(job.replace(use_kl_reference=False), "log_prob")


@pytest.mark.slow
def test_every_pool_is_launched_and_read_back(tmp_path, verl_refusals):
    pools = {"rollout_gpus": 4, "reward_gpus": 2, "teacher_gpus": 2, "teacher_tp_size": 2}
    job = JOB.replace(reward_model="Qwen/Qwen2.5-1.5B-Instruct", distills=True, **pools)
    hardware = Hardware("H100-80GB", 16)
    (path := tmp_path / "train.sh").write_text(launching.launch_text(job, hardware))

    reading, _ = read_script(path, {})

    assert planner.problems(job, hardware) == []
    assert (reading.gpu_count, reading.problems, reading.unmodelled) == (16, [], [])
    read = reading.job().replace(assume_lengths="cap")
    assert memory.footprint(read, hardware).terms == memory.footprint(job, hardware).terms
    assert verl_refusals([launching.overrides(job, hardware)]) == [None]


def test_a_fused_head_is_chosen_only_where_it_is_needed():
    job, card = Job("grpo", "Qwen/Qwen2.5-1.5B-Instruct", lora_rank=16), Hardware("RTX-4090")
    long = planner.suggest(job.replace(max_response_length=30000), card)
    assert long.fits
    assert long.best.tuned["use_fused_kernels"]
    assert "use_fused_kernels" not in planner.suggest(job, card).best.tuned


@pytest.mark.slow
def test_another_engine_is_a_way_out_and_a_small_host_is_named():
    job, four = Job("grpo", "Qwen/Qwen3-32B"), Hardware("H100-80GB", 4)
    ways = " ".join(planner.suggest(job, four).ways_out)
    assert "--set strategy=megatron" in ways
    assert "--set offload_policy=True" in ways
    on_host = job.replace(strategy="fsdp2", offload_policy=True)
    plan = planner.suggest(on_host.replace(rollout_tp_size=4), four)
    assert plan.fits
    plan.hardware = four.replace(host_memory_mib=2**18)
    assert not Predictor.load().predict(plan.tuned_job, plan.hardware).approved
    assert "host RAM" in blocker(plan, Predictor.load())
