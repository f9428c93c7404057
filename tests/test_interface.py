"""What a release offered, every later one offers."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from tests.interface import interface
from vramplan.core.paths import DATA_DIR

pytestmark = pytest.mark.slow

RELEASES = sorted(Path(__file__).with_name("samples").glob("interface-*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_released_is_gone(release):
    then, now = json.loads(release.read_text()), interface()
    gone = {part: set(names) - set(now.get(part, ())) for part, names in then.items()}
    assert {part: names for part, names in gone.items() if names} == {}

    def required(names):
        plain = {name for name in names if " " not in name}
        return {name for name in plain if f"{name} optional" not in names}

    for part in filter(lambda part: part.startswith("arguments of"), then):
        assert required(now[part]) <= required(then[part]), part


@pytest.mark.parametrize(
    ("module", "place", "written"),
    [
        pytest.param(
            "vramplan.core.build_catalog",
            "vramplan.core.paths.DATA_DIR",
            "shapes.json",
            marks=pytest.mark.slow,
        ),
        ("vramplan.predictor", "vramplan.predictor.calibration.SHIPPED_FIT", "fit.json"),
    ],
)
def test_the_manuals_module_commands_write_their_file(
    module, place, written, tmp_path, monkeypatch
):
    shutil.copy(DATA_DIR / "architectures.json", tmp_path)
    monkeypatch.setattr(place, tmp_path if place.endswith("DIR") else tmp_path / written)

    runpy.run_module(module, run_name="__main__")

    shipped, fresh = (json.loads((folder / written).read_text()) for folder in (DATA_DIR, tmp_path))
    assert fresh.keys() == shipped.keys()
