import pytest

from vramplan import InputError, Job
from vramplan.core import spelling
from vramplan.core.framework import frameworks
from vramplan.core.settings import DECLARATIONS

MODEL = "Qwen/Qwen2.5-7B-Instruct"
EVERY_JOB = [(kind, each.name) for each in frameworks() for kind in each.kinds]


@pytest.mark.parametrize(
    ("kind", "framework", "key", "name"),
    [
        ("grpo", "verl", "actor_rollout_ref.model.lora_rank", "lora_rank"),
        ("grpo", "verl", "ppo_micro_batch_size_per_gpu", "actor_micro_batch"),
        ("grpo", "verl", "+data.max_prompt_length", "max_prompt_length"),
        ("grpo", "verl", "tensor_parallel_size", "rollout_tp_size"),
        ("dpo", "trl", "per_device_train_batch_size", "actor_micro_batch"),
        ("dpo", "nemo-rl", "policy.train_global_batch_size", "train_batch_size"),
        ("serve", "vllm", "--max-model-len", "max_model_len"),
        ("generate", None, "max_new_tokens", "max_response_length"),
    ],
)
def test_a_frameworks_own_spelling_works(kind, framework, key, name):
    assert Job(kind, MODEL, framework, **{key: "8"}).given == {name: 8}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rnk": 8}, "Did you mean lora_rank"),
        ({"per_device_train_batch_size": 8}, "--for trl"),
        ({"lora_rank": -1}, "at least 0"),
        ({"lora_rank": "1.5"}, "whole number"),
        ({"lora_rank": True}, "expected a number"),
        ({"gpu_memory_utilization": 60}, "at most 1"),
        ({"gpu_memory_utilization": "nan"}, "expected a number"),
        ({"parameter_offload": "maybe"}, "true or false"),
        ({"rollout_n": 4, "actor_rollout_ref.rollout.n": 8}, "given twice"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Job("grpo", MODEL, **settings)


def test_replace_leaves_the_job_alone_and_none_takes_a_setting_back():
    job = Job("grpo", MODEL, lora_rank=64, actor_micro_batch=8)
    other = job.replace(lora_rank=None, param_offload="True")
    assert other.given == {"actor_micro_batch": 8, "parameter_offload": True}
    assert (job.settings.lora_rank, other.settings.lora_rank) == (64, 0)


@pytest.mark.parametrize(("kind", "framework"), EVERY_JOB)
def test_a_jobs_own_defaults_are_valid_settings(kind, framework):
    job = Job(kind, MODEL, framework)
    assert Job(kind, MODEL, framework, **job.to_dict()).settings == job.settings
    assert spelling.keys(kind, framework).keys() <= DECLARATIONS.keys()
