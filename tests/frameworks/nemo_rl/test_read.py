"""The back end, the layout and the engine that a config asks for, and what it leaves in doubt."""

import pytest

from tests.frameworks.nemo_rl.examples import QWEN

MEGATRON = "dtensor_cfg: {enabled: false, tensor_parallel_size: 8}, megatron_cfg: {enabled: true, "
APART = "policy: {generation: {colocated: {enabled: false, resources: %s}}}\ncluster: %s"
EIGHT = "\ncluster: {gpus_per_node: 8}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"policy: {{{MEGATRON} pipeline_model_parallel_size: 2, "
            "expert_model_parallel_size: 4}}",
            {"strategy": "megatron", "train_pp_size": 2, "train_ep_size": 4, "train_tp_size": 1},
        ),
        (
            "policy: {dtensor_cfg: {context_parallel_size: 2, dp_replicate_size: 2}, "
            "megatron_cfg: {enabled: false, tensor_model_parallel_size: 4, peft: {enabled: true}}}",
            {"train_cp_size": 2, "fsdp_replicas": 2, "train_tp_size": 1, "lora_rank": 0},
        ),
        (
            f"policy: {{{MEGATRON} optimizer: {{optimizer_offload_fraction: 1.0}}}}}}",
            {"optimizer_cpu_fraction": 0},
        ),
        (
            f"policy: {{{MEGATRON} recompute_granularity: selective, "
            "peft: {enabled: true, dim: 4}}}",
            {"recompute_modules": ("core_attn",), "lora_rank": 4},
        ),
        (
            f"policy: {{{MEGATRON} use_linear_ce_fusion_loss: true}}}}",
            {"loss_head": "fused_linear"},
        ),
        (
            f"policy: {{{MEGATRON} use_fused_linear_logprobs: true}}}}",
            {"loss_head": "fused_linear"},
        ),
        (APART % ("{gpus_per_node: 2}", "{gpus_per_node: 8}"), {"rollout_gpus": 2}),
        (
            APART % ("{gpus_per_node: 8, num_nodes: 3}", "{gpus_per_node: 8, num_nodes: 4}"),
            {"rollout_gpus": 24},
        ),
        (
            "policy: {generation: {backend: sglang, sglang_cfg: {mem_fraction_static: 0.8}}}",
            {"rollout_engine": "sglang", "vllm_gpu_memory_utilization": 0.8},
        ),
        (
            "policy: {generation: {vllm_kwargs: {kv_cache_memory_bytes: 2147483648}}}",
            {"kv_pool_gib": 2},
        ),
        (
            "policy: {hf_config_overrides: {rope_scaling: "
            "{factor: 2.0, original_max_position_embeddings: 32768}}}",
            {"max_positions": 65536},
        ),
    ],
)
def test_only_the_sections_in_use_count(read, text, expected):
    reading = read(text)
    settings = reading.job().settings
    assert {name: getattr(settings, name) for name in expected} == expected
    assert (reading.problems, reading.unmodelled, reading.notes) == ([], [], [])


def test_distillation_is_read_with_its_teacher(read):
    text = "teacher: {model_name: large, dtensor_cfg: {tensor_parallel_size: 4}}"
    job = read(text, "distillation").job()
    assert (job.kind, job.model, job.settings.train_batch_size) == ("grpo", QWEN, 32)
    assert (job.settings.teacher_model, job.settings.partner_tp_size) == ("large", 4)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "policy: {dtensor_cfg: {activation_checkpoiting: true}}",
            "mean activation_checkpointing?",
        ),
        ("policy: {megatron_cfg: {enabled: true}}", "both enabled"),
        ("policy: {generation: {colocated: {enabled: false}}}", "colocated.resources"),
        ("grpo: {async_grpo: {enabled: true}}", "Asynchronous"),
    ],
)
def test_a_slip_is_a_problem(read, text, said):
    (problem,) = read(text).problems
    assert said in problem


def test_a_forks_key_is_named(read):
    reading = read("policy: {curriculum: hard}")
    assert not reading.problems
    assert "policy.curriculum" in reading.notes[0]


@pytest.mark.parametrize(
    ("text", "is_bounded", "status"),
    [
        ("policy: {generation: {top_p: 0.9}}", True, 0),
        ("policy: {generation: {top_p: 0.9, vllm_cfg: {gpu_memory_utilization: 0.85}}}", True, 3),
        ("policy: {hf_config_overrides: {text_config: {num_hidden_layers: 99}}}", False, 3),
        ("policy: {optimizer: {name: mine.Shampoo}}", False, 3),
        (f"policy: {{{MEGATRON} attention_backend: unfused}}}}", False, 3),
    ],
)
def test_what_is_not_modelled_passes_only_within_its_bound(
    cli, read, recipe, text, is_bounded, status
):
    reading = read(text + EIGHT)
    (entry,) = reading.unmodelled
    assert (entry.partition("=")[0] in reading.most_growth) == is_bounded
    assert cli("check", recipe(text + EIGHT), "--gpu", "H100-80GB").status == status


def test_the_variable_that_lifts_the_rule_on_micro_batches_is_seen(cli, recipe, tmp_path):
    text = "policy: {model_name: Qwen/Qwen3-1.7B, logprob_batch_size: 2, "
    text += "dtensor_cfg: {tensor_parallel_size: 4}}"
    command = f"uv run examples/run_grpo.py --config {recipe(text + EIGHT)}\n"
    statuses = []
    for first_line in ("", "export NRL_IGNORE_TP_ACCURACY_CHECK=1\n"):
        (script := tmp_path / "train.sh").write_text(first_line + command)
        statuses.append(cli("check", script, "--gpu", "H100-80GB").status)
    assert statuses == [1, 0]
