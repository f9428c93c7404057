"""Memory over time in bounded space, whatever the length of the run."""

from collections.abc import Sequence

from vramplan.core.plan import MAX_TIMELINE_POINTS, Timeline

FIRST_STEP_SECONDS = 0.05  # Chosen: a little over the monitor's interval on a GPU.


class History:
    """Levels over time, as the highest of each step. When full, steps double; no peak is lost."""

    def __init__(self, levels_mib: Sequence[float]) -> None:
        self._step_seconds = FIRST_STEP_SECONDS
        self._series = [[level] for level in levels_mib]
        self._latest_mib = list(levels_mib)

    def add(self, seconds: float, levels_mib: Sequence[float]) -> None:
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

    def timeline(self) -> Timeline:
        device_mib = [[round(level) for level in series] for series in self._series]
        return Timeline(step_seconds=self._step_seconds, device_mib=device_mib)
