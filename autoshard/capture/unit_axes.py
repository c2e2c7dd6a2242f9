"""Collectives over an axis of one device: a name left from `pmap`, or one that the mesh lacks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoshard import compat
from autoshard.ir.collectives import OWN_COLLECTIVES
from autoshard.ir.origin import Origin, Phase

_COUNTING = {
    "psum": "psum",
    "psum_invariant": "psum",
    "axis_index": "axis_index",
    "all_gather": "all_gather",
    "all_gather_invariant": "all_gather",
    "all_to_all": "all_to_all",
    "ppermute": "ppermute",
    "reduce_scatter": "psum_scatter",
}
"""The collectives whose results depend on the number of devices, with their public names."""
COLLECTIVES = frozenset({*OWN_COLLECTIVES, "axis_index"})


def without_axes(params: Mapping[str, Any], axes: Collection[str]) -> tuple[dict[str, Any], bool]:
    """A collective's parameters without `axes`, and whether it has any axis left."""
    key = "axes" if "axes" in params else "axis_name"
    named = params[key] if isinstance(params[key], tuple) else (params[key],)
    left = tuple(axis for axis in named if axis not in axes)
    return {**params, key: params[key] if left == named else left}, bool(left)


def on_one_device(name: str, params: Mapping[str, Any]) -> Callable[..., Any]:
    """What the collective comes to when its group is one device."""
    if name == "axis_index":
        return lambda: jnp.int32(0)
    if name.startswith("all_gather") and not params["tiled"]:
        return lambda x: jnp.expand_dims(x, params["all_gather_dimension"])
    if name == "reduce_scatter" and not params["tiled"]:
        return lambda x: jnp.squeeze(x, params["scatter_dimension"])
    if name == "ppermute" and not params["perm"]:
        return jnp.zeros_like
    return lambda *operands: operands


def warning(name: str, origin: Origin) -> str | None:
    """A note for the plan, unless the collective gave the same on any number of devices."""
    is_mean = compat.was_called(jax.lax.pmean, origin.traceback)
    if name not in _COUNTING or is_mean or origin.phase is Phase.BACKWARD:
        return None
    return (
        f"{_COUNTING[name]} at {origin.source} now spans one device, which has the whole batch. "
        "Under pmap its result depended on the number of devices"
    )


def with_axes_bound(function: Callable[..., Any], axes: Sequence[str]) -> Callable[..., Any]:
    """`function`, with each of `axes` bound with size 1."""
    if not axes:
        return function
    mapped = jax.vmap(
        with_axes_bound(function, axes[1:]), in_axes=None, axis_name=axes[0], axis_size=1
    )
    return lambda *args: jax.tree.map(lambda x: x[0], mapped(*args))
