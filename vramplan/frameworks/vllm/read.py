"""A `vllm serve` command line as a job."""

import re
from typing import Any

from vramplan.core import dialects
from vramplan.core.errors import CannotJudgeError, InputError
from vramplan.core.files import load_yaml
from vramplan.core.settings import DECLARATIONS
from vramplan.frameworks.base import Reading
from vramplan.frameworks.launches import Launch, split_flags
from vramplan.frameworks.vllm.flags import QUANTIZATIONS, SHORT_FLAGS, UNMODELLED, server_defaults
from vramplan.launch.shell.unknowns import first_unknown, is_known

_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])")
_SIZE_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def read_launch(launch: Launch) -> Reading:
    values, doubts = _flags(launch)
    if str(values.get("pipeline_parallel_size", 1)) != "1":
        raise CannotJudgeError(
            "The script splits layers over GPUs (pipeline parallelism), which is not modelled."
        )
    settings: dict[str, Any] = {
        "vllm_gpu_memory_utilization": 0.92,
        "rollout_tp_size": 1,
        "enforce_eager": False,
    }
    unresolved = {"model": doubts["model"]} if "model" in doubts else {}
    for name, (key, *_) in dialects.keys("serve", "vllm").items():
        try:
            if key in doubts:
                unresolved[name] = f"--{key.replace('_', '-')}: {doubts[key]}"
            elif (value := _plain(key, values.get(key))) is not None:
                settings[name] = DECLARATIONS[name].read(value, f"--{key.replace('_', '-')}")
        except InputError as error:
            unresolved[name] = str(error)
    if values.get("quantization") in QUANTIZATIONS:
        settings["quantization"] = QUANTIZATIONS[values["quantization"]]
    replicas = str(values.get("data_parallel_size", 1))
    # Replicas are alike, so one stands for all when their number is not known.
    gpu_count = settings["rollout_tp_size"] * (int(replicas[:5]) if replicas.isdecimal() else 1)
    return Reading(
        framework="vllm",
        kind="serve",
        model=str(values["model"]) if "model" in values else None,
        settings=settings,
        gpu_count=None if "rollout_tp_size" in unresolved else gpu_count,
        unresolved=unresolved,
        late_defaults=server_defaults,
        unmodelled=[
            f"--{key.replace('_', '-')}={values.get(key, '?')}"
            for key in values | doubts
            if key.split(".")[0] in UNMODELLED
        ],
    )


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
    if "config" in doubts:
        raise InputError(f"{launch.span}: --config is not known: {doubts['config']}.")
    stored = load_yaml(launch.find(str(values["config"]))) if "config" in values else {}
    if not isinstance(stored, dict):
        raise InputError(f"{values['config']} is not a mapping of vLLM's flags to values.")
    return {str(key).replace("-", "_"): value for key, value in stored.items()} | values, doubts


def _plain(key: str, value: Any) -> Any:
    """vLLM reads `32k` as 32,000 and `32K` as 32,768."""
    if key == "max_model_len" and str(value) in ("-1", "auto"):
        raise InputError("--max-model-len is left for vLLM to fit to the memory that it finds")
    size = _SIZE.fullmatch(str(value))
    return int(float(size[1]) * _SIZE_UNITS[size[2]]) if size else value
