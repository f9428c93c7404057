"""The rules of docs/architecture.md that a reader would otherwise have to keep in mind."""

import ast
import re
from collections import Counter
from pathlib import Path

import vramplan
from vramplan.core.framework import MODULES
from vramplan.core.settings import Settings

SOURCE = Path(vramplan.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}
OUTSIDE = {path: tree for path, tree in TREES.items() if not path.startswith("frameworks/")}
MAY_NAME_FRAMEWORKS = {"core/framework.py", "core/migrations.py"}


def test_no_frameworks_name_is_a_value_outside_frameworks():
    """So none is compared, looked up or listed."""
    named = [
        f"{path}:{node.lineno}"
        for path, tree in OUTSIDE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in MODULES
        if path not in MAY_NAME_FRAMEWORKS
        # The hand-off is TRL's trainer, and looks up that package.
        if not (path.startswith("handoff/") and node.value == "trl")
        # These declare which engines a job may generate with.
        if path not in ("core/settings/placement.py", "core/settings/builtin.py")
    ]
    for template in SOURCE.rglob("*.html"):
        named += re.findall(r"framework\s*(?:[!=]=|in\b|not in\b)", template.read_text())
    assert named == []


def test_only_the_built_in_engines_import_a_frameworks_folder():
    folders = tuple(MODULES.values())
    imported = {
        (path.partition("/")[0], node.module.split(".")[2])
        for path, tree in OUTSIDE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(folders)
    }
    assert imported == {("engine", "builtin"), ("runner", "builtin")}


def test_one_word_names_one_class():
    names = Counter(
        node.name.lstrip("_")
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_setting_is_declared_twice():
    """The first of `Settings`' bases would replace the other's default in silence."""
    names = Counter(name for base in Settings.__bases__ for name in base.__annotations__)
    assert [name for name, count in names.items() if count > 1] == []
