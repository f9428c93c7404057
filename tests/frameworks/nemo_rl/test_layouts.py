"""What each layout does to a GPU's memory, and which the search picks."""

import pytest

import vramplan
from vramplan import Hardware, Job, Predictor, planner
from vramplan.frameworks.nemo_rl.memory import footprint

DENSE, EXPERTS = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-30B-A3B"
H100S = Hardware("H100-80GB", 16)
MIB = 2**20


def stages(kind="sft", model=DENSE, hardware=H100S, **settings):
    return footprint(Job(kind, model, "nemo-rl", **settings), hardware).terms


def test_dtensor_shards_over_one_replica_whatever_its_tensor_size():
    whole_mib = Job("sft", DENSE).shape.parameters * 4 / MIB
    for layout, shards in (({}, 16), ({"train_tp_size": 4}, 16), ({"fsdp_replicas": 2}, 8)):
        weights_mib = stages(**layout)["training"]["weights"]
        assert weights_mib == pytest.approx(whole_mib / shards, rel=0.01)


@pytest.mark.parametrize("strategy", ["fsdp2", "megatron"])
def test_a_split_sequence_splits_activations_and_logits(strategy):
    usual = {"strategy": strategy, "max_length": 8192, "actor_micro_batch": 1}
    one, context, tensor, both = (
        stages(**usual, **layout)["training"]
        for layout in (
            {},
            {"train_cp_size": 2},
            {"train_tp_size": 2},
            {"train_tp_size": 2, "tp_sequence_parallel": True},
        )
    )
    for term in ("activations", "output_head"):
        assert context[term] == both[term] == pytest.approx(one[term] / 2, rel=0.02)
    assert both["activations"] < tensor["activations"] < one["activations"]


def test_generation_on_its_own_gpus_leaves_fewer_to_train():
    apart, halved = (
        stages("grpo", rollout_gpus=8),
        stages("grpo", hardware=Hardware("H100-80GB", 8)),
    )
    assert apart["training"]["weights"] == halved["training"]["weights"]
    assert "vllm_context" in halved["training"].keys() - apart["training"].keys()
    assert "optimizer_state" in apart["log_probs"].keys() - halved["log_probs"].keys()


def test_sglang_holds_its_passes_and_graphs_on_top_of_its_share():
    vllm, sglang = (
        stages("grpo", rollout_engine=name)["generation"] for name in ("vllm", "sglang")
    )
    share_mib = 0.6 * H100S.card.usable_mib
    assert sglang["vllm_weights"] + sglang["kv_cache"] == pytest.approx(share_mib)
    assert vllm["kv_cache"] < sglang["kv_cache"]


def test_a_budget_is_not_filled_by_a_few_short_rows():
    packed = {"token_batching": "packing", "max_length": 8192, "longest_length": 1024}
    few, many = (stages(train_batch_size=rows, **packed)["training"] for rows in (32, 1024))
    assert few["activations"] == pytest.approx(many["activations"] / 4)


def test_the_engines_notes_are_passed_on():
    notes = footprint(Job("grpo", "Qwen/Qwen2.5-VL-3B-Instruct", "nemo-rl"), H100S).notes
    assert any("vLLM profiles the vision" in note for note in notes)


@pytest.mark.parametrize(
    ("kind", "model", "settings", "said"),
    [
        ("sft", DENSE, {"train_tp_size": 3}, "does not divide the 16 GPUs"),
        ("sft", DENSE, {"train_pp_size": 2}, "a section that this job does not use"),
        ("sft", DENSE, {"strategy": "megatron", "train_cp_size": 2}, "needs packing"),
        ("sft", EXPERTS, {"strategy": "megatron", "train_tp_size": 2}, "sequence parallelism"),
        ("grpo", DENSE, {"rollout_gpus": 4}, "whole nodes"),
        ("rm", DENSE, {"strategy": "megatron"}, "no reward model"),
    ],
)
def test_rules(kind, model, settings, said):
    job = Job(kind, model, "nemo-rl", **settings)
    assert any(said in problem for problem in planner.problems(job, H100S))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "gpus", "split"),
    [
        (Job("grpo", EXPERTS, "nemo-rl"), 32, "train_ep_size"),
        (Job("sft", EXPERTS, "nemo-rl"), 16, "train_ep_size"),
        (Job("sft", EXPERTS, "nemo-rl", strategy="fsdp2"), 16, "train_ep_size"),
        (Job("sft", DENSE, "nemo-rl", max_length=65536), 8, "train_tp_size"),
        (Job("ppo", "Qwen/Qwen2.5-32B-Instruct", "nemo-rl"), 32, "partner_tp_size"),
    ],
    ids=str,
)
def test_the_search_splits_what_one_gpu_cannot_hold(job, gpus, split):
    hardware = Hardware("H100-80GB", gpus)
    plan = vramplan.suggest(job, hardware, predictor=Predictor.load(learned=False))
    assert plan.fits
    assert plan.best.tuned[split] > 1
    assert planner.problems(plan.tuned_job, hardware) == []
