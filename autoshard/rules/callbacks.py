"""Host callbacks run once a step, on the mesh's first device, and see whole arrays."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback

from autoshard import compat
from autoshard.ir.graph import Op
from autoshard.ir.time_axis import TIME
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, over_leading

_DEBUGGING = ("debug_print", "debug_callback")
CALLBACKS = (*_DEBUGGING, "pure_callback", "io_callback")


def is_ordered(op: Op) -> bool:
    """Whether it is, or holds, an effect that must keep its place among others."""
    if op.regions:
        return any(is_ordered(inner) for region in op.regions for inner in region.ops)
    return bool(op.params.get("ordered")) or compat.is_ordered_effect(op.params.get("effect"))


def call_host(op: Op, *args: Any) -> Any:
    """Binds a callback. JAX orders io_callbacks on a mesh, but refuses ordered debug ones."""
    primitive, params = op.primitive, dict(op.params)
    assert primitive is not None
    if "sharding" in params:
        params["sharding"] = None
    if op.name not in _DEBUGGING or not is_ordered(op):
        return primitive.bind(*args, **params)

    def on_host(*arrays: Any) -> None:
        primitive.impl(*arrays, **params)

    io_callback(on_host, None, *args, ordered=True)
    return []


def _on_first_device(view: LocalView, *args: Any) -> Any:
    """The other devices give zeros, so that a sum hands the result to all of them."""
    return lax.cond(
        lax.axis_index(tuple(axis for axis in view.sizes if axis != TIME)) == 0,
        lambda: jax.tree.leaves(call_host(view.op, *args)),
        lambda: [jnp.zeros(value.shape, value.dtype) for value in view.op.outputs],
    )


@rule_for(*CALLBACKS, "rng_uniform")
def _callback(op: Op) -> Rule:
    """`lax.rng_uniform` has no key, so each device would draw numbers of its own."""
    return over_leading(op, 0, local=_on_first_device, runs_once=True)
