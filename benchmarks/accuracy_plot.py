"""`python -m benchmarks.accuracy_plot` draws the held-out predictions for docs/evidence.md."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy import (
    Scored,
    labelled_rows,
    leave_each_model_out,
    peak_mae_mib,
    with_peak,
)

PLOT = Path(__file__).resolve().parent.parent / "docs" / "prediction.png"
_MARKERS = {"A100-40GB": "o", "MI250X": "^"}


def draw(scored: Sequence[Scored], path: Path) -> None:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    peaks, errors = figure.subplots(1, 2)
    finished = with_peak(scored)
    for color, model in enumerate(sorted({each.truth.model for each in finished})):
        peaks.scatter([], [], color=f"C{color}", marker="s", label=model.rpartition("/")[2])
        for card, marker in _MARKERS.items():
            group = [
                each
                for each in finished
                if (each.truth.model, each.truth.hardware.card.name) == (model, card)
            ]
            measured_gib = [each.truth.peak_mib / 1024 for each in group]
            style = {"color": f"C{color}", "marker": marker, "s": 18, "alpha": 0.7, "linewidths": 0}
            peaks.scatter(
                measured_gib, [each.prediction.peak_mib / 1024 for each in group], **style
            )
            errors.scatter(measured_gib, [each.error_mib for each in group], **style)
    for card, marker in _MARKERS.items():
        peaks.scatter([], [], color="grey", marker=marker, label=card)
    peaks.axline((40, 40), slope=1, color="grey", linewidth=0.8, zorder=0)
    peaks.set(xlabel="Measured peak, GiB", ylabel="Predicted peak, GiB")
    peaks.legend(frameon=False)
    errors.axhspan(-2048, 2048, color="0.93", zorder=0, label="Within the safety margin")
    errors.axhline(0, color="grey", linewidth=0.8, zorder=0)
    errors.set(xlabel="Measured peak, GiB", ylabel="Predicted minus measured, MiB")
    errors.legend(frameon=False, loc="upper left")
    figure.suptitle(
        f"Each model predicted by a fit on the others: {len(finished)} finished "
        f"configurations, mean error {peak_mae_mib(scored):,.0f} MiB"
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    draw(leave_each_model_out(list(labelled_rows().values())), PLOT)
    print(f"Wrote {PLOT}")
