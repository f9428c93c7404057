"""Where the shipped data and the user's own files live."""

import os
import re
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


def is_hub_id(name: str) -> bool:
    """Whether an input's name is OWNER/NAME with nothing of the kind here, nor a file's ending."""
    is_formed = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name, re.ASCII)
    is_file = re.search(r"(?i)\.(jsonl?|ndjson|[ct]sv|txt|parquet|arrow|gz)$", name)
    return bool(is_formed) and not is_file and not Path(name).parent.exists()


def whole_path(path: Path) -> str:
    """An input's name as it is called from any folder."""
    return str(path if is_hub_id(str(path)) else path.absolute())
