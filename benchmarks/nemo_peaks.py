"""NeMo RL's recipes against the peaks that its own test suites assert. Nothing is fitted to them.

A test asserts a ceiling on one GPU's memory in use, which Ray samples every ten seconds. So it can
show that a prediction is too high, and never that one is too low. The rows of the data sets are
not at hand: each recipe is predicted with rows at their cap, and at the length that
`benchmarks.recipes` takes for realistic.
"""

import os
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MissingInputError, Options, Result
from benchmarks.recipes import _at_realistic_lengths, _named_card, _reachable
from vramplan import CannotJudgeError, Hardware, Predictor
from vramplan.workflow.check import Check
from vramplan.workflow.check_input import read_file

_CEILING = re.compile(r"""(?m)^\s*'max\(data\["ray/node\.0\.gpu\.0\.mem_gb"\]\) < (\d+)'""")


def measure(options: Options) -> Iterator[Result]:
    checkout = options.checkouts and options.checkouts / "NVIDIA-NeMo/RL"
    if not (checkout and checkout.is_dir()):
        raise MissingInputError("nemo_peaks needs --checkouts, with NVIDIA-NeMo/RL.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    predictor, ratios = Predictor.load(learned=False), {"at the cap": [], "realistic": []}
    print(f"{'ceiling':>8}{'cap':>6}{'real':>6}  GiB", file=sys.stderr)
    for recipe, ceiling_gib in ceilings(checkout):
        try:
            peaks_gib = predicted_gib(recipe, predictor)
        except CannotJudgeError as error:
            print(f"{ceiling_gib:8}{'':12}  {recipe.stem}: {error}", file=sys.stderr)
            continue
        shown = "".join(f"{gib:6.0f}" for gib in peaks_gib)
        print(f"{ceiling_gib:8}{shown}  {recipe.stem}", file=sys.stderr)
        for each, gib in zip(ratios.values(), peaks_gib, strict=True):
            each.append(gib / ceiling_gib)
    for lengths, each in ratios.items():
        under = sum(ratio <= 1 for ratio in each) / len(each)
        name = f"nemo_peaks: {len(each)} recipes, {lengths}"
        yield Result(f"{name}: under their ceiling", (under,), "share")
        yield Result(f"{name}: median peak over ceiling", (statistics.median(each),), "ratio")


def ceilings(checkout: Path) -> Iterator[tuple[Path, int]]:
    """A test's recipe has the same path under another folder."""
    suites = checkout / "tests/test_suites"
    for script in sorted(suites.rglob("*.sh")):
        recipe = checkout / "examples/configs/recipes" / script.relative_to(suites)
        if found := _CEILING.search(script.read_text(encoding="utf-8")):
            yield recipe.with_suffix(".yaml"), int(found[1])


def predicted_gib(recipe: Path, predictor: Predictor) -> list[float]:
    file = read_file(recipe, {})
    reading = file.reading
    if not (model := _reachable(reading.model or "")):
        raise CannotJudgeError(f"{reading.model} is not in the catalog.")
    hardware = Hardware(_named_card(recipe.name), reading.gpu_count, nodes=reading.nodes)
    job = Check(file, reading.job(model), hardware, predictor).job
    jobs = job, _at_realistic_lengths(job)
    return [predictor.predict(each, hardware).peak_mib / 1024 for each in jobs]
