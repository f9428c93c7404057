import pytest

from vramplan import Job, Predictor
from vramplan.predictor.calibration import SHIPPED_TABLES
from vramplan.predictor.tables import measurements_from_tables


@pytest.fixture(scope="session")
def predictor():
    return Predictor.load(learned=False)


@pytest.fixture(scope="session")
def study():
    return measurements_from_tables(SHIPPED_TABLES)


@pytest.fixture(scope="session")
def grpo():
    """A short LoRA run like those of the study, with these changes."""

    def make(model="Qwen/Qwen2.5-3B-Instruct", kind="grpo", **changes):
        return Job(
            kind,
            model,
            lora_rank=64,
            train_batch_size=32,
            rollout_n=2,
            max_prompt_length=1024,
            max_response_length=2048,
            mean_prompt_length=150,
            mean_response_length=300,
            max_num_seqs=64,
            actor_micro_batch=8,
            rollout_logprob_micro_batch=4,
            total_training_steps=1,
        ).replace(**changes)

    return make
