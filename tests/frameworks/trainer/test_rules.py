import pytest

from vramplan import Hardware, Job
from vramplan.frameworks.trainer.batch import (
    accumulation_steps,
    generated_completions,
    pin_batch,
    step_examples,
)
from vramplan.planner import problems

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"


def gpus(count):
    return Hardware("A100-80GB", count)


def test_trls_effective_batch_follows_from_its_own_keys_and_then_stays():
    job = Job("dpo", QWEN, per_device_train_batch_size=4, gradient_accumulation_steps=3)
    pinned = pin_batch(job, gpus(2)).replace(actor_micro_batch=2, gradient_accumulation_steps=None)
    assert (step_examples(pinned, gpus(4)), accumulation_steps(pinned, gpus(4))) == (24, 3)


def test_grpo_may_take_several_steps_for_one_generation():
    job = Job("grpo", QWEN, "trl", actor_micro_batch=2, steps_per_generation=8)
    pinned = pin_batch(job, gpus(1)).replace(actor_micro_batch=1)
    assert (step_examples(pinned, gpus(1)), generated_completions(pinned, gpus(1))) == (2, 16)
    assert pin_batch(pinned, gpus(1)) == pinned
    assert problems(pinned, gpus(1)) == []


@pytest.mark.parametrize(
    ("settings", "rank"),
    [({"use_peft": True}, 16), ({"lora_r": 8}, 8), ({"lora_r": 8, "use_peft": False}, 0)],
)
def test_use_peft_means_what_it_does_in_trl(settings, rank):
    assert Job("sft", QWEN, **settings).settings.lora_rank == rank


@pytest.mark.parametrize(
    ("kind", "framework", "count", "settings", "said"),
    [
        ("dpo", "trl", 4, {"train_batch_size": 48}, "no multiple of micro-batch 8 x 4"),
        ("dpo", "trl", 1, {"train_batch_size": 32, "gradient_accumulation_steps": 2}, "is not"),
        ("grpo", "trl", 1, {"actor_micro_batch": 6}, "no multiple of the 8"),
        ("grpo", "trl", 1, {"num_generations": 1}, "at least 2"),
        ("grpo", "trl", 4, {"use_vllm": True, "rollout_tp_size": 4}, "14 attention heads"),
        ("sft", "trl", 1, {"load_in_4bit": True}, "Quantised weights cannot"),
        ("sft", "trl", 1, {"strategy": "fsdp2"}, "more than one GPU"),
        ("sft", "trl", 2, {"optimizer_offload": True}, "Only ZeRO"),
        ("sft", "trl", 1, {"fp16": True, "dtype": "float16"}, "cannot unscale"),
        ("dpo", "nemo-rl", 1, {"parameter_offload": True}, "on one GPU"),
        ("dpo", "nemo-rl", 3, {"train_batch_size": 128}, "effective batch of 128"),
        ("grpo", "nemo-rl", 1, {"completions_per_step": 96}, "must divide the 512"),
    ],
)
def test_a_broken_rule_is_named(kind, framework, count, settings, said):
    job = Job(kind, QWEN, framework, **settings)
    (problem,) = problems(job.tool.with_fixed_batch(job, gpus(count)), gpus(count))
    assert said in problem


def test_nemo_rls_settings_without_a_section_are_named_in_the_order_given():
    names = ["train_pp_size", "last_stage_layers", "first_stage_layers"]
    job = Job("sft", QWEN, "nemo-rl", **dict.fromkeys(names, 2), optimizer_cpu_fraction=0.5)
    named = [each.split()[0] for each in problems(job, gpus(2)) if "does not use" in each]
    assert named == list(job.given)
