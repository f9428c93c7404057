"""A whole `vramplan suggest` for a catalog model, against `python -c "import torch"`."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import Options, Result

_SUGGEST = "suggest grpo --model Qwen/Qwen2.5-7B-Instruct --gpu A100-40GB --gpus 4 --lora-rank 64"


def measure(options: Options) -> Iterator[Result]:
    ours, peer = ["-m", "vramplan", *_SUGGEST.split()], ["-c", "import torch"]
    rounds = 1 if options.quick else max(7, options.repeats)
    # The first round fills the file cache and compiles both sides, as an install does.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(options.scratch)}
    pairs = [(_seconds(ours, env), _seconds(peer, env)) for _ in range(1 + rounds)][1:]
    ratios = tuple(own / other for own, other in pairs)
    yield Result("suggest time", ratios, "x import torch", target=0.3, higher_is_better=False)
    yield Result("import torch", tuple(other for _, other in pairs), "s")


def _seconds(arguments: list[str], env: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=env, check=True, capture_output=True)
    return time.perf_counter() - started
