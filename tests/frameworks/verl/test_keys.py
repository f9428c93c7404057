"""What we assume of verl's config, against the YAML of its wheel."""

import pytest

from vramplan.core import spelling
from vramplan.frameworks.verl import keys, megatron_keys
from vramplan.frameworks.verl.settings import ROLLOUT


@pytest.fixture(scope="module")
def defaults(verl_config):
    return verl_config()


def test_defaults_are_the_wheels(defaults):
    ours = keys.DEFAULTS | keys.UNMODELLED | keys.UNMODELLED_CRITIC
    del ours[f"{ROLLOUT}.enable_sleep_mode"]  # It is only in verl's dataclass.
    assert ours == {key: defaults[key] for key in ours}


def test_every_setting_has_a_real_key_and_takes_verls_default(defaults, verl_config):
    """A key that has no default in the table must mean, when it is left out, what verl does."""
    both = verl_config(["model_engine=megatron"]) | defaults
    table = {**spelling.keys("ppo", "verl"), **spelling.keys("grpo", "verl")}
    # These are handed to vLLM, megatron-core or transformers as they are.
    named = {
        name: own
        for name, own in table.items()
        if name not in ("kv_cache_dtype", "max_positions")
        if own.names and not megatron_keys.is_open(own.names[0])
    }
    usual = spelling.defaults("ppo", "verl") | spelling.defaults("grpo", "verl")
    differing = {
        name
        for name, own in named.items()
        if own.default is None and usual[name] not in (None, both[own.names[0]])
    }
    # The reader fills in the sizes, and demands the engine's name and the micro-batch.
    assert differing == {
        "reward_tp_size",
        "teacher_tp_size",
        "rollout_engine",
        "actor_micro_batch",
        "total_training_steps",
    }
    assert {key for own in named.values() for key in own.names} <= both.keys()
    assert defaults[f"{ROLLOUT}.temperature"] == 1


def test_verls_own_defaults_are_inside_the_model(defaults, verl_config):
    both = verl_config(["model_engine=megatron"]) | defaults
    for key, (modelled, _) in keys.REQUIRED_VALUES.items():
        assert both[key] in (*modelled, "???"), key
