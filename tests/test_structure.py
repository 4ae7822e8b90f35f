"""Rules of the code's layout that import-linter cannot see."""

import ast
from graphlib import TopologicalSorter

import grimp

from tests.support.processes import REPO

LEDGER = REPO / "collector/fleet_collector/ledger"
SQL_ATTRIBUTES = {"db", "execute", "executemany", "executescript"}


def nodes(*folders):
    for path in (path for folder in folders for path in (REPO / folder).rglob("*.py")):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_only_the_ledger_touches_a_database():
    found = [
        f"{path.relative_to(REPO)}:{node.lineno}"
        for path, node in nodes("collector", "cli")
        if isinstance(node, ast.Attribute) and node.attr in SQL_ATTRIBUTES
        if not path.is_relative_to(LEDGER)
    ]
    assert found == []


def test_no_modules_import_each_other_in_a_cycle():
    packages = [path.parent.name for path in REPO.glob("*/fleet*/__init__.py")]
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "fleet_collector.daemon" in TopologicalSorter(imports).static_order()  # or CycleError
