"""Finds indices that only name their own row, as the first of `x[arange(B), i]` does.

Without this, such a gather would look as if any row might read any other.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from autoshard.ir.graph import Graph, Op, Value
from autoshard.rules.gather_scatter import OwnRow

_NEVER = "never"
Fact = OwnRow | list[OwnRow | None] | str
"""Of an index; of each component along an index vector's last dimension; or of a false test."""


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
            return _NEVER  # jax.numpy tests every index for wrapping around.
        case "select_n", str():
            return known[1]
        case "concatenate", _ if op.params["dimension"] == len(result.shape) - 1 and any(known):
            return [c for pair in zip(op.inputs, known, strict=True) for c in _components(*pair)]
        case "copy" | "constraint", _:
            return first
    return None


def track_indices(graph: Graph, given: dict[Value, Fact | None] | None = None) -> Graph:
    """Sets `facts` on gathers and scatters: an `OwnRow` or None for each index component."""
    facts = dict(given or {})
    ops = []
    for op in graph.ops:
        known = [facts.get(value) for value in op.inputs]
        if op.regions and op.name != "shard_map":
            passed = known[1:] if op.name == "cond" else known[: op.params["constants"]]
            regions = [
                track_indices(r, dict(zip(r.inputs, passed, strict=False))) for r in op.regions
            ]
            op = op.rewired(op.inputs, regions=tuple(regions))
        elif op.name == "optimization_barrier":
            facts.update(zip(op.outputs, known, strict=True))
        elif op.name == "gather" or op.name.startswith("scatter"):
            if known[1]:
                op = dataclasses.replace(op, facts=tuple(_components(op.inputs[1], known[1])))
        elif op.outputs and (any(known) or not known) and (fact := _infer(op, known)):
            facts[op.outputs[0]] = fact
        ops.append(op)
    return Graph(graph.inputs, tuple(ops), graph.outputs)
