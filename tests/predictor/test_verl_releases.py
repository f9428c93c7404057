"""What moves with verl's release, and with the kind of checkpoint."""

import json

import pytest

from vramplan import Hardware, Job
from vramplan.core import CannotJudgeError
from vramplan.frameworks.verl import memory as verl
from vramplan.frameworks.verl.model import LOGITS_DIVIDED_IN_PLACE

QWEN_7B = "Qwen/Qwen2.5-7B-Instruct"
H100 = Hardware("H100-80GB", 8)


def terms(job, stage):
    return verl.footprint(job, H100).terms[stage]


def test_the_order_of_sequences_decides_the_fullest_pass(grpo):
    job = grpo(train_batch_size=1024, rollout_n=5, actor_micro_batch=16, total_training_steps=100)
    changes = [{"verl_version": "0.6.0"}, {}, {"use_v1": False}, {"verl_version": "0.6.1"}]
    as_in_data, v1, v0, first_sorted = (
        terms(job.replace(**change), "update")["checkpoints"] for change in changes
    )
    assert 1.02 * as_in_data < v1 < v0 / 1.02
    assert first_sorted == v0


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({}, 1),
        ({"rollout_temperature": 0.7}, 2),
        ({"verl_version": "0.9.0"}, 2),
        ({"verl_version": "0.10.0.dev"}, 2),
        ({"verl_version": "0.8.0"}, 4),
    ],
)
def test_the_temperature_copies_the_logits_by_release(grpo, settings, copies):
    job = grpo(mean_prompt_length=1024, mean_response_length=2048, **settings)
    one_mib = 8 * 3072 * job.shape.vocab_size * 2 / 2**20
    assert terms(job, "update")["logits"] == pytest.approx(copies * one_mib)


def test_torch_holds_that_many_logits_behind_an_in_place_division():
    torch = pytest.importorskip("torch")

    class InPlaceLoss(torch.autograd.Function):
        """As flash-attn's cross entropy, which writes the gradient over the logits."""

        @staticmethod
        def forward(context, logits):
            context.save_for_backward(logits)
            return logits[:, 0].sum()

        @staticmethod
        def backward(context, _):
            return context.saved_tensors[0]

    hidden, head = torch.randn(1, 256, 4, requires_grad=True), torch.randn(4, 4096)
    with torch.profiler.profile(profile_memory=True) as profile:
        InPlaceLoss.apply((hidden @ head).squeeze(0).div_(1.0)).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    peak_copies = changes.cumsum(0).max().item() / (256 * 4096 * 4)
    assert peak_copies == pytest.approx(LOGITS_DIVIDED_IN_PLACE, abs=0.05)


@pytest.mark.parametrize(
    ("term", "stage", "last_without", "first_with"),
    [
        ("reference_embeddings", "wake_up", "0.7.1", "0.8.0"),
        ("weights_bucket", "weight_sync", "0.7.0", "0.7.1"),
    ],
)
def test_a_term_comes_with_its_release(grpo, term, stage, last_without, first_with):
    job = grpo(QWEN_7B, lora_rank=0, strategy="fsdp2")
    assert term not in terms(job.replace(verl_version=last_without), stage)
    assert term in terms(job.replace(verl_version=first_with), stage)


def test_a_layered_summon_copies_the_shard_from_0_9(grpo):
    job = grpo(QWEN_7B, parameter_offload=True)
    old, new = (terms(job.replace(verl_version=each), "weight_sync") for each in ("0.8", "0.9"))
    assert old["exported_weights"] < 0.5 * old["weights"]
    assert new["exported_weights"] > 0.8 * new["weights"]


def test_the_gradients_of_a_lone_pass_take_the_room_of_its_activations(grpo):
    job = grpo(QWEN_7B, lora_rank=0, train_batch_size=256)
    sizes = (16, 32, 64)
    updates = [terms(job.replace(actor_micro_batch=size), "update") for size in sizes]
    quarter, half, whole = (each["checkpoints"] for each in updates)
    assert whole / half < 0.75 * half / quarter
    assert sum(updates[1].values()) <= sum(updates[2].values())


def test_a_release_that_was_not_measured_is_beyond_the_data(predictor, grpo):
    hardware = Hardware("A100-40GB", 4)
    assert predictor.predict(grpo(), hardware).basis != "extrapolated"
    old = predictor.predict(grpo(verl_version="0.5.0"), hardware)
    assert old.basis == "extrapolated"
    assert old.notes[0] == "Beyond the measured runs: this release of verl."


