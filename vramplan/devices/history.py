"""The memory of a set of devices, kept in bounded space whatever the length of the run."""

import time
from collections.abc import Sequence

from vramplan.core.plan import MAX_TIMELINE_POINTS, Timeline

FIRST_STEP_SECONDS = 0.05  # Chosen: a little over the monitor's interval on a GPU.


class History:
    """Each device's level now, at its peak, and over time as the highest of each step.

    When the timeline is full its steps double, so no peak is lost.
    """

    def __init__(self, levels_mib: Sequence[float]) -> None:
        self.current_mib = list(levels_mib)
        self.peaks_mib = list(levels_mib)
        self._started = time.monotonic()
        self._step_seconds = FIRST_STEP_SECONDS
        self._series = [[level] for level in levels_mib]
        self._latest_mib = list(levels_mib)

    def add(self, levels_mib: Sequence[float]) -> None:
        """Take each device's highest level since the last call."""
        self.peaks_mib = list(map(max, self.peaks_mib, levels_mib))
        seconds = time.monotonic() - self._started
        while seconds / self._step_seconds >= MAX_TIMELINE_POINTS:
            self._step_seconds *= 2
            self._series = [
                [max(series[at : at + 2]) for at in range(0, len(series), 2)]
                for series in self._series
            ]
        step = int(seconds / self._step_seconds)
        for series, latest, level in zip(self._series, self._latest_mib, levels_mib, strict=True):
            if step < len(series):
                series[-1] = max(series[-1], level)
            else:
                series.extend([*[latest] * (step - len(series)), level])
        self._latest_mib = list(levels_mib)

    @property
    def timeline(self) -> Timeline:
        device_mib = [[round(level) for level in series] for series in self._series]
        return Timeline(step_seconds=self._step_seconds, device_mib=device_mib)
