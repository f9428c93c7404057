"""`check`: the verdict on a job as a file has it, the smallest fix, and a plan to probe."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from vramplan import planner
from vramplan.core import (
    DECLARATIONS,
    CannotJudgeError,
    Hardware,
    InputError,
    Job,
    Plan,
    Prediction,
    Tuning,
)
from vramplan.core.carriage import with_margin
from vramplan.core.versions import VersionUsed, package_of, versions
from vramplan.planner import lengths
from vramplan.planner.totals import Totals, totals
from vramplan.planner.ways_out import GPU_COUNTS, blocker, with_gpu_count
from vramplan.predictor import Predictor
from vramplan.predictor.estimate import footprint
from vramplan.workflow.check_input import CheckedFile

# They decide how the job is launched and what its other keys mean, so a probe leaves them.
_STRUCTURAL = ("strategy", "use_dynamic_bsz", "dataloader_num_workers")


@dataclass(frozen=True)
class Fix:
    changes: Tuning = field(default_factory=dict)
    diff: str = ""
    prediction: Prediction | None = None
    """The prediction with the changes made."""
    ways_out: list[str] = field(default_factory=list)
    """Where no tuning helps: changes to the job itself, or other cards, that would."""
    blocker: str = ""
    """And the stage that no tuning makes small enough."""


@dataclass
class Check:
    file: CheckedFile
    written: Job
    """The file's settings, with the user's own on top."""
    hardware: Hardware
    predictor: Predictor
    price: float | None = None
    """Of one GPU for an hour."""

    def __post_init__(self) -> None:
        self.hardware = with_margin(self.written, self.hardware)

    @cached_property
    def job(self) -> Job:
        """The job as it would run: with late defaults, and lengths at the cap unless known."""
        late_defaults = self.file.reading.late_defaults
        defaults = late_defaults(self.written, self.hardware) if late_defaults else {}
        # A micro-batch that the file lacks is a problem of its own; judge the rest without it.
        defaults |= dict.fromkeys(self._missing, 1)
        return planner.prepare(self.written.unless_given(defaults), self.hardware)

    @cached_property
    def prediction(self) -> Prediction:
        return self.predictor.predict(self.job, self.hardware)

    @property
    def totals(self) -> Totals | None:
        epochs = self.file.reading.epochs
        return totals(self.job, self.hardware, self.prediction, self.price, epochs)

    @cached_property
    def problems(self) -> list[str]:
        of_settings = planner.problems(self.job, self.hardware)
        reading = self.file.reading
        late = reading.late_problems(self.written, self.hardware) if reading.late_problems else []
        return [*self._missing.values(), *reading.problems, *late, *of_settings]

    @property
    def passes(self) -> bool:
        return self._passes_as_modelled and not self.doubts

    @property
    def status(self) -> int:
        """0 promises that the job fits, so it is not given while anything may break that."""
        if self._passes_as_modelled:
            return CannotJudgeError.exit_status if self.doubts else 0
        return 1

    @cached_property
    def doubts(self) -> list[str]:
        """The settings that are not modelled, if they may raise the peak past the room left."""
        reading, peak_mib = self.file.reading, self.prediction.peak_mib
        growth_mib = {
            entry: reading.growth_mib(entry, self.job, self.hardware, peak_mib)
            for entry in reading.unmodelled
        }
        growing = [entry for entry, mib in growth_mib.items() if mib]
        room_mib = self.hardware.limit_mib - peak_mib
        if self.job.tool.sets_own_margin:  # Its budget is fixed, so what grows takes from its pool.
            rules = footprint(self.job, self.hardware).admissions
            room_mib = min(rule.available_mib - rule.need_mib for rule in rules if rule.is_kv_pool)
        return growing if sum(growth_mib.values()) > room_mib else []

    @property
    def _passes_as_modelled(self) -> bool:
        return self.prediction.approved and not self.problems

    @property
    def _missing(self) -> dict[str, str]:
        missing = self.file.reading.missing
        return {name: why for name, why in missing.items() if name not in self.written.given}

    def on_fewest_gpus(self) -> Check:
        """The check on the fewest GPUs where it passes as written; this one if there are none."""
        resized = (replace(self, hardware=with_gpu_count(self.hardware, n)) for n in GPU_COUNTS)
        return next((check for check in resized if check.passes), self)

    def fix(self) -> Fix:
        if self._passes_as_modelled:
            return Fix()
        changes = self._smallest_changes()
        job = self.job.replace(**{name: changes[name] for name in changes if name != "gpu_count"})
        count = changes.get("gpu_count")
        hardware = with_gpu_count(self.hardware, count) if count else self.hardware
        prediction = self.predictor.predict(job, hardware)
        if not prediction.approved or planner.problems(job, hardware):
            return self._no_fix()
        changes = {name: job.given[name] for name in self._missing} | changes
        diff = self.file.diff((self.job, self.hardware), (job, hardware), self._missing)
        return Fix(changes, diff, prediction)

    def _smallest_changes(self) -> Tuning:
        """The fewest changes that make it fit. Cutting a default that wastes room is one."""
        fixed = self.file.reading.keyless
        options = [planner.smallest_fix(self.job, self.hardware, self.predictor, fixed)]
        if (shorter := self.job.tool.needless(self.job)) and not self._fits():
            check = replace(self, written=self.written.replace(**shorter))
            rest = planner.smallest_fix(check.job, self.hardware, self.predictor, fixed)
            options += [shorter | rest] if rest or check._fits() else []
        return min(options, key=lambda each: (not each, each.get("gpu_count", 0), len(each)))

    def _no_fix(self) -> Fix:
        try:
            plan = self.plan({}, None)
        except InputError:
            return Fix()  # It breaks a rule that no tuning mends, and `problems` says which.
        return Fix(
            ways_out=plan.ways_out, blocker="" if plan.fits else blocker(plan, self.predictor)
        )

    def _fits(self) -> bool:
        return self.prediction.approved and not planner.problems(self.job, self.hardware)

    def versions(self) -> dict[str, VersionUsed]:
        used = versions(self.job)
        of_file = self.file.reading.job().given
        for name in self.file.reading.least_versions:
            if name in of_file and of_file[name] == self.written.given.get(name):
                used[package_of(name)] = VersionUsed(of_file[name], "file")
        return used

    def notes(self) -> list[str]:
        own = *self._length_notes(), *self._row_notes()
        return [*self.file.reading.notes, *own, *self.prediction.notes]

    def _row_notes(self) -> list[str]:
        """Only a note, since `--data` may be a sample."""
        epochs, rows = self.file.reading.epochs, self.job.settings.input_rows
        has_no_step = epochs and epochs.steps(self.job, self.hardware) == 0
        note = f"The data's {rows} rows fill no batch. If they are all, nothing would be trained."
        return [note] if has_no_step else []

    @cached_property
    def longest_fitting(self) -> dict[str, int]:
        return lengths.longest_fitting(self.job, self.hardware, self.predictor)

    @property
    def length_line(self) -> str:
        """Up to which length the memory is enough; nothing where no length is short enough."""
        return lengths.describe(self.job, self.longest_fitting) if self.longest_fitting else ""

    def _length_notes(self) -> list[str]:
        """Where a failure rests on lengths that were assumed, how to give the real ones."""
        missing = self.longest_fitting.keys() - self.job.given
        if self.prediction.approved or not missing:
            return []
        how = " and --set mean_response_length=TOKENS" * ("mean_response_length" in missing)
        return [
            f"The verdict is for sequences at their cap. {self.length_line} Give real lengths with "
            f"--data {self.file.reading.data or 'FILE'}{how}."
        ]

    def plan(self, pinned: Tuning, data: Path | None) -> Plan:
        """The same job with what the planner can tune left open, apart from `pinned`."""
        if self.file.plan:
            job = self.written.without(self.file.plan.best.tuned)
            job = job.replace(**self.file.plan.job.given)
            data = data or self.file.plan.data
        else:
            job = self._with_tunables_open()
        plan = planner.suggest(job.replace(**pinned), self.hardware, predictor=self.predictor)
        plan.data, plan.price, plan.epochs = data, self.price, self.file.reading.epochs
        return plan

    def _with_tunables_open(self) -> Job:
        """The job without the tunables that the planner searches; others keep the file's value."""
        job = self.job.without(self.job.tool.needless(self.job).keys() - self.written.given)
        fixed = {*_STRUCTURAL, *self.file.reading.keyless}
        tunable = [n for n in job.given if DECLARATIONS[n].tunable and n not in fixed]
        tunings = planner.tunings(job.without(tunable), self.hardware, self.predictor)
        if not tunings:
            raise InputError(f"No tuning of this job is valid. {' '.join(self.problems)}")
        searched = {name for tuning in tunings for name in tuning}
        return job.without(searched.intersection(tunable))
