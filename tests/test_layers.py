"""The folders are layers, and imports point down."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kvexp"
LAYERS = [
    {"__init__", "__main__", "api"},
    {"cli"},
    {"runner"},
    {"fitting"},
    {"library"},
    {"presses"},
    {"engine"},
    {"models"},
    {"results"},
    {"data"},
    {"presets"},
    {"config", "sources", "environment"},
    {"errors"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported(path):
    """Every dotted name that a file imports, also inside functions and for type checking alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    return [(path.relative_to(PACKAGE).as_posix(), name) for path in PACKAGE.rglob("*.py") for name in imported(path)]


def test_imports_point_down(imports):
    own = [(file, name) for file, name in imports if name.startswith("kvexp.") and name != "kvexp.__version__"]
    assert len(own) > 100
    assert not [
        (file, name) for file, name in own if DEPTH[name.split(".")[1]] < DEPTH[file.split("/")[0].removesuffix(".py")]
    ]


@pytest.mark.parametrize(
    ("library", "home"),
    [("hydra", "cli/"), ("mlflow", "results/mlflow/"), ("ray", "runner/ray_")],
)
def test_one_part_knows_each_framework(imports, library, home):
    files = {file for file, name in imports if name.split(".")[0] == library}
    assert files and not {file for file in files if not file.startswith(home)}


def test_private_modules_of_a_library_are_imported_in_one_file_and_mock_in_none(imports):
    files = {}
    for file, name in imports:
        library, *inner = name.split(".")
        if library != "kvexp" and any(part.startswith("_") and not part.endswith("__") for part in inner):
            files.setdefault(library, set()).add(file)
    assert files["ray"] == {"runner/ray_session.py"} and "hydra" not in files
    assert not {library: found for library, found in files.items() if len(found) > 1}
    assert not [file for file, name in imports if name.startswith("unittest")]


def test_the_library_imports_without_the_runners_frameworks():
    files = [path for part in ("library", "presses", "engine", "models") for path in (PACKAGE / part).rglob("*.py")]
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in files]
    script = f"import sys, {', '.join(name.removesuffix('.__init__') for name in modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True).split()
    assert "kvexp.presses.catalog" in loaded and not {"hydra", "mlflow", "datasets", "ray"} & set(loaded)
