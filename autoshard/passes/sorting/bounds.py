"""The least and greatest element that an array of integers or booleans can hold."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from autoshard.ir.graph import Op
from autoshard.ir.operations import CAST, VIEWS

Bounds = tuple[int, int]

_KEEP_ELEMENTS = VIEWS | {CAST, "split", "unstack", "rev", "tile", "dynamic_slice"}
_KEEP_ELEMENTS |= {"reduce_max", "reduce_min"}
_MONOTONE = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "max": max, "min": min}
"""Their extremes lie at those of their operands."""
_COMPARISONS = {"lt": int.__lt__, "le": int.__le__, "gt": int.__gt__, "ge": int.__ge__}


def of_dtype(dtype: Any) -> Bounds | None:
    """None unless it holds integers or booleans."""
    if dtype == np.bool_:
        return 0, 1
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def contains(outer: Bounds | None, inner: Bounds | None) -> bool:
    return bool(outer and inner and outer[0] <= inner[0] and inner[1] <= outer[1])


def _spanning(parts: Sequence[Bounds]) -> Bounds:
    return min(low for low, _ in parts), max(high for _, high in parts)


def _of_gather(op: Op, operand: Bounds, indices: Bounds) -> Bounds | None:
    shape, extents = op.inputs[0].shape, op.params["slice_sizes"]
    targets = op.params["dimension_numbers"].start_index_map
    is_inside = all(contains((0, shape[dim] - extents[dim]), indices) for dim in targets)
    return operand if is_inside or op.params["mode"] != GatherScatterMode.FILL_OR_DROP else None


def _of_integers(op: Op, known: Sequence[Bounds]) -> Bounds | None:
    if function := (_MONOTONE | _COMPARISONS).get(op.name):
        corners = [int(function(a, b)) for a, b in itertools.product(*known)]  # type: ignore[operator]
        return min(corners), max(corners)
    (low, high), (least, most) = known[0], known[-1]
    match op.name:
        case "eq" | "ne" if high < least or most < low:
            return (int(op.name == "ne"),) * 2
        case "eq" | "ne" if low == high == least == most:
            return (int(op.name == "eq"),) * 2
        case "and" if low >= 0 and least >= 0:
            return 0, min(high, most)
        case "div" if low >= 0 and least > 0:
            return low // most, high // least
        case "rem" if low >= 0 and least > 0:
            return 0, most - 1
        case "clamp" if high <= least:
            return low, most
        case "select_n":
            return _spanning(known[1:])
        case "concatenate" | "stack":
            return _spanning(known)
        case "gather":
            return _of_gather(op, *known)
    return known[0] if op.name in _KEEP_ELEMENTS else None


def _unchecked(op: Op, result: int, known: Sequence[Bounds | None]) -> Bounds | None:
    match op.name:
        case "iota":
            return 0, op.outputs[0].shape[op.params["dimension"]] - 1
        case "argmax" | "argmin":
            return 0, op.inputs[0].shape[op.params["axes"][0]] - 1
        case "top_k":
            return (0, op.inputs[0].shape[op.params["axis"]] - 1) if result else known[0]
        case "approx_top_k" if result:
            return 0, op.inputs[0].shape[op.params["reduction_dimension"]] - 1
        case "sort":
            return known[result]
        case "constant" if op.outputs[0].size:
            return int(op.params["array"].min()), int(op.params["array"].max())
    integers = [bounds for bounds in known if bounds is not None]
    return _of_integers(op, integers) if integers and len(integers) == len(known) else None


def infer(op: Op, result: int, known: Sequence[Bounds | None]) -> Bounds | None:
    """The bounds of one result, given the operands'. What may overflow can be anything."""
    if (widest := of_dtype(op.outputs[result].dtype)) is None:
        return None
    found = _unchecked(op, result, known)
    return found if contains(widest, found) else widest
