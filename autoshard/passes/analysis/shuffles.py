"""Finds where a step rearranges the rows of its batch before any weight touches them.

`x[permutation]` and `jnp.roll(x, 1, 0)` need all rows at once, so propagation loses the batch
there. What they give is the batch that the model sees, and is split again.
"""

from collections.abc import Iterable, Mapping

from autoshard.ir.graph import Value
from autoshard.passes.analysis.dependence import descendants
from autoshard.passes.analysis.flow import Flow, Node

_MOVING_ROWS = ("gather", "concatenate", "pad", "dynamic_slice")


def shuffled_batches(
    flow: Flow, batch: Mapping[Node, int], model: Iterable[Value]
) -> dict[Value, int]:
    """The values that may be such a batch, in program order, each with its rows' dimension."""
    data = {node.outputs[0]: dim for node, dim in batch.items()}
    kinds_of_rows = sorted({(len(x.shape), dim, x.shape[dim]) for x, dim in data.items()})
    from_data_alone = descendants(flow.body, data) - descendants(flow.body, model)
    found: dict[Value, int] = {}
    for node in flow.body:
        if node.name in _MOVING_ROWS and not node.in_region and node.outputs[0] in from_data_alone:
            value = node.outputs[0]
            for rank, dim, rows in kinds_of_rows:
                if len(value.shape) == rank and value.shape[dim] == rows:
                    found.setdefault(value, dim)
        elif node.op and node.op.params.get("gives_rows"):
            found[node.outputs[0]] = node.op.params["dim"]
    return found
