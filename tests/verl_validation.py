"""`python verl_validation.py CONFIG_FOLDER MODEL CONFIG < launches.json`: verl's checks at launch.

It has a process to itself, since verl patches torch and transformers as it is imported.
"""

import copy
import functools
import json
import sys
import types
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

folder, model, config_name = sys.argv[1:]
sys.path.insert(0, str(Path(folder).parents[2]))
# The one check that imports vLLM is of the LoRA rank, which `rules.py` has too.
without_vllm = types.ModuleType("utils")
without_vllm.get_vllm_max_lora_rank = int
sys.modules["verl.workers.rollout.vllm_rollout.utils"] = without_vllm

from verl.trainer.ppo.utils import need_critic, need_reference_policy  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass, validate_config  # noqa: E402

with initialize_config_dir(config_dir=folder, version_base=None):
    defaults = compose("ppo_trainer")
    with_megatron = compose("ppo_trainer", overrides=["model_engine=megatron"])


def refusal(overrides):
    config = copy.deepcopy(with_megatron if "model_engine=megatron" in overrides else defaults)
    try:
        parsed = OverridesParser.create().parse_overrides(overrides)
        ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
        config.critic.model.path = model  # The critic's config loads its tokenizer.
        validate_config(config, need_reference_policy(config), need_critic(config))
        omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except Exception as error:
        return repr(error)
    return None


@functools.cache
def sft_defaults(*groups):
    with initialize_config_dir(config_dir=folder, version_base=None):
        return compose(config_name, overrides=list(groups))


def sft_refusal(overrides):
    """As `SFTTrainer._build_config`, without the model's, which loads a tokenizer."""
    groups = [each for each in overrides if each.startswith(("engine=", "optim="))]
    config = copy.deepcopy(sft_defaults(*groups))
    try:
        parsed = OverridesParser.create().parse_overrides([o for o in overrides if o not in groups])
        ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
        for group in (config.engine, config.optim):
            omega_conf_to_dataclass(group)
    except Exception as error:
        return repr(error)
    return None


judge = refusal if config_name == "ppo_trainer" else sft_refusal
print(json.dumps([judge(overrides) for overrides in json.load(sys.stdin)]))
