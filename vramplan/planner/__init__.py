"""Valid candidates, ranked by expected speed; and what to change when nothing fits."""

from vramplan.planner.fix import smallest_fix
from vramplan.planner.preparation import prepare
from vramplan.planner.search import cost, problems, tunings
from vramplan.planner.suggestion import compare, suggest

__all__ = ["compare", "cost", "prepare", "problems", "smallest_fix", "suggest", "tunings"]
