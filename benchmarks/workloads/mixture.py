"""A dropless mixture's MLPs: for one device, and as an expert writes them for several."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array
Apply = Callable[[Array, Array], Array]


def _gated(rows: Array, counts: Array, gate: Array, up: Array, down: Array) -> Array:
    hidden = jax.nn.silu(lax.ragged_dot(rows, gate, counts)) * lax.ragged_dot(rows, up, counts)
    return lax.ragged_dot(hidden, down, counts)


def _sorted(x: Array, choices: Array, experts: int, apply: Apply) -> Array:
    """Calls `apply(rows, counts)` on a row for each choice, sorted by expert."""
    order, counts = jnp.argsort(choices.ravel()), jnp.bincount(choices.ravel(), length=experts)
    results = apply(x.reshape(-1, x.shape[-1])[order // choices.shape[-1]], counts)
    return results[jnp.argsort(order)].reshape(*choices.shape, -1)


def sorted_mlps(x: Array, choices: Array, *stacks: Array) -> Array:
    """The result of each chosen expert, from `x` (rows, tokens, dim) and the experts' weights."""
    return _sorted(x, choices, len(stacks[0]), lambda *given: _gated(*given, *stacks))


def ragged_exchange(x: Array, choices: Array, *stacks: Array) -> Array:
    """The same inside a shard_map over "ep", with one expert on each device."""
    devices, me = lax.axis_size("ep"), lax.axis_index("ep")

    def apply(rows: Array, counts: Array) -> Array:
        table = lax.all_gather(counts, "ep")  # By sender and receiver.
        leaving, landing = jnp.cumsum(table, 1) - table, jnp.cumsum(table, 0) - table
        room = jnp.zeros((devices * len(rows), rows.shape[1]), rows.dtype)
        there = leaving[me], table[me], landing[me], table[:, me]
        back = landing[:, me], table[:, me], leaving[:, me], table[me]
        arrived = lax.ragged_all_to_all(rows, room, *there, axis_name="ep")
        results = _gated(arrived, table[:, me].sum(keepdims=True), *stacks)
        return lax.ragged_all_to_all(results, jnp.zeros_like(rows), *back, axis_name="ep")

    return _sorted(x, choices, devices, apply)


def padded_exchange(x: Array, choices: Array, *stacks: Array) -> Array:
    """Likewise for CPUs: each device sends each other one a block that could hold all its rows."""
    devices = lax.axis_size("ep")

    def apply(rows: Array, counts: Array) -> Array:
        length, starts = len(rows), jnp.cumsum(counts) - counts
        positions = jnp.arange(length)
        blocks = rows.at[starts[:, None] + positions].get(mode="clip")
        arrived = lax.all_to_all(blocks, "ep", 0, 0).reshape(devices * length, -1)
        gate, up, down = (stack[0] for stack in stacks)
        results = (jax.nn.silu(arrived @ gate) * (arrived @ up)) @ down
        returned = lax.all_to_all(results.reshape(devices, length, -1), "ep", 0, 0)
        experts = jnp.repeat(jnp.arange(devices), counts, total_repeat_length=length)
        return returned[experts, positions - starts[experts]]

    return _sorted(x, choices, devices, apply)
