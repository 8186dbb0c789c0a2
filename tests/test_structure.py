"""What import-linter cannot see."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

PACKAGE = Path(__file__).parents[1] / "broker"


def nodes(*folders):
    for path in (path for folder in folders for path in (PACKAGE / folder).rglob("*.py")):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("broker", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 200


def test_adapters_do_not_reach_the_store_through_the_host():
    reached = [
        f"{path.name}:{node.lineno}"
        for path, node in nodes("api", "mcp", "web", "cli")
        if isinstance(node, ast.Attribute) and node.attr in ("store", "_store", "database")
    ]
    assert reached == []


def test_only_the_transition_table_changes_a_status():
    setters = {
        str(path.relative_to(PACKAGE))
        for path, node in nodes("gate", "state", "admin", "people", "tools", "upstream")
        if isinstance(node, ast.Attribute) and node.attr == "status" and isinstance(node.ctx, ast.Store)
    }
    assert setters == {"state/operations.py"}


def test_each_private_part_of_a_library_is_imported_in_one_file():
    importers = {}
    for path, node in nodes("."):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if private := re.match(r"(?!broker\.).+?\._[^_.][^.]*|uvicorn\.[a-z_]+", name):
                    importers.setdefault(private[0], set()).add(str(path.relative_to(PACKAGE)))
    assert "mcp.client._probe" in importers
    assert {name: files for name, files in importers.items() if len(files) > 1} == {}
