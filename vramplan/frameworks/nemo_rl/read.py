"""A NeMo RL config in vramplan's words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vramplan.core import dialects
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.settings import DECLARATIONS, declare
from vramplan.frameworks.base import Reading
from vramplan.frameworks.nemo_rl.config import NemoConfig, UnresolvedError

_KINDS = ("grpo", "dpo", "rm", "sft")
_LORA = "policy.dtensor_cfg.lora_cfg"
_BUDGETS = {
    "train_mb_tokens": "actor_micro_batch",
    "logprob_mb_tokens": "rollout_logprob_micro_batch",
}
_BATCHERS = ("policy.sequence_packing", "policy.dynamic_batching")
_TUNED = ("actor_micro_batch", "gradient_checkpointing", "parameter_offload")
_PRECISIONS = {
    "bfloat16": {"bf16": True},
    "float16": {"bf16": False, "fp16": True},
    "float32": {"bf16": False},
}

# Each key, its value where the model holds, and what any other value asks for.
_NOT_MODELLED = {
    "policy.megatron_cfg.enabled": (False, "The Megatron back end"),
    "policy.dtensor_cfg.enabled": (True, "A back end other than DTensor"),
    "policy.dtensor_cfg.tensor_parallel_size": (1, "Tensor parallelism in training"),
    "policy.dtensor_cfg.context_parallel_size": (1, "Context parallelism"),
    "policy.dtensor_cfg.expert_parallel_size": (1, "Expert parallelism"),
}
_NOT_MODELLED_IN_GRPO = {
    "policy.generation.backend": ("vllm", "Generation without vLLM"),
    "policy.generation.colocated.enabled": (True, "Generation on GPUs of its own"),
    "policy.generation.vllm_cfg.pipeline_parallel_size": (1, "Pipeline parallelism in vLLM"),
    "grpo.max_rollout_turns": (1, "A multi-turn rollout"),
    "grpo.async_grpo.enabled": (False, "Asynchronous GRPO"),
}
_IGNORED = {
    "policy.logprob_chunk_size": None,
    "policy.dtensor_cfg.clear_cache_every_n_steps": None,
    "policy.optimizer.name": "torch.optim.AdamW",
    "policy.generation.vllm_cfg.precision": "bfloat16",
    "policy.generation.vllm_cfg.kv_cache_dtype": "auto",
    "policy.generation.vllm_cfg.expert_parallel_size": 1,
    "policy.make_sequence_length_divisible_by": 1,
    "grpo.use_dynamic_sampling": False,
}


def read(
    path: Path | None, env: Mapping[str, str], overrides: Mapping[str, Any], kind: str | None
) -> Reading:
    config = NemoConfig(path, env, overrides)
    try:
        return _Reader(config, kind or _kind(config, path)).reading()
    except UnresolvedError as error:
        raise InputError(f"{path or 'The config'}: a value is not known: {error}.") from error


def _kind(config: NemoConfig, path: Path | None) -> str:
    for kind in _KINDS:
        if config.raw(kind) is not None:
            return kind
    if config.raw("policy") is None:
        raise InputError(f"{path} is no NeMo RL config: it has no `policy` section.")
    raise CannotJudgeError(
        f"{path} has no section {', '.join(_KINDS)}; NeMo RL's other algorithms are not modelled."
    )


class _Reader:
    def __init__(self, config: NemoConfig, kind: str) -> None:
        self.config, self.kind = config, kind
        self.unresolved: dict[str, str] = {}

    def reading(self) -> Reading:
        self._refuse_unmodelled()
        model = self._value("model", "policy.model_name")
        if not model:
            self.unresolved.setdefault("model", "policy.model_name is not set")
        per_node, nodes = self._count("cluster.gpus_per_node"), self._count("cluster.num_nodes")
        return Reading(
            framework="nemo-rl",
            kind=self.kind,
            model=str(model) if model else None,
            settings=self._settings(),
            gpu_count=per_node and per_node * (nodes or 1),
            nodes=nodes,
            unresolved=self.unresolved,
            problems=self._problems(),
            unmodelled=self._unmodelled(),
        )

    def _value(self, name: str, key: str) -> Any:
        """None where the key is absent, or is not known and so must be given as `name`."""
        try:
            return self.config.get(key)
        except UnresolvedError as error:
            self.unresolved[name] = f"{key}: {error}"
            return None

    def _count(self, key: str) -> int | None:
        value = self._value("gpu_count", key)
        try:
            return None if value is None else declare.whole()(value)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{key}={value!r}: {error}") from error

    def _refuse_unmodelled(self) -> None:
        limits = _NOT_MODELLED | (_NOT_MODELLED_IN_GRPO if self.kind == "grpo" else {})
        for key, (modelled, what) in limits.items():
            value = self.config.get(key, modelled)
            if str(value).lower() != str(modelled).lower():
                raise CannotJudgeError(f"{what} ({key}={value}) is not modelled for NeMo RL.")

    def _settings(self) -> dict[str, Any]:
        defaults = dialects.defaults(self.kind, "nemo-rl")
        settings: dict[str, Any] = {name: defaults[name] for name in _TUNED}
        has_adapter = self.config.get(f"{_LORA}.enabled")
        for name, (key,) in dialects.keys(self.kind, "nemo-rl").items():
            if name in _BUDGETS or (key.startswith(_LORA) and not has_adapter):
                continue
            if (value := self._value(name, key)) is not None:
                settings[name] = DECLARATIONS[name].read(value, key)
        if has_adapter:
            settings.setdefault("lora_rank", 8)
            if targets := self.config.get(f"{_LORA}.target_modules"):
                settings["lora_target_modules"] = [
                    name.rpartition(".")[2].lstrip("*") for name in declare.texts(targets)
                ]
        precision = str(self.config.get("policy.precision", "bfloat16"))
        if precision not in _PRECISIONS:
            raise InputError(f"policy.precision={precision}: expected {' or '.join(_PRECISIONS)}.")
        return settings | _PRECISIONS[precision] | self._budgets(settings)

    def _budgets(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Token budgets that do not simply follow from the micro-batches."""
        batcher = next((key for key in _BATCHERS if self.config.get(f"{key}.enabled")), None)
        length = settings.get("max_length") or settings.get("max_model_len") or 0
        budgets = {}
        for name, micro_batch in _BUDGETS.items():
            if batcher and name in dialects.keys(self.kind, "nemo-rl"):
                budget = self._value(name, f"{batcher}.{name}")
                if budget not in (None, length * settings.get(micro_batch, 0)):
                    budgets[name] = budget
        return budgets

    def _problems(self) -> list[str]:
        enabled = [key for key in _BATCHERS if self.config.get(f"{key}.enabled")]
        if self.kind in ("dpo", "rm"):
            return [f"{self.kind.upper()} refuses {key}. Set enabled: false." for key in enabled]
        both = f"{' and '.join(enabled)} exclude each other. Enable one."
        return [both] if len(enabled) > 1 else []

    def _unmodelled(self) -> list[str]:
        keys = _IGNORED | {
            f"{self.kind}.val_micro_batch_size": self.config.raw("policy.train_micro_batch_size")
        }
        found = {}
        for key, usual in keys.items():
            try:
                value = self.config.get(key, usual)
            except UnresolvedError:
                value = self.config.raw(key)
            if str(value) != str(usual):
                found[key] = value
        return [f"{key}={value}" for key, value in found.items()]
