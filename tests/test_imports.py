"""No files of the package import each other in a circle, even in a function or for annotations alone."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "gemmsmith"


def import_graph(package):
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {member if member in files else node.module for member in members}
    return graph


def test_no_files_import_each_other_in_a_circle():
    TopologicalSorter(import_graph(PACKAGE)).prepare()


@pytest.mark.parametrize(
    "back", ["import p.a", "def f():\n    from p import a", "if TYPE_CHECKING:\n    from p.a import A"]
)
def test_every_kind_of_import_counts(back, tmp_path):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p.b import B")
    (package / "b.py").write_text(back)
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(package)).prepare()
