"""What each step of an index's arithmetic proves about the row that it names."""

import dataclasses
import enum
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from autoshard.ir.graph import Op, OwnRow, Value
from autoshard.ir.placement import Axes
from autoshard.rules.manual import EDGES, ENTER, LEAVE


class Special(enum.Enum):
    NEVER = enum.auto()  # A test that is false everywhere.
    UNDEFINED = enum.auto()  # What a branch gives for another's residuals. Anything holds of it.


@dataclasses.dataclass(frozen=True)
class _OfShards:
    """Holds for each shard of an array that left a shard_map split as `dims`."""

    fact: "Fact"
    dims: tuple[Axes, ...]


@dataclasses.dataclass(frozen=True)
class OfRows:
    """Holds for each row of what a scan has stacked."""

    fact: "Fact"


@dataclasses.dataclass(frozen=True)
class Number:
    """Every element is this integer."""

    value: int


@dataclasses.dataclass(frozen=True)
class _InBlock:
    """At position `i` of dimension `dim`, the index divided by `width` is `i`."""

    dim: int
    width: int


@dataclasses.dataclass(frozen=True)
class _OwnOr:
    """Each element is as `own` says, or else is `other`, which may lie out of range."""

    own: OwnRow
    other: int


@dataclasses.dataclass(frozen=True)
class _Term:
    """A step of `x // n`, which corrects its quotient if the signs differ and there is a remainder.

    For a count `x` and a positive `n` the first means that `x` is 0, and the second that it isn't.
    """

    step: Literal["sign", "is zero", "remainder", "is not zero"]
    count: Value


Component = OwnRow | _OwnOr | None
Fact = OwnRow | _OwnOr | _InBlock | Number | _Term | list[Component] | Special | _OfShards | OfRows
"""Of an index, or a step towards one; of each component along an index vector's last dimension; of
a false test; or of a residual on its way to the backward pass.
"""


def _can_hold(dtype: np.dtype, number: int) -> bool:
    if not jnp.issubdtype(dtype, jnp.integer):
        return False
    return jnp.iinfo(dtype).min <= number <= jnp.iinfo(dtype).max


def _can_count_to(dtype: np.dtype, length: int) -> bool:
    return _can_hold(dtype, max(length - 1, 0))


def _components(value: Value, fact: Fact | None) -> list[Component]:
    if isinstance(fact, list):
        return fact
    own = fact.own if isinstance(fact, _OwnOr) else fact
    is_row = isinstance(own, OwnRow) and own.dim < len(value.shape) - 1
    return [fact if is_row and isinstance(fact, OwnRow | _OwnOr) else None] * value.shape[-1]


def own_rows_of(op: Op, fact: Fact) -> tuple[OwnRow | None, ...]:
    """What holds of each component of a gather's or scatter's indices."""
    targets, found = op.params["dimension_numbers"][2], []
    drops = op.params["mode"] == GatherScatterMode.FILL_OR_DROP
    for dim, component in zip(targets, _components(op.inputs[1], fact), strict=True):
        if isinstance(component, _OwnOr):
            is_dropped = drops and not 0 <= component.other < op.inputs[0].shape[dim]
            found.append(component.own if is_dropped else None)
        else:
            found.append(component)
    return tuple(found)


def _reshaped(own: OwnRow, before: Value, after: Value) -> OwnRow | _InBlock | None:
    """Follows the dimension into a longer one, or into the major part of several."""
    rows, length = math.prod(before.shape[: own.dim]), before.shape[own.dim]
    for dim, new_length in enumerate(after.shape):
        if min(length, new_length) == 1 or math.prod(after.shape[:dim]) != rows:
            continue
        if new_length % length == 0:
            return OwnRow(dim, own.repeats * new_length // length)
        minor, left_over = divmod(length, new_length)
        if not left_over and own.repeats % minor == 0:
            return OwnRow(dim, own.repeats // minor)
        if not left_over and minor % own.repeats == 0:
            return _InBlock(dim, minor // own.repeats)
    return None


def _of_constant(array: np.ndarray) -> OwnRow | None:
    for dim, length in enumerate(array.shape):
        rows = np.moveaxis(array, dim, 0).reshape(length, -1)
        repeats = np.count_nonzero(rows[:, 0] == 0)
        if length > 1 and repeats and (rows == np.arange(length)[:, None] // repeats).all():
            return OwnRow(dim, int(repeats))
    return None


def _infer_arithmetic(op: Op, known: list[Fact | None]) -> Fact | None:
    """The facts of `//` and `where`."""
    match op.name, *known:
        case "convert_element_type" | "broadcast_in_dim" | "reshape", Number(value) as number:
            return number if _can_hold(op.outputs[0].dtype, value) else None
        case "sign", Number(value):
            return Number(int(np.sign(value)))
        case "div", OwnRow(dim, repeats), Number(divisor) if divisor > 0:
            return OwnRow(dim, repeats * divisor)
        case "div", _InBlock(dim, width), Number(divisor) if divisor > 0 and divisor % width == 0:
            return OwnRow(dim, divisor // width)
        case "sign", OwnRow() | _InBlock():
            return _Term("sign", op.inputs[0])
        case "rem", OwnRow() | _InBlock(), Number(divisor) if divisor > 0:
            return _Term("remainder", op.inputs[0])
        case "ne", _Term("sign", count), Number(1):
            return _Term("is zero", count)
        case "ne", _Term("remainder", count), Number(0):
            return _Term("is not zero", count)
        case "and", _Term("is zero", count), _Term("is not zero", other) if count is other:
            return Special.NEVER
        case "lt", OwnRow(), Number(bound) if bound <= 0:
            return Special.NEVER  # jax.numpy tests every index for wrapping around.
        case "lt", _OwnOr(_, other), Number(bound) if bound <= min(other, 0):
            return Special.NEVER
        case "select_n", Special.NEVER, _, _:
            return known[1]
        case ("select_n", _, OwnRow() as own, Number(other)) | (
            "select_n",
            _,
            Number(other),
            OwnRow() as own,
        ):
            return _OwnOr(own, other)
    return None


def infer(op: Op, known: list[Fact | None]) -> Fact | None:
    """What holds of an operation's first result, given what is `known` of its operands."""
    result, first = op.outputs[0], known[0] if known else None
    match op.name, first:
        case "empty2" | "empty", _:
            return Special.UNDEFINED
        case "broadcast_in_dim", Special.UNDEFINED:
            return first
        case "iota", _:
            dim = op.params["dimension"]
            return OwnRow(dim) if _can_count_to(result.dtype, result.shape[dim]) else None
        case "constant", _ if result.size and jnp.issubdtype(result.dtype, jnp.integer):
            return _of_constant(op.params["array"])
        case "constant", _ if result.dtype == bool and not op.params["array"].any():
            return Special.NEVER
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
        case "broadcast_in_dim" | "convert_element_type" | "reshape", _OwnOr(own, other):
            moved, is_kept = infer(op, [own]), _can_hold(result.dtype, other)
            return _OwnOr(moved, other) if isinstance(moved, OwnRow) and is_kept else None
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
    # An operand of length 1 would be spread over the result, and no longer count its rows.
    is_spread = op.name == "div" and op.inputs[0].shape != result.shape
    return None if is_spread else _infer_arithmetic(op, known)
