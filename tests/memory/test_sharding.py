import pytest

from vramplan import Hardware, Job
from vramplan.frameworks.trainer.model import build_trainer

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
