"""Opens the conds in an update, such as `optax.apply_if_finite`'s, into selects.

One cond over all the parameters would have to run on a single stage.
"""

from jax import lax

from autoshard.ir.graph import Graph, Op, Value, substitute, without_dead_ops
from autoshard.ir.origin import Phase


def _is_safe_to_run(op: Op) -> bool:
    """A branch that is not taken must still end, and leave no trace."""
    has_while = any(inner.name == "while" for region in op.regions for inner in region.walk())
    return not (has_while or op.effectful or op.params["platforms"])


def _opened(op: Op) -> list[Op]:
    ops, results = [], []
    for region in op.regions:
        body = substitute(region, dict(zip(region.inputs, op.inputs[1:], strict=True)))
        ops += [new for inner in body.ops for new in _opened_if_cond(inner)]
        results.append(body.outputs)
    for result, cases in zip(op.outputs, zip(*results, strict=True), strict=True):
        ops.append(Op("select_n", (op.inputs[0], *cases), (result,), {}, op.origin, lax.select_n_p))
    return ops


def _opened_if_cond(op: Op) -> list[Op]:
    return _opened(op) if op.name == "cond" and _is_safe_to_run(op) else [op]


def open_update_branches(graph: Graph) -> Graph:
    gradients: set[Value] = set()
    ops = []
    for op in graph.ops:
        follows_gradients = op.origin.phase is Phase.BACKWARD or not gradients.isdisjoint(op.inputs)
        if follows_gradients:
            gradients.update(op.outputs)
        ops += (
            _opened_if_cond(op) if follows_gradients and op.origin.phase is Phase.OUTSIDE else [op]
        )
    return without_dead_ops(Graph(graph.inputs, tuple(ops), graph.outputs))
