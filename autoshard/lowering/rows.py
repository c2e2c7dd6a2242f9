"""Routed products, and the exchange of sorted rows, as JAX calls."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autoshard.compat.binding import bind
from autoshard.ir.graph import Op
from autoshard.ir.grouped import Grouped, count_groups, grouped_kind
from autoshard.ir.placement import Axes
from autoshard.lowering.moves import as_plain_bits
from autoshard.passes.partition.routing import keep_first, sort_by_slot, take_rows


class _Ends(NamedTuple):
    """For each sender, receiver and slot: how many rows there are, and where at either end."""

    sizes: Any
    sent_from: Any
    landing: Any


def _starts(sizes: Any) -> Any:
    """Where each piece of a matrix begins, if they are laid out in row-major order."""
    flat = sizes.reshape(len(sizes), -1)
    return (jnp.cumsum(flat, 1, dtype=jnp.int32) - flat).reshape(sizes.shape)


def _ends(counts: Any, returns: bool) -> _Ends:
    """A receiver holds the rows slot by slot, and within a slot sender by sender."""
    arrived = _starts(counts.transpose(1, 2, 0)).transpose(2, 0, 1)
    if returns:
        return _Ends(*(table.swapaxes(0, 1) for table in (counts, arrived, _starts(counts))))
    return _Ends(counts, _starts(counts), arrived)


def _ragged(x: Any, ends: _Ends, rows: int, axes: Axes) -> Any:
    me = lax.axis_index(axes)
    sizes, sent_from, landing = (table[me].ravel() for table in ends)
    room, received = jnp.zeros((rows, *x.shape[1:]), x.dtype), ends.sizes[:, me].ravel()
    return lax.ragged_all_to_all(x, room, sent_from, sizes, landing, received, axis_name=axes)


def _rows_of_blocks(starts: Any, sizes: Any, length: int, beyond: int) -> Any:
    """For each device's block, the row at each position. It holds that device's slots in turn."""
    ends, positions = jnp.cumsum(sizes, 1, dtype=jnp.int32), jnp.arange(length, dtype=jnp.int32)
    slots = (positions[:, None] >= ends[:, None, :-1]).sum(-1, dtype=jnp.int32)
    rows = positions + jnp.take_along_axis(starts - ends + sizes, slots, 1)
    return jnp.where(positions < ends[:, -1:], rows, beyond).ravel()


def _in_blocks(x: Any, ends: _Ends, rows: int, axes: Axes) -> Any:
    """Each pair of devices exchanges a block that could hold all rows of one."""
    me, length = lax.axis_index(axes), min(rows, len(x))
    packed = _rows_of_blocks(ends.sent_from[me], ends.sizes[me], length, 0)
    blocks = lax.all_to_all(jnp.take(x, packed, 0, mode="clip"), axes, 0, 0, tiled=True)
    targets = _rows_of_blocks(ends.landing[:, me], ends.sizes[:, me], length, rows)
    positions = jnp.arange(len(blocks), dtype=jnp.int32)
    sources = jnp.zeros(rows, jnp.int32).at[targets].set(positions, mode="drop")
    return jnp.take(blocks, sources, 0, mode="clip")


def exchange_rows(op: Op, x: Any, counts: Any, platform: str) -> Any:
    """Sends sorted rows to the devices that have their groups, or back. Spare rows are anything."""
    dim, ends = op.params["dim"], _ends(counts, op.params["returns"])
    # XLA:CPU has no ragged_all_to_all.
    send = _in_blocks if platform == "cpu" else _ragged
    move = functools.partial(send, ends=ends, rows=op.outputs[0].shape[dim], axes=op.params["axes"])
    return jnp.moveaxis(as_plain_bits(move, jnp.moveaxis(x, dim, 0), platform), 0, dim)


def run_routed(op: Op, group_axes: Axes, x: Any, y: Any, groups: Any) -> Any:
    """One device's routed product by itself, where `group_axes` split the groups."""
    part = lax.axis_index(group_axes) if group_axes else 0
    each = count_groups(op) // (lax.axis_size(group_axes) if group_axes else 1)
    order, inverse, counts = sort_by_slot(groups, part, 0, each, 1)
    sizes, x = counts.ravel()[:-1], take_rows(x, order)
    if grouped_kind(op) is Grouped.SUM_OUTER:
        return bind(op.primitive, [x, take_rows(y, order), sizes], op.params)
    return take_rows(keep_first(bind(op.primitive, [x, y, sizes], op.params), sizes.sum()), inverse)
