"""The settings of a NeMo RL config: the table's keys, and those that take several keys to say."""

from typing import Any

from vramplan.core import GIB, InputError, spelling
from vramplan.core.settings import DECLARATIONS, declare
from vramplan.frameworks.nemo_rl.config import NemoConfig, UnresolvedError
from vramplan.frameworks.nemo_rl.settings import (
    BATCHERS,
    COLOCATED,
    KL_PENALTY,
    LORA,
    MEGATRON,
    OPTIMIZER,
    OVERRIDES,
    PEFT,
    TORCH_OPTIMIZER,
    VLLM,
    Parts,
)
from vramplan.launch import keys

_PRECISIONS = {
    "bfloat16": {"bf16": True},
    "float16": {"bf16": False, "fp16": True},
    "float32": {"bf16": False},
}
_BUDGETS = {
    "train_mb_tokens": "actor_micro_batch",
    "logprob_mb_tokens": "rollout_logprob_micro_batch",
}
_USUAL_LORA_RANK = 8
_MEGATRONS_SELECTION = ("core_attn",)
_SIZES_OF_OWN_ENGINE = {"rollout_tp_size": "train_tp_size", "rollout_ep_size": "train_ep_size"}


class ConfigSettings(keys.Found):
    def __init__(self, config: NemoConfig, parts: Parts, kind: str) -> None:
        super().__init__()
        self._config, self._parts, self._kind = config, parts, kind
        self._table = spelling.keys(kind, "nemo-rl")
        model = self._value("model", "policy.model_name")
        self.model = str(model) if model else None
        self.gpus_per_node = self._count("gpu_count", "cluster.gpus_per_node")
        self.nodes = self._count("gpu_count", "cluster.num_nodes")
        self._read_table()
        self._read_backend()
        self._read_adapter()
        self._read_batching()
        if parts.generates:
            self._read_models()
            self._read_generation()

    def _value(self, name: str, key: str | None) -> Any:
        """The key's value; None where it is absent, or unknown and so to be given as `name`."""
        try:
            return self._config.get(key) if key else None
        except UnresolvedError as error:
            self.unresolved[name] = f"{key}: {error}"
            return None

    def _count(self, name: str, key: str) -> int | None:
        value = self._value(name, key)
        return None if value is None else declare.parsed(declare.whole(), value, key)

    def _take(self, name: str, key: str | None = None) -> None:
        """State a setting from this key, or else from its own, if that has a value."""
        key = key or self._parts.active_key(self._table[name])
        if key and (value := self._value(name, key)) is not None:
            self.state(**{name: DECLARATIONS[name].read(value, key)})

    def _read_table(self) -> None:
        values, shown, idle = {}, {}, set()
        for name, key in self._table.items():
            active = self._parts.active_keys(key) if key.written != "by_code" else []
            idle |= set() if active else {name}
            for own in active:
                in_table = own if own in key.names else key.names[0]
                values[in_table], shown[in_table] = self._value(name, own), own
        if values[steps := f"{self._kind}.max_num_steps"] == -1:  # No limit but the epochs.
            del values[steps]
        found = keys.read(self._kind, "nemo-rl", values.get, {}, lambda key: shown.get(key, key))
        found.refuse_unresolved()
        self.settings |= {name: v for name, v in found.settings.items() if name not in idle}
        self.stated |= found.stated

    def _read_backend(self) -> None:
        config, strategy = self._config, "megatron" if self._parts.is_megatron else "fsdp2"
        self.state(strategy=strategy, configured_sharding=[strategy])
        if (precision := config.get("policy.precision")) is not None:
            if str(precision) not in _PRECISIONS:
                expected = " or ".join(_PRECISIONS)
                raise InputError(f"policy.precision={precision}: expected {expected}.")
            self.state(**_PRECISIONS[precision])
        if not self._parts.is_megatron:
            name = str(config.get(f"{TORCH_OPTIMIZER}.name", "torch."))
            if config.get(f"{TORCH_OPTIMIZER}.kwargs.fused") or not name.startswith("torch."):
                self.state(foreach_optimizer=False)
        elif self._kind != "rm":  # Megatron trains none, as the rules say.
            self._read_megatron()

    def _read_megatron(self) -> None:
        config = self._config
        if config.get(f"{OPTIMIZER}.optimizer_cpu_offload"):
            self._take("optimizer_cpu_fraction")
        if config.get(f"{MEGATRON}.recompute_granularity") == "selective":
            self.state(recompute_modules=_MEGATRONS_SELECTION)
            self._take("recompute_modules")

    def _read_adapter(self) -> None:
        section = PEFT if self._parts.is_megatron else LORA
        is_enabled = self._config.get(f"{section}.enabled")
        self.stated |= set() if is_enabled is None else {"lora_rank"}
        if not is_enabled:
            return
        self.settings["lora_rank"] = _USUAL_LORA_RANK
        self._take("lora_rank")
        self._take("lora_dropout")
        targets = self._config.get(f"{LORA}.target_modules") if section == LORA else None
        if targets in (None, [], "[]") or self._config.get(f"{LORA}.match_all_linear"):
            return
        endings = [name.rpartition(".")[2].strip("*") for name in declare.names(targets)]
        # A pattern for several modules, such as `*_proj`, is counted as all of them.
        if all(name[:1].isalpha() and "*" not in name and name != "proj" for name in endings):
            self.state(lora_target_modules=endings)

    def _read_batching(self) -> None:
        """A token budget counts where it does not simply follow from the micro-batch."""
        enabled = (name for name, key in BATCHERS.items() if self._config.get(f"{key}.enabled"))
        batching, settings = next(enabled, "none"), self.settings
        self.state(token_batching=batching)
        length = settings.get("max_length") or settings.get("max_model_len") or 0
        for name, micro_batch in _BUDGETS.items():
            if batching in BATCHERS and name in self._table:
                key = f"{BATCHERS[batching]}.{name}"
                if self._value(name, key) != length * settings.get(micro_batch, 0):
                    self._take(name, key)

    def _read_models(self) -> None:
        if self._parts.algorithm == "distillation":
            self.state(distills=True, use_kl_reference=False)
            self._take("teacher_model")
            return
        if (penalty := self._value("use_kl_reference", KL_PENALTY)) is not None:
            self.state(use_kl_reference=penalty != 0)
        if self._parts.partner and self._value("critic_model", "value.model_name") != self.model:
            self._take("critic_model")

    def _read_generation(self) -> None:
        config, engine = self._config, self._parts.engine
        self.state(rollout_gpus=0 if config.get(f"{COLOCATED}.enabled", True) else self._apart())
        self._read_context()
        pool_key = self._parts.active_key(self._table["kv_pool_gib"])
        if pool_key and (size := self._value("kv_pool_gib", pool_key)):
            size = declare.parsed(declare.number(0), size, pool_key)
            self.state(kv_pool_gib=size / GIB if engine == "vllm" else size)
        if engine == "vllm":
            self.state(rollout_fp8=config.get(f"{VLLM}.precision") == "fp8")
        if engine == "megatron":  # Its layout is the trainer's, unless it has its own.
            for name, trainers in _SIZES_OF_OWN_ENGINE.items():
                self.settings.setdefault(name, self.settings.get(trainers, 1))

    def _read_context(self) -> None:
        """A scaled rotary embedding stretches the context that it was trained for."""
        names = ("factor", "original_max_position_embeddings")
        factor, trained = (self._config.get(f"{OVERRIDES}.rope_scaling.{name}") for name in names)
        if isinstance(factor, int | float) and isinstance(trained, int):
            self.state(max_positions=round(factor * trained))

    def _apart(self) -> int:
        per_node = self._count("rollout_gpus", f"{COLOCATED}.resources.gpus_per_node") or 0
        if (self.nodes or 1) == 1:
            return per_node
        return per_node * (self._count("rollout_gpus", f"{COLOCATED}.resources.num_nodes") or 0)
