"""Jobs in which weights, state and gathered units are most of the peak."""

import random
from typing import Any

from benchmarks.trainers import Case

DEVELOPMENT_SEEDS = (0, 7)
SCORED_SEED = 11
GROUPS = {
    "fsdp": None,
    "fsdp2": None,
    "zero1": "deepspeed",
    "zero2": "deepspeed",
    "zero3": "deepspeed",
    "bitsandbytes": "bitsandbytes",
    "sharded-nf4": "bitsandbytes",
}
"""Each with the package that it needs beside TRL."""

# Hidden sizes, layers and vocabularies at which the layers, or the embeddings, are the large units.
_REGIMES = {
    "layers": ((384, 448), (4, 5, 6), (1000, 2000)),
    "embeddings": ((256, 320), (4, 5, 6), (8000, 12000, 16000)),
}
_PRECISIONS = (("bfloat16", True), ("float32", True), ("bfloat16", False), ("float32", False))
_QUANTISED = (
    {"quantization": "nf4", "lora_rank": 16},
    {"quantization": "nf4", "lora_rank": 16, "double_quant": True},
    {"quantization": "int8", "lora_rank": 16},
    {"optim": "adamw_bnb_8bit"},
)


def draw_cases(group: str, seed: int, count: int) -> list[Case]:
    """Full fine-tuning and LoRA take turns, as do the regimes; the rest is drawn."""
    rng = random.Random(f"{group} {seed}")
    return [_draw_case(rng, group, index) for index in range(count)]


def ranks_of(case: Case) -> int:
    settings = case.settings
    one_step = settings["actor_micro_batch"] * settings["gradient_accumulation_steps"]
    return settings["train_batch_size"] // one_step


def _draw_case(rng: random.Random, group: str, index: int) -> Case:
    regime = list(_REGIMES)[index % 2]
    hidden, layers, vocabulary = map(rng.choice, _REGIMES[regime])
    config = {
        "hidden_size": hidden,
        "intermediate_size": hidden * rng.choice((11, 14)) // 4,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
        "num_key_value_heads": rng.choice((2, 8)),
        "head_dim": hidden // 8,
        "vocab_size": vocabulary,
        "tie_word_embeddings": rng.random() < 0.5,
    }
    dtype, bf16 = rng.choice(_PRECISIONS)
    accumulation = rng.choice((1, 2))
    ranks = 1 if group == "bitsandbytes" else 4 if index % 5 == 4 else 2
    settings: dict[str, Any] = {
        "dtype": dtype,
        "bf16": bf16,
        "max_length": rng.choice((8, 16)),
        "actor_micro_batch": 1,
        "gradient_accumulation_steps": accumulation,
        "train_batch_size": accumulation * ranks,
        "gradient_checkpointing": rng.random() < 0.5,
    }
    if group == "bitsandbytes":
        settings |= _QUANTISED[(index + index // 4) % len(_QUANTISED)]
    elif group == "sharded-nf4":
        strategy = ("fsdp", "fsdp2")[index // 2 % 2]
        settings |= {
            "strategy": strategy,
            "dtype": "bfloat16",
            "bf16": True,
            **rng.choice(_QUANTISED[:2]),
        }
    else:
        settings["strategy"] = group
        if index % 3 == 2:
            settings["lora_rank"] = rng.choice((4, 16))
    if "lora_rank" in settings:
        settings["lora_target_modules"] = rng.choice(("q_proj,v_proj", "all-linear"))
    if settings.get("strategy") == "fsdp" and settings["bf16"] and "lora_rank" in settings:
        # torch refuses the recomputation: PEFT sees a prefetched adapter in another type.
        settings["gradient_checkpointing"] = False
    if settings.get("strategy", "").startswith("fsdp") and accumulation > 1:
        settings["sync_each_batch"] = rng.random() < 0.4
    return Case(rng.choice(("sft", "sft", "dpo")), "llama", regime, config, settings)
