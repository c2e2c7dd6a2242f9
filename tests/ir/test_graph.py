import numpy as np
import pytest

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import covers
from autoshard.ir.printer import format_graph
from autoshard.ir.rewriting import without_dead_ops
from autoshard.ir.verifier import verify


def vector():
    return Value((4,), np.dtype("float32"))


def test_dead_operations_go_and_effects_stay():
    x, y = vector(), vector()
    ops = Op("sin", (x,), (y,)), Op("cos", (x,), (vector(),)), Op("print", (x,), (), effectful=True)
    assert format_graph(without_dead_ops(Graph((x,), ops, (y,)))).splitlines() == [
        "graph(%0: float32[4]):",
        "  %1: float32[4] = sin(%0)",
        "  _ = print(%0)",
        "  return %1",
    ]


def test_the_verifier_finds_undefined_and_redefined_values():
    x, y = vector(), vector()
    with pytest.raises(AssertionError, match="not defined"):
        verify(Graph((x,), (Op("scan", (), (y,), regions=(Graph((), (), (x,)),)),), (y,)))
    with pytest.raises(AssertionError, match="second time"):
        verify(Graph((x,), (Op("sin", (x,), (x,)),), ()))


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("fc", "fc.kernel", True),
        ("fc", "fc2.kernel", False),
        ("blocks.*.up", "blocks.10.up.bias", True),
        ("*.up", "blocks.10.up.bias", False),
        ("**.up", "up.bias", True),
        ("blocks.**.bias", "blocks.1.mlp.up.bias", True),
        ("a+b", "aab", False),
    ],
)
def test_patterns(pattern, path, expected):
    assert covers(pattern, path) == expected
