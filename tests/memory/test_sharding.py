import pytest

from vramplan import Hardware, Job
from vramplan.frameworks.trainer.model import build_trainer
from vramplan.frameworks.trl.memory import tensor_stages

PARAMETERS = 7_615_616_512


def state(**settings):
    job = Job("sft", "Qwen/Qwen2.5-7B-Instruct", "trl", dtype="bfloat16", **settings)
    return build_trainer(job, Hardware("H100-80GB", 8)).state


@pytest.mark.parametrize(
    ("strategy", "accelerate", "bf16", "element_bytes"),
    [
        ("fsdp", "1.0.1", False, 2),
        ("fsdp", "1.0.1", True, 4),
        ("fsdp", "0.29.3", True, 2),
        ("fsdp2", "1.16.0", False, 2),
        ("fsdp2", "1.16.0", True, 4),
        ("fsdp2", "1.13.0", True, 2),
    ],
)
def test_shards_are_fp32_only_where_accelerate_converts_them(
    strategy, accelerate, bf16, element_bytes
):
    resident = state(strategy=strategy, accelerate_version=accelerate, bf16=bf16).resident
    assert resident["weights"] == PARAMETERS * element_bytes / 8
    assert resident["optimizer_state"] == 2 * resident["weights"]


@pytest.mark.parametrize(("accelerate", "element_bytes"), [("1.12.0", 4), ("1.16.0", 2)])
def test_older_accelerate_converts_a_frozen_base_too(accelerate, element_bytes):
    resident = state(strategy="fsdp2", accelerate_version=accelerate, lora_rank=8).resident
    assert resident["weights"] == pytest.approx(PARAMETERS * element_bytes / 8, rel=0.01)


def test_paged_state_has_a_term_of_its_own():
    resident = state(optim="paged_adamw_32bit").resident
    assert (resident["optimizer_state"], resident["paged_optimizer_state"]) == (0, 8 * PARAMETERS)


@pytest.mark.parametrize(
    ("strategy", "bytes_per_parameter", "buffer_bytes"),
    [
        ("ddp", 2 + 2 + 2 + 4, 0),
        ("zero1", 2 + 2 + 12 / 8, 0),
        ("zero2", 2 + 14 / 8, 2 * 3584 * 18944),  # A tensor that straddles two devices' parts.
        ("zero3", 16 / 8, 2 * 500_000_000),  # The bucket.
        ("fsdp2", 16 / 8, 0),
    ],
)
def test_the_state_is_the_textbook_size(strategy, bytes_per_parameter, buffer_bytes):
    held = state(strategy=strategy)
    expected = bytes_per_parameter * PARAMETERS + buffer_bytes
    assert sum(held.resident.values()) + held.gradients == pytest.approx(expected)


def test_an_8_bit_optimizer_keeps_the_embeddings_state_in_fp32():
    embedding = 152064 * 3584
    expected = 2 * (PARAMETERS - embedding) + 8 * embedding
    assert state(optim="adamw_bnb_8bit").resident["optimizer_state"] == expected


def test_the_scales_of_4_bit_weights_stay_on_every_gpu():
    offloaded = state(strategy="fsdp", lora_rank=8, quantization="nf4", parameter_offload=True)
    in_layers = PARAMETERS - 2 * 152064 * 3584
    assert offloaded.resident["weights"] == pytest.approx(in_layers * 4 / 64, rel=0.001)


def test_zero3_gathers_the_whole_model_when_it_is_its_own_reference():
    def gathered(**settings):
        job = Job(
            "dpo",
            "Qwen/Qwen2.5-7B-Instruct",
            "trl",
            strategy="zero3",
            lora_rank=8,
            max_length=16,
            **settings,
        )
        return tensor_stages(job, Hardware("H100-80GB", 8))["training"]["gathered_weights"]

    assert gathered(gradient_checkpointing=False) > 0.9 * 2 * PARAMETERS
    assert gathered(gradient_checkpointing=True) < 0.2 * 2 * PARAMETERS
    assert (
        gathered(gradient_checkpointing=False, precompute_ref_log_probs=True) < 0.2 * 2 * PARAMETERS
    )
