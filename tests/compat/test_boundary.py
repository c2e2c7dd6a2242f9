"""Only `autoshard/compat` uses what JAX, Flax and Orbax keep private."""

import ast
import re
from pathlib import Path

import pytest

import autoshard

PACKAGE = Path(autoshard.__file__).parent
PRIVATE_IMPORT = re.compile(r"(jaxlib|orbax)\b|(jax|flax|optax)(\.\w+)*\._|flax\.nnx\.\w+lib\b")
PRIVATE_NAME = re.compile(
    r"_src|_pytree__\w+|_object__\w+|_graph_node_\w+|_is_setup|_raw_value|_var_metadata"
    r"|_trace_state|_jit_info|graphlib|pytreelib|variablelib|PytreeState|to_lojax"
)


def private_uses(source):
    """Private imports, and private names as attributes or as strings for `getattr`."""
    tree, found = ast.parse(source), []
    may_name_one = PRIVATE_NAME.search(source) or re.search(r"^ +(from|import) ", source, re.M)
    # Walking every file's whole tree would take seconds.
    for node in ast.walk(tree) if may_name_one else tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found += filter(PRIVATE_IMPORT.match, (module + alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute) and PRIVATE_NAME.fullmatch(node.attr):
            found.append(node.attr)
        elif isinstance(node, ast.Constant) and PRIVATE_NAME.fullmatch(str(node.value)):
            found.append(node.value)
    return found


def test_no_private_use_stands_outside_compat():
    files = [file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE / "compat"]
    uses = {str(file): private_uses(file.read_text(encoding="utf-8")) for file in files}
    assert len(uses) > 100
    assert not {file: found for file, found in uses.items() if found}


@pytest.mark.parametrize(
    "source",
    [
        "from jax._src import core",
        "from jax import _src",
        "import orbax.checkpoint as ocp",
        "from flax.nnx import graphlib",
        "jax._src.core.Tracer",
        "nnx.graphlib.flatten(model)",
        "module._pytree__state",
        "setattr(variable, '_raw_value', 0)",
    ],
)
def test_a_private_use_is_noticed(source):
    assert private_uses(source)
