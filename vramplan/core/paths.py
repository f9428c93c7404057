"""Where the shipped data and the user's own files live."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent.parent

# A wheel carries `data/` inside the package; a checkout has it beside the package.
DATA_DIR = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"


def user_data_dir() -> Path:
    """The folder of the user's measurements. It may not exist yet."""
    home = os.environ.get("VRAMPLAN_HOME")
    return Path(home).expanduser() if home else platformdirs.user_data_path("vramplan")


def user_cache_dir() -> Path:
    """The folder for what can be computed again. It may not exist yet."""
    home = os.environ.get("VRAMPLAN_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("vramplan")
