"""How much five measurements teach about a stack that the fit has never seen.

The fit gets the A100 rows only. Five MI250X rows are drawn at random, failures included, and the
error is taken on the others. It is the mean over many draws, so no lucky five decide it.
"""

import random
import sys
from collections.abc import Iterator
from statistics import fmean, median

import msgspec

from benchmarks.accuracy import approved, interval_coverage, labelled_rows, peak_mae_mib, score
from benchmarks.harness import Options, Result
from vramplan import Predictor

LEARNED_ROWS = 5
DRAWS = 40


def measure(options: Options) -> Iterator[Result]:
    rows = labelled_rows().values()
    unseen = [row for row in rows if row.hardware.card.name == "MI250X"]
    predictor = Predictor.fit(row for row in rows if row.hardware.card.name != "MI250X")
    before = score(predictor, unseen)
    yield Result("MI250X unseen: peak MAE", (peak_mae_mib(before),), "MiB", None, False)
    # A probe of the user's trainer records the peak alone; a table has the stages too.
    peaks_only = [msgspec.structs.replace(row, stages={}) for row in unseen]
    for name, teachers in (("with stage peaks", unseen), ("peaks only", peaks_only)):
        ratios, draws = [], []
        for seed in range(3 if options.quick else DRAWS):
            drawn = random.Random(seed).sample(range(len(unseen)), LEARNED_ROWS)
            others = [each for position, each in enumerate(before) if position not in drawn]
            taught = predictor.with_measurements(teachers[position] for position in drawn)
            draws.append(score(taught, [each.truth for each in others]))
            ratios.append(peak_mae_mib(draws[-1]) / peak_mae_mib(others))
        after = [each for draw in draws for each in draw]
        print(
            f"{name}: MAE {peak_mae_mib(after):,.0f} MiB; ratio median {median(ratios):.2f}, worst "
            f"{max(ratios):.2f}; in interval {interval_coverage(after):.2f}; approved "
            f"{fmean(approved(after, 'within_margin')):.2f} of usable settings and "
            f"{fmean(approved(after, 'memory_failure')):.3f} of failures",
            file=sys.stderr,
        )
        bench = f"MI250X after learning {LEARNED_ROWS} rows, {name}: peak MAE"
        yield Result(bench, (fmean(ratios),), "x before", 0.5, False)
