"""The predictor: physics, then the fit, then the user's own measurements."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from vramplan.core import Hardware, Job, Measurement, Prediction, store
from vramplan.core.cards import Card
from vramplan.core.carriage import precision_problem, with_margin
from vramplan.predictor.calibration import SHIPPED_FIT, Fit, calibrated, read_fit, write_fit
from vramplan.predictor.estimate import analytic, footprint, judge
from vramplan.predictor.timing.calibration import Scale, step_of
from vramplan.predictor.timing.estimate import estimated

if TYPE_CHECKING:
    import pandas as pd

    from vramplan.predictor.learning import Lesson
    from vramplan.predictor.timing.learning import TimeLesson


class Predictor:
    """Predicts a job's memory and time. Get one from `load` or `fit`; it never changes."""

    def __init__(self, fit: Fit, measurements: Iterable[Measurement] = ()) -> None:
        self._fit = fit
        self._measurements = tuple(measurements)
        self._measured_on = {(m.framework, m.hardware.card.name) for m in self._measurements}
        self._lessons: dict[tuple[object, ...], Lesson] = {}
        self._time_lessons: dict[tuple[object, ...], TimeLesson] = {}
        self._scales: dict[tuple[str, Card], Scale] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, *, learned: bool = True) -> Predictor:
        """The shipped fit, or one that `save` wrote. If `learned`, your measurements correct it."""
        fit = _shipped_fit() if path is None else read_fit(Path(path))
        return cls(fit, store.load() if learned else ())

    @classmethod
    def fit(
        cls, measurements: Iterable[Measurement] | str | os.PathLike[str] | None = None
    ) -> Predictor:
        """Fit on these alone: measurements, or a folder of tables.

        The folder has `configs.csv` with `runs.csv`, or `trainer_runs.csv`, or all three. Default:
        the shipped tables.
        """
        from vramplan.predictor import fitting
        from vramplan.predictor.calibration import SHIPPED_FOLDERS
        from vramplan.predictor.screening import possible
        from vramplan.predictor.tables import measurements_from_tables

        if measurements is None:
            measurements = [each for at in SHIPPED_FOLDERS for each in measurements_from_tables(at)]
        elif isinstance(measurements, str | os.PathLike):
            physics = cls(Fit(frameworks={})).predict_memory
            measurements = possible(measurements_from_tables(Path(measurements)), physics)
        return cls(fitting.fit(measurements))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as JSON. Measurements that only correct it are not part of it."""
        write_fit(self._fit, Path(path))

    def with_measurements(self, measurements: Iterable[Measurement]) -> Predictor:
        """A copy that these correct too: peaks, failures and speeds, of any kind of job."""
        return Predictor(self._fit, (*self._measurements, *measurements))

    def predict(self, job: Job, hardware: Hardware) -> Prediction:
        return self.with_time(self.predict_memory(job, hardware), job, hardware)

    def predict_memory(self, job: Job, hardware: Hardware) -> Prediction:
        """The prediction without its time, for a search that asks often."""
        hardware = with_margin(job, hardware)
        physics = footprint(job, hardware)
        fit = self._fit.of(job, hardware)
        estimate = calibrated(fit, job, hardware, physics) if fit else analytic(physics)
        if (job.framework, hardware.card.name) in self._measured_on:
            from vramplan.predictor.learning import Lesson, lesson_key  # imports numpy

            key = lesson_key(job, hardware)
            if key not in self._lessons:
                prior = Predictor(self._fit).predict_memory
                self._lessons[key] = Lesson(self._measurements, job, hardware, fit, prior)
            self._lessons[key].apply(estimate, job, hardware, physics)
        prediction = judge(estimate, job, hardware)
        if problem := precision_problem(job, hardware):
            notes = [problem, *prediction.notes]
            return msgspec.structs.replace(prediction, approved=False, notes=notes)
        return prediction

    def with_time(self, prediction: Prediction, job: Job, hardware: Hardware) -> Prediction:
        """What `predict_memory` gave for the job, completed."""
        estimate = estimated(self._fit.time, self._scale(job, hardware), job, hardware)
        if lesson := self._time_lesson(job, hardware):
            lesson.apply(estimate, job, hardware)
        return estimate.added_to(prediction)

    def step_seconds(self, job: Job, hardware: Hardware) -> float:
        """That field of the prediction, alone and unrounded."""
        step = step_of(job, hardware)
        seconds, lesson = self._scale(job, hardware).seconds(step), self._time_lesson(job, hardware)
        return seconds * lesson.factor(job, hardware, step, seconds) if lesson else seconds

    def _scale(self, job: Job, hardware: Hardware) -> Scale:
        key = (job.framework, hardware.card)
        if key not in self._scales:
            self._scales[key] = Scale.of(self._fit.time.of(*key), hardware.card)
        return self._scales[key]

    def _time_lesson(self, job: Job, hardware: Hardware) -> TimeLesson | None:
        if (job.framework, hardware.card.name) not in self._measured_on:
            return None
        key = (job.framework, job.kind, job.shape, hardware.card, job.tool.variant(job.given))
        if key not in self._time_lessons:
            from vramplan.predictor.timing.learning import TimeLesson

            scale = self._scale(job, hardware)
            self._time_lessons[key] = TimeLesson(self._measurements, job, hardware, scale)
        return self._time_lessons[key]

    def predict_frame(
        self, frame: pd.DataFrame, gpu: str | None = None, **settings: Any
    ) -> pd.DataFrame:
        """The frame with a `predicted_` column for each scalar field, as `vramplan predict` gives.

        `gpu` and `settings` hold for every row.
        """
        from vramplan.predictor.batch import predict_frame

        return predict_frame(self.predict, frame, gpu, settings)


@cache
def _shipped_fit() -> Fit:
    return read_fit(SHIPPED_FIT)
