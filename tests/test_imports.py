"""No two modules import each other, even for annotations. `make lint` orders the packages."""

import ast
import graphlib

from tests.processes import ROOT


def test_no_imports_form_a_circle():
    imports = {}
    for file in (ROOT / "autoshard").rglob("*.py"):
        if file.name != "__init__.py":
            nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
            imports[".".join(file.relative_to(ROOT).with_suffix("").parts)] = {
                name
                for node in nodes
                if isinstance(node, ast.ImportFrom)
                for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
            }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("autoshard.ir.graph") < order.index("autoshard.api")
