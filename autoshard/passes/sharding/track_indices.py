"""Finds indices that only name their own row, as the first of `x[arange(B), i]` does.

Without this, such a gather would look as if any row might read any other.
"""

import dataclasses
import enum
import math

import jax.numpy as jnp
import numpy as np

from autoshard.ir.graph import Graph, Op, OwnRow, Value
from autoshard.ir.placement import Axes
from autoshard.rules.manual import EDGES, ENTER, LEAVE


class _Special(enum.Enum):
    NEVER = enum.auto()  # A test that is false everywhere.
    UNDEFINED = enum.auto()  # What a branch gives for another's residuals. Anything holds of it.


@dataclasses.dataclass(frozen=True)
class _OfShards:
    """Holds for each shard of an array that left a shard_map split as `dims`."""

    fact: "Fact"
    dims: tuple[Axes, ...]


@dataclasses.dataclass(frozen=True)
class _OfRows:
    """Holds for each row of what a scan has stacked."""

    fact: "Fact"


Fact = OwnRow | list[OwnRow | None] | _Special | _OfShards | _OfRows
"""Of an index; of each component along an index vector's last dimension; of a false test; or of a
residual on its way to the backward pass.
"""


def _can_count_to(dtype: np.dtype, length: int) -> bool:
    return jnp.issubdtype(dtype, jnp.integer) and length - 1 <= jnp.iinfo(dtype).max


def _components(value: Value, fact: Fact | None) -> list[OwnRow | None]:
    if isinstance(fact, list):
        return fact
    own = fact if isinstance(fact, OwnRow) and fact.dim < len(value.shape) - 1 else None
    return [own] * value.shape[-1]


def _reshaped(own: OwnRow, before: Value, after: Value) -> OwnRow | None:
    rows, length = math.prod(before.shape[: own.dim]), before.shape[own.dim]
    for dim, new_length in enumerate(after.shape):
        if length > 1 and math.prod(after.shape[:dim]) == rows and new_length % length == 0:
            return OwnRow(dim, own.repeats * new_length // length)
    return None


def _infer(op: Op, known: list[Fact | None]) -> Fact | None:
    result, first = op.outputs[0], known[0] if known else None
    match op.name, first:
        case "empty2" | "empty", _:
            return _Special.UNDEFINED
        case "broadcast_in_dim", _Special.UNDEFINED:
            return first
        case "iota", _:
            dim = op.params["dimension"]
            return OwnRow(dim) if _can_count_to(result.dtype, result.shape[dim]) else None
        case "constant", _ if len(result.shape) == 1 and _can_count_to(
            result.dtype, result.shape[0]
        ):
            return (
                OwnRow(0)
                if np.array_equal(op.params["array"], np.arange(result.shape[0]))
                else None
            )
        case "convert_element_type", OwnRow(dim):
            return first if _can_count_to(result.dtype, result.shape[dim]) else None
        case "broadcast_in_dim", OwnRow(dim, repeats):
            moved = op.params["broadcast_dimensions"][dim]
            return (
                OwnRow(moved, repeats) if result.shape[moved] == op.inputs[0].shape[dim] else None
            )
        case "reshape", OwnRow() as own if (
            op.params["dimensions"] is None and 0 not in result.shape
        ):
            return _reshaped(own, op.inputs[0], result)
        case "lt", OwnRow() if op.inputs[1].literal is not None and op.inputs[1].literal <= 0:
            return _Special.NEVER  # jax.numpy tests every index for wrapping around.
        case "select_n", _Special.NEVER:
            return known[1]
        case "concatenate", _ if op.params["dimension"] == len(result.shape) - 1 and any(known):
            return [c for pair in zip(op.inputs, known, strict=True) for c in _components(*pair)]
        case "copy" | "constraint", _:
            return first
        case name, _OfShards(fact, dims) if name == ENTER:
            return fact if dims == op.params["dims"] else None
        case name, _ if name in EDGES and first and not any(op.params["dims"]):
            return first
        case name, _ if name == LEAVE and first:
            return _OfShards(first, op.params["dims"])
    return None


def _track_regions(op: Op, facts: dict[Value, Fact | None]) -> Op:
    known = [facts.get(value) for value in op.inputs]
    if op.name == "cond":
        passed = known[1:]
    else:
        start, carried = op.params["constants"], op.params["carried"]
        rows = (f.fact if isinstance(f, _OfRows) else None for f in known[start + carried :])
        passed = [*known[:start], *[None] * carried, *rows]
    for region in op.regions:
        facts.update(zip(region.inputs, passed, strict=True))
    regions = tuple(_track(region, facts) for region in op.regions)
    for position, result in enumerate(op.outputs):
        if op.name == "cond":
            found = [
                f for r in regions if (f := facts.get(r.outputs[position])) != _Special.UNDEFINED
            ]
            facts[result] = found[0] if found and found.count(found[0]) == len(found) else None
        elif position >= carried and (fact := facts.get(regions[0].outputs[position])):
            facts[result] = _OfRows(fact)
    return op.rewired(op.inputs, regions=regions)


def _track(graph: Graph, facts: dict[Value, Fact | None]) -> Graph:
    ops = []
    for op in graph.ops:
        known = [facts.get(value) for value in op.inputs]
        if op.regions and op.name != "shard_map":
            op = _track_regions(op, facts)
        elif op.name == "optimization_barrier":
            facts.update(zip(op.outputs, known, strict=True))
        elif op.name == "gather" or op.name.startswith("scatter"):
            if known[1]:
                op = op.marked(own_rows=tuple(_components(op.inputs[1], known[1])))
        elif op.outputs and (any(known) or not known) and (fact := _infer(op, known)):
            facts[op.outputs[0]] = fact
        ops.append(op)
    return graph.with_ops(ops)


def track_indices(graph: Graph) -> Graph:
    """Marks the gathers and scatters whose indices stay in their own row.

    Input: the whole graph.
    Output: the same, with the attribute `own_rows`.
    Example: the gather of `x[arange(8), labels]` gets `own_rows=(OwnRow(dim=0), None)`.
    """
    return _track(graph, {})
