"""A name says which module or class is meant."""

import ast
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "kcode_session_history"
# `rglob` does not follow the links through which the layers are installed.
FOLDERS = [PACKAGE, *(ROOT / it for it in ("domain", "application", "infrastructure"))]
MODULES = {path: path.read_text() for it in FOLDERS for path in it.rglob("*.py")}


def only_exports(path):
    defines = re.search(r"^(class|def) ", MODULES[path], re.M)
    return path.stem == "__init__" or (path.parent == PACKAGE and not defines)


def loosely(name):
    """Underscores, case and a plural do not tell two names apart."""
    return name.replace("_", "").lower().removesuffix("s")


def shared(named, key):
    places = defaultdict(list)
    for name, path in named:
        places[key(name)].append(f"{name} in {path.relative_to(ROOT)}")
    assert len(places) > 100
    return [found for found in places.values() if len(found) > 1]


def classes():
    nodes = ((node, path) for path, text in MODULES.items() for node in ast.walk(ast.parse(text)))
    return [(node.name, path) for node, path in nodes if isinstance(node, ast.ClassDef)]


def test_no_two_modules_share_a_name_or_nearly_so():
    assert shared(((path.stem, path) for path in MODULES if not only_exports(path)), loosely) == []


def test_no_two_classes_share_a_name():
    assert shared(classes(), str) == []


def test_no_two_classes_nearly_share_a_name():
    assert shared(classes(), loosely) == []
