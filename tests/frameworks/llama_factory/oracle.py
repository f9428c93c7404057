"""LLaMA-Factory's own parser and trainers, in a process of their own.

It needs older libraries than these tests have, so LLAMAFACTORY_PATH may hold a PYTHONPATH with it
and them. Without it, only OmegaConf reads the arguments, and their keys are looked up in our table.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from vramplan.core.versions import release
from vramplan.frameworks.llama_factory import history

PATH = os.environ.get("LLAMAFACTORY_PATH")
IS_HERE = bool(PATH or importlib.util.find_spec("llamafactory"))
ROOT = Path(__file__).parents[3]


def run(module, *arguments, **options):
    paths = os.pathsep.join(filter(None, [PATH, str(ROOT)]))
    env = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    # Today's `kernels` needs today's hub.
    code = "import sys, runpy; sys.modules['kernels'] = None; "
    code += f"runpy.run_module({module!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def refusals(commands):
    """For each list of words after `llamafactory-cli`, why it is refused, or None."""
    if not IS_HERE:
        return list(map(_unknown_keys, commands))
    finished = run(__name__, input=json.dumps(commands))
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(finished.stdout.splitlines()[-1])


def _unknown_keys(words):
    from omegaconf import OmegaConf

    keys = OmegaConf.from_cli(" ".join(words[2:]).split())
    if words[0] != "train":
        return None if history.is_v1(keys) else "no config of the v1 trainer"
    return [key for key in keys if not history.has_field(key, release(history.KNOWN))] or None


def _refusal(words):
    """Its arguments are built for the CPU, and so without the sharding, whose words are checked."""
    from llamafactory.hparams import parser
    from transformers.trainer_utils import FSDPOption

    sys.argv = ["launcher.py", *" ".join(words[1:]).split()]
    if words[0] != "train":
        from llamafactory.v1.config import get_args

        return get_args() and None
    values = parser.read_args()
    list(map(FSDPOption, values.pop("fsdp", [])))
    for key in ("deepspeed", "fsdp_config"):
        assert isinstance(values.pop(key, {}), dict)
    # What is not installed is no fault of the arguments.
    parser._check_extra_dependencies = lambda *arguments: None
    parser.is_torch_bf16_gpu_available = lambda: True
    data = {"dataset": "identity"} if "dataset" not in values else {}
    return parser.get_train_args(data | values | {"use_cpu": True}) and None


if __name__ == "__main__":
    found = []
    for each in json.load(sys.stdin):
        try:
            found.append(_refusal(each))
        except Exception as error:
            found.append(repr(error))
    print(json.dumps(found))
