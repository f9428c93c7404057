"""Valid candidates, ranked by expected speed; and what to change when nothing fits."""

from vramplan.planner.fix import smallest_fix
from vramplan.planner.preparation import prepare
from vramplan.planner.rules import problems
from vramplan.planner.search import cost, tunings
from vramplan.planner.suggestion import suggest
from vramplan.planner.ways_out import fewest_gpus

__all__ = ["cost", "fewest_gpus", "prepare", "problems", "smallest_fix", "suggest", "tunings"]
