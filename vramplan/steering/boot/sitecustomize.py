"""Python imports this as it starts, because `probe` and `run` put its folder on PYTHONPATH."""

import os
import sys
from importlib import import_module, machinery, util
from pathlib import Path

_PACKAGE = "_vramplan_steering"


def _load(spec: "machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


_here = Path(__file__).parent
if "VRAMPLAN_STEERING" in os.environ:
    _load(util.spec_from_file_location(_PACKAGE, _here.parent / "__init__.py"))
    import_module(f"{_PACKAGE}.hook").install()
# The interpreter's own, which this one hides.
_load(machinery.PathFinder.find_spec(__name__, [each for each in sys.path if Path(each) != _here]))
