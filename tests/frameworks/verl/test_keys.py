"""What we assume of verl's config, against the YAML of its wheel."""

import pytest

from vramplan.core import spelling
from vramplan.core.paths import DATA_DIR
from vramplan.frameworks.verl import keys
from vramplan.frameworks.verl.settings import ACTOR, MODEL, ROLLOUT


@pytest.fixture(scope="module")
def defaults(verl_config):
    return verl_config()


def test_the_list_of_keys_is_the_wheels(defaults):
    expected = [key + " null" * (value in (None, "???")) for key, value in sorted(defaults.items())]
    assert (DATA_DIR / "verl_keys.txt").read_text().splitlines()[1:] == expected


def test_defaults_are_the_wheels(defaults):
    ours = keys.DEFAULTS | keys.UNMODELLED | keys.UNMODELLED_CRITIC
    # The first is only in verl's dataclass; the second is a retired key, left empty.
    del ours[f"{ROLLOUT}.enable_sleep_mode"], ours["reward_model.enable"]
    assert ours == {key: defaults[key] for key in ours}


def test_every_setting_has_a_real_key_and_takes_verls_default(defaults):
    spelled = {own.names[0] for own in spelling.keys("ppo", "verl").values()}
    spelled.remove(f"{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype")  # Handed to vLLM as it is.
    assert {key for key in spelled - keys.DEFAULTS.keys() if defaults[key] is not None} == {
        "critic.model.path",
        "trainer.use_v1",
        f"{MODEL}.trust_remote_code",
        f"{ACTOR}.fsdp_config.use_no_sync_for_gradient_accumulation",
        f"{MODEL}.target_modules",
        f"{ROLLOUT}.log_prob_max_token_len_per_gpu",
        f"{ROLLOUT}.temperature",
    }
    assert defaults[f"{ROLLOUT}.temperature"] == 1


def test_verls_own_defaults_are_inside_the_model(defaults):
    for key, (modelled, _) in keys.REQUIRED_VALUES.items():
        assert defaults[key] in (*modelled, "???"), key
