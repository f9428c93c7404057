"""For tests of what transformers itself builds or prints, which differs between its releases."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

_PINS = (Path(__file__).parents[1] / "constraints.txt").read_text()
HAS_PINNED_TRANSFORMERS = version("transformers") in re.findall(r"transformers==(\S+)", _PINS)
pinned_transformers = pytest.mark.skipif(
    not HAS_PINNED_TRANSFORMERS, reason="needs the transformers of constraints.txt"
)
