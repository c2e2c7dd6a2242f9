"""Repeats a fused kernel's key-value heads, and pads their groups of query heads to suit."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.graph import Op, Value
from autoshard.ir.placement import padded
from autoshard.rules.attention import FORWARD, heads_dim

_STATISTICS, _COTANGENT = 10, 12


def _by_group(function: Callable[[Any, int], Any], op: Op, groups: int, x: Any) -> Any:
    """Applies `function(x, dim)` along the heads of each of so many groups."""
    dim = heads_dim(op, x.ndim)
    changed = function(x.reshape(*x.shape[:dim], groups, -1, *x.shape[dim + 1 :]), dim + 1)
    return changed.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])


def _widened(size: int, is_cotangent: bool, x: Any, dim: int) -> Any:
    spare = jnp.repeat(lax.slice_in_dim(x, 0, 1, axis=dim), size - x.shape[dim], dim)
    return jnp.concatenate([x, jnp.zeros_like(spare) if is_cotangent else spare], dim)


def with_more_heads(op: Op, copies: int, same: dict[Value, Value]) -> list[Op]:
    """The kernel with `copies` of each key-value head. `same` gets what stands for its results.

    A spare query head is a copy of another whose result has no gradient, so it adds nothing.
    """
    dim, inputs, outputs = heads_dim(op), list(op.inputs), list(op.outputs)
    kv_heads = inputs[1].shape[dim]
    group = inputs[0].shape[dim] // kv_heads
    size, before, after = padded(group, copies), list[Op](), list[Op]()

    def call(ops: list[Op], function: Callable[[Any, int], Any], value: Value) -> Value:
        by_group = functools.partial(_by_group, function, op, kv_heads)
        new, (result,) = traced_ops(by_group, [value], op.origin)
        ops += new
        return result

    def finish(index: int, heads: int, function: Callable[[Any, int], Any]) -> None:
        shape = list(op.outputs[index].shape)
        shape[heads_dim(op, len(shape))] = kv_heads * heads
        outputs[index] = op.outputs[index].like(tuple(shape))
        same[op.outputs[index]] = call(after, function, outputs[index])

    for index in (1, 2):
        inputs[index] = call(before, lambda x, dim: jnp.repeat(x, copies, dim), inputs[index])
        if op.name != FORWARD:
            finish(index, copies, jnp.sum)
    if size > group:
        # After the queries come a backward kernel's statistics, result and cotangent.
        for index in (0, *range(_STATISTICS, len(inputs))):
            widen = functools.partial(_widened, size, index == _COTANGENT)
            inputs[index] = call(before, widen, inputs[index])
        for index in range(len(outputs) if op.name == FORWARD else 1):
            finish(index, size, lambda x, dim: jnp.split(x, [group], dim)[0])
    return [*before, op.rewired(tuple(inputs), tuple(outputs)), *after]
