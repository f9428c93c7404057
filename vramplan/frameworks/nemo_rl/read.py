"""A NeMo RL command or config in vramplan's words."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vramplan.core import CannotJudgeError, Hardware, InputError, Job, spelling
from vramplan.core.epochs import Epochs, epochs_of
from vramplan.core.settings.declare import RL
from vramplan.frameworks.nemo_rl import generation, key_names, layout, unmodelled
from vramplan.frameworks.nemo_rl.config import NemoConfig, UnresolvedError
from vramplan.frameworks.nemo_rl.export import EXAMPLES, prefixed
from vramplan.frameworks.nemo_rl.read_settings import ConfigSettings
from vramplan.frameworks.nemo_rl.settings import (
    BATCHERS,
    COLOCATED,
    DTENSOR,
    GENERATION,
    LORA,
    MEGATRON,
    SKIP_BATCH_CHECK,
    VLLM,
    Parts,
)
from vramplan.launch.edits import hydra_edit
from vramplan.launch.hydra import parse_value, split_override
from vramplan.launch.launches import Entry, Launch
from vramplan.launch.reading import Reading
from vramplan.launch.shell.syntax import Span
from vramplan.launch.shell.unknowns import first_unknown, is_known
from vramplan.memory.inference_release import batch_defaults

_SCRIPT = re.compile(rf"(?:^|/)examples/(?:nemo_gym/)?run_(?:\w+_)?({'|'.join(EXAMPLES)})\w*\.py$")
# Keys of no setting that bear on memory, each with what it leaves open.
_DECISIVE = {
    "policy.model_name": "model",
    "cluster.gpus_per_node": "gpu_count",
    "cluster.num_nodes": "gpu_count",
    f"{COLOCATED}.enabled": "rollout_gpus",
    f"{COLOCATED}.resources.gpus_per_node": "rollout_gpus",
    f"{COLOCATED}.resources.num_nodes": "rollout_gpus",
    f"{DTENSOR}.enabled": "strategy",
    f"{MEGATRON}.enabled": "strategy",
}
# Those of vLLM's `SchedulerConfig`, which hold for an `AsyncLLM` that is no server.
_ASYNC_BATCH_DEFAULTS = {"max_num_seqs": 128, "max_num_batched_tokens": 2048}


def recognise(word: str, following: str) -> Entry | None:
    script = _SCRIPT.search(word)
    return Entry(_kind_of(script[1]), word) if script else None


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
    script = _SCRIPT.search(launch.entry)
    algorithm = script[1] if script else launch.kind or ""
    example = launch.find(f"{Path(launch.entry).parent}/configs/{EXAMPLES[algorithm]}.yaml")
    path = launch.config_file(values, doubts) or example  # the script's own default
    is_example_script = launch.entry.endswith(f"run_{algorithm}.py")
    if path is example and not (example.is_file() and is_example_script):
        raise InputError(f"{launch.span} names no YAML. Add the --config that NeMo RL should use.")
    env = {**launch.call.variables, **env}
    config = NemoConfig(path, env, values)
    has_media = "vlm" in Path(launch.entry).name
    reading = _read_composed(config, path, env, algorithm, has_media)
    names = _DECISIVE | dict(spelling.spellings(reading.kind, "nemo-rl"))
    unknown = {names[key]: f"{key}: {why}" for key, why in doubts.items() if key in names}
    problems = [*reading.problems, *_refused_overrides(launch, config)]
    epochs = None if doubts.keys() & _epoch_keys(algorithm) else reading.epochs
    unresolved = reading.unresolved | unknown
    return replace(reading, unresolved=unresolved, problems=problems, epochs=epochs)


def _refused_overrides(launch: Launch, config: NemoConfig) -> Iterator[str]:
    """NeMo RL applies overrides in struct mode, where only one with `+` may add a key."""
    added: list[str] = []
    for prefix, key, _ in filter(None, (split_override(each.text) for each in launch.arguments)):
        if prefix:
            added.append(f"{key}.")
        elif config.lacks(key) and not f"{key}.".startswith(tuple(added)):
            yield (
                f"NeMo RL refuses {key}, which its YAML lacks. Mend the spelling, or add it as "
                f"+{key}."
            )


def read(path: Path, env: Mapping[str, str]) -> Reading:
    """The job of a YAML alone."""
    return _read_composed(NemoConfig(path, env, {}), path, env, None, has_media=False)


def _read_composed(
    config: NemoConfig, path: Path, env: Mapping[str, str], algorithm: str | None, has_media: bool
) -> Reading:
    try:
        reading = _reading(config, _parts(config, algorithm or _algorithm(config, path)), has_media)
    except UnresolvedError as error:
        raise InputError(f"{path}: a value is not known: {error}.") from error
    is_unchecked = env.get(SKIP_BATCH_CHECK) or config.raw("loss_fn.force_on_policy_ratio") is True
    if is_unchecked and reading.kind in RL:
        reading.settings["allows_batch_variance"] = True
    return reading


def _kind_of(algorithm: str) -> str:
    return "grpo" if algorithm == "distillation" else algorithm


def _algorithm(config: NemoConfig, path: Path) -> str:
    for algorithm in EXAMPLES:
        if config.raw(algorithm) is not None:
            return algorithm
    if config.raw("policy") is None:
        raise InputError(f"{path} is no NeMo RL config: it has no `policy` section.")
    raise CannotJudgeError(
        f"{path} has no section {', '.join(EXAMPLES)}; NeMo RL's other algorithms are not modelled."
    )


def _parts(config: NemoConfig, algorithm: str) -> Parts:
    parts = Parts(algorithm, bool(config.get(f"{MEGATRON}.enabled")), "vllm")
    if parts.generates:
        parts = parts._replace(engine=str(config.get(f"{GENERATION}.backend", "vllm")))
    unmodelled.refuse(config, parts)
    return parts


def _reading(config: NemoConfig, parts: Parts, has_media: bool) -> Reading:
    kind = _kind_of(parts.algorithm)
    found = ConfigSettings(config, parts, kind)
    ignored = unmodelled.find(config, parts, found.settings, has_media)
    misspelt, notes = key_names.unknown(config, parts)
    defaults = partial(_engine_defaults, is_async=bool(config.get(f"{VLLM}.async_engine")))
    return Reading(
        framework="nemo-rl",
        kind=kind,
        model=found.model,
        settings=found.settings,
        stated=found.stated,
        epochs=_epochs(config, parts.algorithm),
        gpu_count=found.gpus_per_node and found.gpus_per_node * (found.nodes or 1),
        nodes=found.nodes,
        unresolved=found.unresolved,
        late_defaults=defaults if parts.generates and parts.engine == "vllm" else None,
        problems=[*misspelt, *_problems(config, parts, found)],
        unmodelled=ignored.entries,
        most_growth=ignored.most_growth,
        notes=notes,
    )


def _epoch_keys(algorithm: str) -> tuple[str, str]:
    return f"{algorithm}.max_num_epochs", "data.train.split_validation_size"


def _epochs(config: NemoConfig, algorithm: str) -> Epochs | None:
    """Dynamic sampling, several loaders and an asynchronous collector draw rows otherwise."""
    otherwise = ["data.use_multiple_dataloader", f"{algorithm}.use_dynamic_sampling"]
    otherwise += [f"{algorithm}.async_{algorithm}.enabled"]
    passes, held_out = map(config.raw, _epoch_keys(algorithm))
    return None if any(map(config.raw, otherwise)) else epochs_of(passes, held_out=held_out)


def _engine_defaults(job: Job, hardware: Hardware, *, is_async: bool) -> dict[str, Any]:
    if is_async:
        return _ASYNC_BATCH_DEFAULTS
    pool = layout.generation_pool(job, hardware)
    return batch_defaults(generation.served_job(job), pool, is_server=False)


def _problems(config: NemoConfig, parts: Parts, found: ConfigSettings) -> list[str]:
    """The rules about keys that are no settings of ours."""
    batchers = [key for key in BATCHERS.values() if config.get(f"{key}.enabled")]
    is_apart = parts.generates and not config.get(f"{COLOCATED}.enabled", True)
    is_async = config.get(f"{parts.algorithm}.async_{parts.algorithm}.enabled")
    has_adapter = not parts.is_megatron and found.settings.get("lora_rank")
    rules = {
        f"{' and '.join(batchers)} exclude each other. Enable one.": len(batchers) > 1,
        f"{DTENSOR} and {MEGATRON} are both enabled. Disable one.": (
            parts.is_megatron and config.get(f"{DTENSOR}.enabled")
        ),
        f"Generation on GPUs of its own needs {COLOCATED}.resources: gpus_per_node, and on several "
        "nodes num_nodes.": is_apart and not found.settings.get("rollout_gpus"),
        f"Asynchronous training needs {COLOCATED}.enabled=false.": (
            is_async and not is_apart and parts.engine == "vllm"
        ),
        f"Under tensor parallelism, LoRA needs {LORA}.use_triton=false.": (
            has_adapter
            and found.settings.get("train_tp_size", 1) > 1
            and config.get(f"{LORA}.use_triton")
        ),
    }
    return [message for message, is_broken in rules.items() if is_broken]
