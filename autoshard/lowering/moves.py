"""Collectives and slices as JAX calls, for arrays of any dtype."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoshard import compat
from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op
from autoshard.ir.placement import Axes, AxisSizes, group_size
from autoshard.ir.time_axis import TIME, microbatch_index


def as_plain_bits(move: Callable[[Any], Any], x: Any, platform: str) -> Any:
    """Keys travel as their words. XLA:CPU would widen narrow floats, so they travel as integers."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(move(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    if (
        platform == "cpu"
        and jnp.issubdtype(x.dtype, jnp.floating)
        and jnp.finfo(x.dtype).bits in (8, 16)
    ):
        bits = lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))
        return lax.bitcast_convert_type(move(bits), x.dtype)
    return move(x)


def _extreme(x: Any, axes: Axes, reduction: str) -> Any:
    """Floats are compared as integers of the same order, since pmax may lose a NaN."""
    reduce = lax.pmax if reduction == "max" else lax.pmin
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(x, axes)
    limits = np.iinfo(f"int{8 * x.dtype.itemsize}")

    def flip_negatives(bits: Any) -> Any:
        return jnp.where(bits < 0, bits ^ limits.dtype.type(limits.max), bits)

    ordered = flip_negatives(lax.bitcast_convert_type(x, limits.dtype))
    winning = limits.dtype.type(limits.max if reduction == "max" else limits.min)
    ordered = reduce(jnp.where(jnp.isnan(x), winning, ordered), axes)
    return lax.bitcast_convert_type(flip_negatives(ordered), x.dtype)


def _all_reduce(x: Any, axes: Axes, reduction: str) -> Any:
    if x.dtype == bool:
        return _extreme(x.astype(np.uint8), axes, "min" if reduction == "min" else "max").astype(
            bool
        )
    return lax.psum(x, axes) if reduction == "sum" else _extreme(x, axes, reduction)


def _reduce_scatter(x: Any, axes: Axes, dim: int) -> Any:
    counts = x.astype(np.min_scalar_type(lax.axis_size(axes))) if x.dtype == bool else x
    return lax.psum_scatter(counts, axes, scatter_dimension=dim, tiled=True).astype(x.dtype)


def _exchange_and_sum(x: Any, axes: Axes, dim: int) -> Any:
    """Sends as much as a reduce-scatter. Gloo's own is slower, and is reported to go wrong."""
    devices = lax.axis_size(axes)
    parts = x.reshape(*x.shape[:dim], devices, x.shape[dim] // devices, *x.shape[dim + 1 :])
    exchange = functools.partial(_all_to_all, axes=axes, dim=0, to_dim=0)
    terms = as_plain_bits(exchange, jnp.moveaxis(parts, dim, 0), "cpu")
    return terms.sum(0).astype(x.dtype)


def _keep_shard(x: Any, axes: Axes, dim: int) -> Any:
    length = x.shape[dim] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(
        x, lax.axis_index(axes) * length, length, dim, allow_negative_indices=False
    )


def _keep_on_first(x: Any, axes: Axes) -> Any:
    return lax.select(lax.axis_index(axes) == 0, x, jnp.zeros_like(x))


def _permute(x: Any, axes: Axes, before: tuple[Axes, ...], after: tuple[Axes, ...]) -> Any:
    """Pairs the devices that hold each tile with those that are to hold it."""
    sizes = {axis: lax.axis_size(axis) for axis in axes}

    def holders(dims: tuple[Axes, ...]) -> dict[tuple[int, ...], list[int]]:
        found = defaultdict(list)
        for device, position in enumerate(itertools.product(*map(range, sizes.values()))):
            at = dict(zip(axes, position, strict=True))
            tile = tuple(
                int(np.ravel_multi_index([at[a] for a in d], [sizes[a] for a in d]))
                for d in dims
                if d
            )
            found[tile].append(device)
        return found

    sources, targets = holders(before), holders(after)
    pairs = [pair for tile in sources for pair in zip(sources[tile], targets[tile], strict=True)]
    return lax.ppermute(x, axes, pairs)


def _send(x: Any, axes: Axes, pairs: Sequence[tuple[int, int]], sizes: AxisSizes) -> Any:
    """`pairs` number the devices along `axes`, but `ppermute` takes axes in the mesh's order."""
    ordered = tuple(axis for axis in sizes if axis in axes)
    numbers = np.arange(group_size(axes, sizes)).reshape([sizes[axis] for axis in ordered])
    number = numbers.transpose([ordered.index(axis) for axis in axes]).ravel().tolist()
    return lax.ppermute(x, ordered, [(number[source], number[target]) for source, target in pairs])


def _all_gather(x: Any, axes: Axes, dim: int) -> Any:
    return lax.all_gather(x, axes, axis=dim, tiled=True)


def _all_to_all(x: Any, axes: Axes, dim: int, to_dim: int) -> Any:
    return lax.all_to_all(x, axes, to_dim, dim, tiled=True)


_COMPUTING: dict[str, Callable[..., Any]] = {
    Move.ALL_REDUCE: _all_reduce,
    Move.REDUCE_SCATTER: _reduce_scatter,
    Move.KEEP_SHARD: _keep_shard,
    Move.KEEP_ON_FIRST: _keep_on_first,
}
_COPYING: dict[str, Callable[..., Any]] = {
    Move.ALL_GATHER: _all_gather,
    Move.ALL_TO_ALL: _all_to_all,
    Move.PERMUTE: _permute,
}


def run_move(op: Op, x: Any, platform: str, sizes: AxisSizes) -> Any:
    """Moves `x`, which is one of the operands."""
    x = jnp.asarray(x)
    if op.params["axes"] == (TIME,) and op.name == Move.KEEP_SHARD:
        dim = op.params["dim"]
        length = x.shape[dim] // sizes[TIME]
        return lax.dynamic_slice_in_dim(
            x, microbatch_index() * length, length, dim, allow_negative_indices=False
        )
    if op.params["axes"] == (TIME,) and op.name == Move.KEEP_ON_FIRST:
        return lax.select(microbatch_index() == 0, x, jnp.zeros_like(x))
    if op.name == Move.REDUCE_SCATTER and compat.uses_gloo(platform):
        return _exchange_and_sum(x, **op.params)
    if "pairs" in op.params:
        return as_plain_bits(functools.partial(_send, sizes=sizes, **op.params), x, platform)
    if op.name in _COMPUTING:
        return _COMPUTING[op.name](x, **op.params)
    return as_plain_bits(lambda bits: _COPYING[op.name](bits, **op.params), x, platform)
