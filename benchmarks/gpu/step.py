"""`python -m benchmarks.gpu.step NAME SCRATCH DEVICE`: one step, in a process of its own.

Each result is appended to SCRATCH/NAME.results at once, so a step that is cut short keeps them.
"""

import sys
from importlib import import_module
from pathlib import Path

import msgspec

from benchmarks.gpu.scale import Bench


def main(name: str, scratch: str, device: str) -> None:
    bench = Bench(Path(scratch), device)
    with (bench.scratch / f"{name}.results").open("ab", buffering=0) as results:
        for result in import_module(f"benchmarks.gpu.{name}").measure(bench):
            results.write(msgspec.json.encode(result) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
