"""What LLaMA-Factory holds, where that differs from TRL."""

import pytest

from vramplan import Hardware, Job, planner
from vramplan.frameworks.llama_factory.memory import tensor_stages

MODEL = "Qwen/Qwen3-8B"
ONE, EIGHT = Hardware("H100-80GB", 1), Hardware("H100-80GB", 8)
SHAPE = Job("sft", MODEL).shape
TABLE = SHAPE.vocab_size * SHAPE.hidden_size


def stages(kind, **settings):
    return tensor_stages(Job(kind, MODEL, "llama-factory", actor_micro_batch=1, **settings), ONE)


def state_bytes(**settings):
    step = stages("sft", **settings)["optimizer_step"]
    return step["weights"] + step["gradients"] + step["optimizer_state"]


def test_only_what_is_trained_is_in_fp32():
    layer = (SHAPE.parameters - SHAPE.embedding_parameters) / SHAPE.layers
    assert state_bytes() == 16 * SHAPE.parameters
    assert state_bytes(pure_bf16=True) == 8 * SHAPE.parameters
    assert state_bytes(freeze_trainable_layers=2) == pytest.approx(
        2 * SHAPE.parameters + 14 * 2 * layer
    )
    tables = state_bytes(lora_rank=8, lora_modules_to_save="embed_tokens,lm_head")
    assert tables - state_bytes(lora_rank=8) == 16 * 2 * TABLE


@pytest.mark.parametrize(
    ("settings", "bytes_each"),
    [
        ({}, 2),
        ({"lora_rank": 8}, 0),
        ({"lora_rank": 8, "quantization": "nf4", "ref_model": MODEL}, 2),
        ({"pref_loss": "orpo"}, 0),
    ],
)
def test_a_reference_of_its_own_stays_in_the_checkpoints_type(settings, bytes_each):
    training = stages("dpo", **settings)["training"]
    assert training.get("reference_weights", 0) == bytes_each * SHAPE.parameters


def test_liger_spares_the_logits_of_sft_alone():
    def head_bytes(kind, **settings):
        return stages(kind, lora_rank=8, **settings)["training"].get("output_head", 0)

    assert head_bytes("sft", use_liger_kernel=True) < head_bytes("sft") / 10
    assert head_bytes("dpo", use_liger_kernel=True) == head_bytes("dpo") > 0
    assert head_bytes("rm") >= 2 * 2048 * SHAPE.vocab_size * 10


def test_a_model_too_large_for_one_gpu_is_sharded_with_deepspeed():
    plan = planner.suggest(Job("sft", MODEL, "llama-factory"), EIGHT)
    assert plan.fits
    assert plan.best.tuned["strategy"].startswith("zero")


@pytest.mark.parametrize(
    "settings", [{"pure_bf16": True}, {"lora_rank": 8, "quantization": "int8"}]
)
def test_what_zero_3_cannot_take_is_refused(settings):
    job = Job("sft", MODEL, "llama-factory", **settings)
    assert planner.problems(job.replace(strategy="zero3"), EIGHT)
    assert not planner.problems(job.replace(strategy="zero2"), EIGHT)
