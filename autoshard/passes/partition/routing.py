"""Writes the sort of one device's rows by group, and their exchange with the experts' devices.

Each device has *slots*: one for each of its groups, and a last one for its own rows that are in no
group. Sorted by slot, the rows for each device lie together. Every device learns all the counts, so
it knows where each slot begins at both ends, and rows arrive sorted.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op, Purpose, Value
from autoshard.ir.grouped import RAGGED_DOT, Grouped, grouped_kind
from autoshard.ir.operations import Intrinsic
from autoshard.ir.placement import AxisSizes, group_size
from autoshard.passes.forms.masks import identity_of
from autoshard.passes.partition.writer import LocalWriter
from autoshard.passes.sharding.layout import Routing


def sort_by_slot(groups: Any, part: Any, device: Any, each: int, devices: int) -> list[Any]:
    """The order of the rows, its inverse, and the counts of shape (1, devices, each + 1).

    Args:
        part: Which part of all groups these devices have between them.
        device: This one's number among them.
        each: How many groups one device has.
    """
    groups = groups - part * each * devices
    is_here = (groups >= 0) & (groups < each * devices)
    slots = jnp.where(is_here, groups + groups // each, device * (each + 1) + each)
    rows = jnp.arange(len(groups), dtype=jnp.int32)
    _, order = lax.sort((slots, rows), num_keys=1)
    inverse = jnp.zeros_like(rows).at[order].set(rows, unique_indices=True)
    counts = jnp.zeros(devices * (each + 1), jnp.int32).at[slots].add(1)
    return [order, inverse, counts.reshape(1, devices, each + 1)]


def take_rows(x: Any, order: Any, dim: int = 0) -> Any:
    return jnp.take(x, order, dim, mode="clip", unique_indices=True)


def keep_first(x: Any, count: Any, dim: int = 0, reduction: str = "sum") -> Any:
    """`x` with the identity of `reduction` in all but its first `count` rows."""
    is_kept = lax.broadcasted_iota(jnp.int32, x.shape, dim) < count
    return jnp.where(is_kept, x, identity_of(reduction, x.dtype))


def _arriving(counts: Any, device: Any) -> list[Any]:
    """The sizes of a device's groups, and its number of rows."""
    own = lax.dynamic_index_in_dim(counts, device, 1, keepdims=False).sum(0, dtype=jnp.int32)
    return [own[:-1], own.sum(dtype=jnp.int32)]


class RowSorter:
    """Converts one device's arrays to and from one routing's order."""

    def __init__(self, out: LocalWriter, routing: Routing, groups: Value, sizes: AxisSizes) -> None:
        self._routing, self._rows = routing, groups.size
        self._devices = devices = group_size(routing.exchanged, sizes)
        each = routing.group_count // (devices * group_size(routing.apart, sizes))
        part, device = out.position(routing.apart), out.position(routing.exchanged)
        sort = functools.partial(sort_by_slot, each=each, devices=devices)
        self._order, self._inverse, counts = out.call(sort, groups, part, device)
        if routing.exchanged:
            shape, params = (devices, *counts.shape[1:]), {"axes": routing.exchanged, "dim": 0}
            counts = out.collective(Move.ALL_GATHER, [counts], shape, Purpose.COUNTS, **params)
        self._counts = counts
        self._sizes, self._filled = out.call(_arriving, counts, device)

    def _exchange(self, out: LocalWriter, x: Value, dim: int, returns: bool) -> Value:
        if not self._routing.exchanged:
            return x
        rows = self._rows if returns else self._rows * self._devices
        shape = (*x.shape[:dim], rows, *x.shape[dim + 1 :])
        purpose = Purpose.COMBINE if returns else Purpose.DISPATCH
        params = {"axes": self._routing.exchanged, "dim": dim, "returns": returns}
        return out.collective(Intrinsic.EXCHANGE_ROWS, [x, self._counts], shape, purpose, **params)

    def sort(self, out: LocalWriter, x: Value, dim: int) -> Value:
        (x,) = out.call(functools.partial(take_rows, dim=dim), x, self._order)
        return self._exchange(out, x, dim, returns=False)

    def unsort(self, out: LocalWriter, x: Value, dim: int) -> Value:
        x = self._exchange(out, x, dim, returns=True)
        return out.call(functools.partial(take_rows, dim=dim), x, self._inverse)[0]

    def without_spare_rows(self, out: LocalWriter, x: Value, dim: int, reduction: str) -> Value:
        """Puts an identity into the rows that no device has sent, which hold anything."""
        if not self._routing.exchanged:
            return x
        return out.call(
            functools.partial(keep_first, dim=dim, reduction=reduction), x, self._filled
        )[0]

    def multiply(self, out: LocalWriter, routed: Op) -> Value:
        """Writes a routed product of sorted operands as a ragged one."""
        inputs = (*routed.inputs[:2], self._sizes)
        ragged = dataclasses.replace(routed, name=RAGGED_DOT, inputs=inputs)
        (result,) = out.emit(ragged.marked(expected_rows=self._rows))
        if self._routing.apart and grouped_kind(routed) is not Grouped.SUM_OUTER:
            # The result is a partial sum, and a TPU leaves the rows of no group undefined.
            (result,) = out.call(lambda y, sizes: keep_first(y, sizes.sum()), result, self._sizes)
        return result
