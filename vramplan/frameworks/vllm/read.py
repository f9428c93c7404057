"""A `vllm serve` command line as a job."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from vramplan.core import MIB, CannotJudgeError, Hardware, InputError, Job
from vramplan.core.yaml_files import load_yaml
from vramplan.frameworks.vllm import settings
from vramplan.frameworks.vllm.export import arguments
from vramplan.frameworks.vllm.settings import SHORT_FLAGS, UNMODELLED
from vramplan.launch import keys
from vramplan.launch.edits import flag_edit
from vramplan.launch.launches import Entry, Launch, split_flags
from vramplan.launch.reading import Reading
from vramplan.launch.shell.syntax import Span
from vramplan.launch.shell.unknowns import first_unknown, is_known
from vramplan.memory.inference import engine
from vramplan.memory.weights import BF16

_SERVER = re.compile(r"^vllm\.entrypoints\.(?:openai\.)?api_server$")
_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])")
_SIZE_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def recognise(word: str, following: str) -> Entry | None:
    if word.rpartition("/")[2] == "vllm" and following == "serve":
        return Entry("serve", "vllm serve", words=2)
    return Entry("serve", word) if _SERVER.match(word) else None


def read_config(path: Path, raw: Mapping[Any, Any], env: Mapping[str, str]) -> Reading | None:
    """None: a server's YAML is read only as the `--config` of a command."""
    return None


def edit(launch: Launch, key: str, value: Any) -> tuple[Span | None, str]:
    aliases = next((own.names for own in settings.keys("serve").values() if key in own.names), ())
    names = {key, *aliases, *(short for short, name in SHORT_FLAGS.items() if name == key)}
    return flag_edit(launch, names, arguments({key: value}))


def read_launch(launch: Launch, env: Mapping[str, str]) -> Reading:
    values, doubts = _flags(launch)
    if str(values.get("pipeline_parallel_size", 1)) != "1" and not launch.is_lenient:
        raise CannotJudgeError(
            "The script splits layers over GPUs (pipeline parallelism), which is not modelled."
        )
    if str(values.get("max_model_len")) in ("-1", "auto"):
        doubts["max_model_len"] = "it is left for vLLM to fit to the memory that it finds"
    values["quantization"] = settings.applied_quantization(values.get("quantization"))
    found = keys.read("serve", "vllm", lambda key: _plain(values.get(key)), doubts, _dashed)
    if "model" in doubts:
        found.unresolved["model"] = doubts["model"]
    stated_replicas = str(values.get("data_parallel_size", 1))
    # Replicas are alike, so one stands for all when their number is not known.
    replicas = int(stated_replicas[:5]) if stated_replicas.isdecimal() else 1
    gpu_count = found.settings.get("rollout_tp_size", 1) * replicas
    return Reading(
        framework="vllm",
        kind="serve",
        model=str(values["model"]) if "model" in values else None,
        **vars(found),
        gpu_count=None if "rollout_tp_size" in found.unresolved else gpu_count,
        late_defaults=settings.server_defaults,
        unmodelled=[
            f"{_dashed(key)}={values.get(key, '?')}"
            for key in values | doubts
            if key.split(".")[0] in UNMODELLED and values.get(key) is not False
        ],
        most_growth=dict.fromkeys(map(_dashed, settings.ONLY_SAVE), 0),
        most_growth_mib={"--enable-lora": partial(_adapters_mib, values)},
    )


def _adapters_mib(values: Mapping[str, Any], job: Job, hardware: Hardware) -> float:
    """The adapters' slots, whole on every GPU, and the second set of CUDA graphs."""
    sizes = [str(values.get(key, usual)) for key, usual in settings.LORA_SIZES.items()]
    if not all(size.isdecimal() for size in sizes):
        return math.inf
    slots, rank = (int(size[:6]) for size in sizes)
    slots_mib = slots * job.shape.lora_parameters(rank) * BF16 / MIB
    return slots_mib + engine(job, hardware).graphs_mib


def _flags(launch: Launch) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, over those of a `--config` file, and why the others are not known."""
    positional, flags = split_flags(launch.arguments)
    values: dict[str, Any] = {}
    doubts = {}
    if positional and is_known(positional[0].text):
        values["model"] = positional[0].text
    elif positional:
        doubts["model"] = f"the model: {first_unknown(positional[0].text)}"
    for flag in flags:
        name = SHORT_FLAGS.get(flag.name, flag.name)
        if flag.doubt:
            doubts[name] = flag.doubt
        elif flag.values:
            values[name] = flag.values[0]
        else:
            values[name.removeprefix("no_")] = not name.startswith("no_")
    path = launch.config_file(values, doubts)
    stored = load_yaml(path) if path else {}
    if not isinstance(stored, dict):
        raise InputError(f"{path} is not a mapping of vLLM's flags to values.")
    return {str(key).replace("-", "_"): value for key, value in stored.items()} | values, doubts


def _dashed(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _plain(value: Any) -> Any:
    """The value with a size written out. vLLM reads `32k` as 32,000 and `32K` as 32,768."""
    size = _SIZE.fullmatch(str(value))
    return int(float(size[1]) * _SIZE_UNITS[size[2]]) if size else value
