"""The keys of `sft_trainer_engine.yaml`, which are the actor's in other groups."""

from copy import copy
from functools import cache

from vramplan.core.settings import Key, Value
from vramplan.frameworks.verl import settings
from vramplan.frameworks.verl.settings import ACTOR, FSDP, MEGATRON, MEGATRON_ONLY, MODEL

ENTRY = "verl.trainer.sft_trainer"
OLD_ENTRY = "verl.trainer.fsdp_sft_trainer"
MAX_LENGTH = "data.max_length"

_OF_ACTOR = {
    "data.train_batch_size": "data.train_batch_size",
    "data.num_workers": "data.dataloader_num_workers",
    "data.micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    "trainer.total_training_steps": "trainer.total_training_steps",
    "trainer.device": "trainer.device",
    "engine.strategy": f"{ACTOR}.strategy",
}
_GROUPS = ((f"{MODEL}.", "model."), (f"{ACTOR}.optim.", "optim."))
_ENGINES = (f"{FSDP}.", f"{MEGATRON}.")
_SETTINGS = {
    *("train_batch_size", "actor_micro_batch", "use_dynamic_bsz", "ppo_max_token_len_per_gpu"),
    *("lora_rank", "lora_target_modules", "dtype", "trust_remote_code", "total_training_steps"),
    *("gradient_checkpointing", "activation_offload", "use_remove_padding", "use_fused_kernels"),
    *("strategy", "sequence_parallel_size", "fsdp_size", "offload_policy", "parameter_offload"),
    *("optimizer_offload", "use_no_sync_for_gradient_accumulation", "dataloader_num_workers"),
    *MEGATRON_ONLY - {"ref_parameter_offload"},
}
_DEFAULTS = {
    "train_batch_size": 256,
    "actor_micro_batch": 4,
    "use_dynamic_bsz": True,
    "ppo_max_token_len_per_gpu": 8192,
}


def actors_key(key: str, is_megatron: bool) -> str | None:
    """The key of verl's RL config that means the same."""
    groups = (*_GROUPS, (_ENGINES[is_megatron], "engine."))
    moved = (actors + key[len(own) :] for actors, own in groups if key.startswith(own))
    return _OF_ACTOR.get(key) or next(moved, None)


def own_key(key: str) -> str | None:
    """The reverse of `actors_key`."""
    groups = (*_GROUPS, *((engine, "engine.") for engine in _ENGINES))
    moved = (own + key[len(actors) :] for actors, own in groups if key.startswith(actors))
    return next((own for own, actors in _OF_ACTOR.items() if actors == key), next(moved, None))


@cache
def keys(kind: str) -> dict[str, Key]:
    table = {
        "max_length": Key(MAX_LENGTH, default=1024, written="always"),
        "fsdp_sft_trainer": Key(fills_in=True),
    }
    for name, actors in settings.keys("grpo").items():
        if name in _SETTINGS:
            key = table[name] = copy(actors)
            key.names = tuple(dict.fromkeys(filter(None, map(own_key, actors.names))))
            key.default, key.followers = _DEFAULTS.get(name, actors.default), ()
    return table


def defaults(kind: str) -> dict[str, Value]:
    return {"dtype": "float32", "tp_sequence_parallel": True, "train_batch_size": 256}