_FULL = {"verl_version": "0.3.0", "ppo_mini_batch_size": 256, "actor_micro_batch": 16}
_DYNAMIC = {"use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": 24000}


def _lora(batch, utilization):
    return {
        "verl_version": "0.4.0",
        "vllm_version": "0.7.3",  # Stands for V0, which these scripts select in vLLM 0.8.3.
        "lora_rank": 32,
        "entropy_coeff": 0.001,
        "train_batch_size": batch,
        "actor_micro_batch": batch,
        "max_num_seqs": 512,
        "max_num_batched_tokens": 1536,
        "max_prompt_length": 512,
        "max_response_length": 1024,
        "vllm_gpu_memory_utilization": utilization,
    }


@pytest.mark.parametrize(
    ("size", "gpu_count", "settings"),
    [
        ("7B", 2, _FULL | {"rollout_tp_size": 2, "vllm_gpu_memory_utilization": 0.6}),
        ("14B", 4, _FULL | {"rollout_tp_size": 4, "vllm_gpu_memory_utilization": 0.5}),
        ("72B", 32, _FULL | _DYNAMIC | {"rollout_tp_size": 16, "vllm_gpu_memory_utilization": 0.6}),
        ("0.5B", 1, _lora(116, 0.1)),
        ("1.5B", 1, _lora(128, 0.1)),
        ("3B", 1, _lora(62, 0.1)),
        ("7B", 1, _lora(16, 0.2)),
    ],
)
def test_verls_minimum_hardware_recipes_do_not_fail(predictor, size, gpu_count, settings):
    """From verl's device tuning page: they ran on 80 GB cards, on GSM8K, with little to spare."""
    shared = {"train_batch_size": 1024, "parameter_offload": True, "optimizer_offload": True}
    lengths = {"mean_prompt_length": 105, "mean_response_length": 200}
    job = Job("grpo", f"Qwen/Qwen2.5-{size}-Instruct", **shared | lengths | settings)
    job = job.unless_given({"vllm_version": "0.8.3"})
    prediction = predictor.predict(job, Hardware("H100-80GB", gpu_count))
    assert prediction.label != "memory_failure"
    assert prediction.basis == "extrapolated"


@pytest.fixture
def checkpoint(tmp_path):
    """A small model's folder, with these further keys in its config."""

    def make(name, **more):
        sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "intermediate_size": 1024}
        config = {"model_type": "gpt_oss", "num_local_experts": 16, "dtype": "bfloat16", **sizes}
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | more))
        return str(tmp_path / name)

    return make


def test_an_mxfp4_checkpoint_is_judged_as_its_bf16_copy(grpo, checkpoint):
    plain = verl.footprint(grpo(checkpoint("plain")), H100)
    packed = checkpoint("packed", quantization_config={"quant_method": "mxfp4"})
    converted = verl.footprint(grpo(packed), H100)
    assert converted.terms == plain.terms
    assert "converted to bf16" in converted.notes[0]


def test_an_fp8_checkpoint_shrinks_only_the_engine(grpo, checkpoint):
    plain = terms(grpo(checkpoint("plain")), "wake_up")
    fp8 = terms(grpo(checkpoint("fp8", quantization_config={"quant_method": "fp8"})), "wake_up")
    assert fp8["weights"] == plain["weights"]
    assert fp8["vllm_weights"] < plain["vllm_weights"] - 100


def test_an_integer_checkpoint_cannot_be_judged(predictor, grpo, checkpoint):
    awq = checkpoint("awq", quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(CannotJudgeError, match="Give the unquantised model"):
        predictor.predict(grpo(awq), H100)


def test_a_vision_model_names_what_is_not_counted(predictor, grpo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3"}))
    notes = " ".join(predictor.predict(grpo(str(tmp_path)), H100).notes)
    assert "image tokens only as far as" in notes
    assert "a vision or audio encoder" in notes


def test_a_hybrids_stranded_cache_is_in_doubt_unless_it_is_offloaded(predictor, grpo, checkpoint):
    sizes = {"num_experts": 16, "num_hidden_layers": 8, "tie_word_embeddings": False}
    job = grpo(checkpoint("hybrid", model_type="qwen3_next", **sizes))
    wake_up = terms(job, "wake_up")
    assert wake_up["stranding_doubt"] == wake_up["weights"]
    assert "stranding_doubt" not in terms(job.replace(parameter_offload=True), "wake_up")
    assert "stranding_doubt" not in terms(grpo(QWEN_7B), "wake_up")
    assert not predictor.predict(job, H100).terms["wake_up"].get("stranding_doubt")
