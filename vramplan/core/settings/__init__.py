"""Every setting, declared once. The CLI, plans, tables, search and exporters derive from it."""

from dataclasses import dataclass, fields
from typing import Any, cast

from vramplan.core.settings.builtin import BuiltinSettings
from vramplan.core.settings.common import DTYPE_BYTES, CommonSettings
from vramplan.core.settings.declare import Declaration, Key, Value
from vramplan.core.settings.parallel import ParallelSettings
from vramplan.core.settings.placement import PlacementSettings
from vramplan.core.settings.rl import RlSettings
from vramplan.core.settings.serving import ServingSettings
from vramplan.core.settings.trainer import TrainerSettings

__all__ = ["DECLARATIONS", "DTYPE_BYTES", "Key", "Settings", "Tuning", "Value"]

Tuning = dict[str, Any]
"""A choice of values for some tunable settings."""


@dataclass(frozen=True, kw_only=True)
class Settings(
    BuiltinSettings,
    ParallelSettings,
    PlacementSettings,
    TrainerSettings,
    ServingSettings,
    RlSettings,
    CommonSettings,
):
    """A job's settings with defaults filled in. Those of other kinds of job go unused.

    Its bases only declare: generating their methods too would slow every start.
    """

    def changed(self, **values: Any) -> "Settings":
        """As `dataclasses.replace`, which is too slow for a search with this many fields."""
        copy = object.__new__(Settings)
        vars(copy).update(vars(self), **values)
        return copy


DECLARATIONS = {
    field.name: Declaration(field.name, cast(Value, field.default), **field.metadata)
    for field in fields(Settings)
}
