"""A NeMo RL config in vramplan's words."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, InputError, spelling
from vramplan.core.settings import DECLARATIONS, declare
from vramplan.frameworks.nemo_rl.config import NemoConfig, UnresolvedError
from vramplan.frameworks.nemo_rl.export import EXAMPLES, prefixed
from vramplan.frameworks.nemo_rl.settings import KL_PENALTY, LORA
from vramplan.launch import keys
from vramplan.launch.edits import hydra_edit
from vramplan.launch.hydra import parse_value, split_override
from vramplan.launch.launches import Entry, Launch
from vramplan.launch.reading import Reading
from vramplan.launch.shell.syntax import Span
from vramplan.launch.shell.unknowns import first_unknown, is_known

_KINDS = ("grpo", "dpo", "rm", "sft")
_SCRIPT = re.compile(r"(?:^|/)examples/run_(dpo|rm|sft|grpo)\w*\.py$")
# Keys of no setting that bear on memory, each with what it leaves open.
_DECISIVE = {
    "policy.model_name": "model",
    "cluster.gpus_per_node": "gpu_count",
    "cluster.num_nodes": "gpu_count",
}
_BUDGETS = {
    "train_mb_tokens": "actor_micro_batch",
    "logprob_mb_tokens": "rollout_logprob_micro_batch",
}
_BATCHERS = ("policy.sequence_packing", "policy.dynamic_batching")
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


def recognise(word: str, following: str) -> Entry | None:
    script = _SCRIPT.search(word)
    return Entry(script[1], word) if script else None


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    return hydra_edit(launch, prefixed(key), value)


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    return read(path, env) if raw.keys() & {"policy", "defaults"} else None


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    texts: dict[str, str] = {}
    arguments = iter(argument.text for argument in launch.arguments)
    for text in arguments:
        if text == "--config":
            texts["config"] = next(arguments, "")
        elif parts := split_override(text.removeprefix("--")):
            texts[parts[1]] = parts[2]
    values = {key: parse_value(text) for key, text in texts.items() if is_known(text)}
    doubts = {key: str(first_unknown(text)) for key, text in texts.items() if key not in values}
    example = launch.find(f"{Path(launch.entry).parent}/configs/{EXAMPLES[launch.kind or '']}.yaml")
    path = launch.config_file(values, doubts) or example  # the script's own default
    is_example_script = launch.entry.endswith(f"run_{launch.kind}.py")
    if path is example and not (example.is_file() and is_example_script):
        raise InputError(f"{launch.span} names no YAML. Add the --config that NeMo RL should use.")
    reading = read(path, env, values, launch.kind)
    names = _DECISIVE | dict(spelling.spellings(reading.kind, "nemo-rl"))
    unknown = {names[key]: f"{key}: {why}" for key, why in doubts.items() if key in names}
    return replace(reading, unresolved=reading.unresolved | unknown)


def read(
    path: Path, env: Mapping[str, str], overrides: Mapping[str, Any] = {}, kind: str | None = None
) -> Reading:
    """The job of a YAML under `overrides`, which a launch script passes after it."""
    config = NemoConfig(path, env, overrides)
    try:
        return _Reader(config, kind or _kind(config, path)).reading()
    except UnresolvedError as error:
        raise InputError(f"{path}: a value is not known: {error}.") from error


def _kind(config: NemoConfig, path: Path) -> str:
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
        per_node, nodes = self._count("cluster.gpus_per_node"), self._count("cluster.num_nodes")
        found = self._settings()
        return Reading(
            framework="nemo-rl",
            kind=self.kind,
            model=str(model) if model else None,
            settings=found.settings,
            stated=found.stated,
            gpu_count=per_node and per_node * (nodes or 1),
            nodes=nodes,
            unresolved=self.unresolved,
            problems=self._problems(),
            unmodelled=self._unmodelled(),
        )

    def _value(self, name: str, key: str) -> Any:
        """The key's value; None where it is absent, or unknown and so to be given as `name`."""
        try:
            return self.config.get(key)
        except UnresolvedError as error:
            self.unresolved[name] = f"{key}: {error}"
            return None

    def _count(self, key: str) -> int | None:
        value = self._value("gpu_count", key)
        return None if value is None else declare.parsed(declare.whole(), value, key)

    def _refuse_unmodelled(self) -> None:
        limits = _NOT_MODELLED | (_NOT_MODELLED_IN_GRPO if self.kind == "grpo" else {})
        for key, (modelled, what) in limits.items():
            value = self.config.get(key, modelled)
            if str(value).lower() != str(modelled).lower():
                raise CannotJudgeError(f"{what} ({key}={value}) is not modelled for NeMo RL.")

    def _settings(self) -> keys.Found:
        table = spelling.keys(self.kind, "nemo-rl")
        plain = {name: key.names[0] for name, key in table.items() if key.written != "by_code"}
        values = {key: self._value(name, key) for name, key in plain.items()}
        if values[steps := f"{self.kind}.max_num_steps"] == -1:  # No limit but the epochs.
            del values[steps]
        found = keys.read(self.kind, "nemo-rl", values.get, {})
        if found.unresolved:
            raise InputError(next(iter(found.unresolved.values())))
        if (precision := self.config.get("policy.precision")) is not None:
            if str(precision) not in _PRECISIONS:
                expected = " or ".join(_PRECISIONS)
                raise InputError(f"policy.precision={precision}: expected {expected}.")
            found.state(**_PRECISIONS[precision])
        penalty = self._value("use_kl_reference", KL_PENALTY) if self.kind == "grpo" else None
        if penalty is not None:
            found.state(use_kl_reference=penalty != 0)
        self._read_adapter(found)
        found.state(**self._budgets(found.settings))
        return found

    def _read_adapter(self, found: keys.Found) -> None:
        is_enabled = self.config.get(f"{LORA}.enabled")
        found.stated |= set() if is_enabled is None else {"lora_rank"}
        if not is_enabled:
            return
        found.settings["lora_rank"] = 8
        for name, key in (("lora_rank", f"{LORA}.dim"), ("lora_dropout", f"{LORA}.dropout")):
            if (value := self._value(name, key)) is not None:
                found.state(**{name: DECLARATIONS[name].read(value, key)})
        if (targets := self.config.get(f"{LORA}.target_modules")) not in (None, [], "[]"):
            endings = (name.rpartition(".")[2].lstrip("*") for name in declare.names(targets))
            found.state(lora_target_modules=list(endings))

    def _budgets(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Token budgets that do not simply follow from the micro-batches."""
        batcher = next((key for key in _BATCHERS if self.config.get(f"{key}.enabled")), None)
        length = settings.get("max_length") or settings.get("max_model_len") or 0
        budgets = {}
        for name, micro_batch in _BUDGETS.items():
            if batcher and name in spelling.keys(self.kind, "nemo-rl"):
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
        micro_batch = self.config.raw("policy.train_micro_batch_size")
        assumed = _IGNORED | {f"{self.kind}.val_micro_batch_size": micro_batch}
        found = []
        for key, usual in assumed.items():
            try:
                value = self.config.get(key, usual)
            except UnresolvedError:
                value = self.config.raw(key)
            if str(value) != str(usual):
                found.append(f"{key}={value}")
        return found
