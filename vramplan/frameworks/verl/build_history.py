"""`python -m vramplan.frameworks.verl.build_history WHEEL...`: write `data/verl_configs.json`."""

import json
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vramplan.core.settings import declare
from vramplan.core.versions import release
from vramplan.frameworks.verl.history import ABSENT, CONFIG_FOLDER, HISTORY_FILE, TREES, is_tracked
from vramplan.launch.hydra_config import compose_config

Trees = Mapping[str, Mapping[str, Any]]


def trees_of(folder: Path) -> Trees:
    """Each tree of keys and defaults that a release's config folder has."""
    configs = {
        tree: compose_config(name, [folder], choices) for tree, (name, choices) in TREES.items()
    }
    return {
        tree: {key: value for key, value in config.values.items() if is_tracked(key)}
        for tree, config in configs.items()
    }


def history_json(by_release: Mapping[str, Trees]) -> str:
    """A line for each key: the trees that have it, and the releases at which its default moved."""
    releases = sorted(by_release, key=release)
    rows = defaultdict(list)
    for tree in TREES:
        for key in {key for trees in by_release.values() for key in trees[tree]}:
            defaults = ((name, by_release[name][tree].get(key, ABSENT)) for name in releases)
            rows[key, json.dumps(_changes(defaults))].append(tree)
    lines = [
        f'["{key}", "{" ".join(trees)}", {moves}]' for (key, moves), trees in sorted(rows.items())
    ]
    return f'{{"releases": {json.dumps(releases)}, "keys": [\n' + ",\n".join(lines) + "\n]}\n"


def _changes(defaults: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    changes, last = {}, ABSENT
    for name, value in defaults:
        if value != last:
            changes[name] = last = value
    return changes


def main(wheels: Iterable[Path]) -> None:
    by_release = {}
    for wheel in wheels:
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
            version = declare.version(wheel.name.split("-")[1])
            by_release[version] = trees_of(Path(folder, CONFIG_FOLDER))
    HISTORY_FILE.write_text(history_json(by_release), encoding="utf-8")


if __name__ == "__main__":
    main(map(Path, sys.argv[1:]))
