"""Writes fused attention over a split sequence, with keys and values going round the devices.

Under a causal mask, device `i` of `n` first trades its two half blocks for the early one numbered
`i` and the late one numbered `2n - 1 - i`. Of the four pairs that its queries then form with
another device's keys, the mask always leaves two, and those whole. So all devices do the same work.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoshard.compat.binding import bind
from autoshard.ir.graph import Graph, Op, Purpose, Value
from autoshard.ir.placement import AxisSizes, Placement, group_size
from autoshard.passes.partition.writer import LocalWriter
from autoshard.rules.attention import FORWARD, is_causal, sequence_dim

_UNUSED = slice(3, 10)
"""The operands for a bias, lengths, offsets and pages, which are empty in a ring."""

Values = Sequence[Value]


class _Kernels:
    """One device's arithmetic. Totals are float32, and `stage` counts the trips round the ring."""

    def __init__(self, op: Op) -> None:
        self._op, self._dim, self._is_causal = op, sequence_dim(op), is_causal(op)

    def _call(self, q: Any, k: Any, v: Any, *saved: Any, is_own: bool) -> list[Any]:
        params, mask = dict(self._op.params), self._op.params["mask_type"]
        params["mask_type"] = mask if is_own else type(mask).NO_MASK
        if self._op.name == FORWARD:
            params["is_training"] = True  # Only then does it give each query's statistic.
        unused = [jnp.zeros(value.shape, value.dtype) for value in self._op.inputs[_UNUSED]]
        results = bind(self._op.primitive, [q, k, v, *unused, *saved], params)
        return [result.astype(jnp.float32) for result in results]

    def _blocks(self, stage: Any, device: Any, length: int) -> Iterator[tuple[Any, Any]]:
        """Where the queries and keys of each pair of blocks begin."""
        if self._is_causal:
            yield length // 2, 0
            keys_are_earlier = stage <= device
            start = jnp.where(keys_are_earlier, 0, length // 2)
            yield start, start
        else:
            yield 0, 0

    def _block(self, x: Any, start: Any) -> Any:
        dim = sequence_dim(self._op, x.ndim)
        return lax.dynamic_slice_in_dim(x, start, x.shape[dim] // (1 + self._is_causal), dim)

    def _with_block(self, x: Any, block: Any, start: Any) -> Any:
        dim = sequence_dim(self._op, x.ndim)
        return lax.dynamic_update_slice_in_dim(x, block, start, dim)

    def _merged(self, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
        """The result and statistic of attention to the keys of both."""
        statistic, mixed = jnp.logaddexp(first[1], second[1]), 0
        for result, own in (first, second):
            share = jnp.moveaxis(jnp.exp(own - statistic), -1, self._dim)
            mixed += result * share[..., None]
        return [mixed, statistic]

    def with_own_keys(self, *operands: Any) -> list[Any]:
        return self._call(*operands, is_own=True)

    def forward(self, stage: Any, k: Any, v: Any, device: Any, q: Any, *totals: Any) -> list[Any]:
        for at, keys_at in self._blocks(stage, device, q.shape[self._dim]):
            blocks = self._block(q, at), self._block(k, keys_at), self._block(v, keys_at)
            before = [self._block(total, at) for total in totals]
            merged = self._merged(before, self._call(*blocks, is_own=False))
            totals = tuple(self._with_block(*pair, at) for pair in zip(totals, merged, strict=True))
        return list(totals)

    def backward(self, stage: Any, k: Any, v: Any, device: Any, q: Any, *rest: Any) -> list[Any]:
        """Given the statistics and result of all keys, the kernel gives a block's exact terms."""
        saved, totals = rest[:3], list(rest[3:])
        for at, keys_at in self._blocks(stage, device, q.shape[self._dim]):
            starts = at, keys_at, keys_at
            blocks = map(self._block, (q, k, v, *saved), (*starts, at, at, at))
            for index, term in enumerate(self._call(*blocks, is_own=False)):
                added = self._block(totals[index], starts[index]) + term
                totals[index] = self._with_block(totals[index], added, starts[index])
        return totals


class _Ring:
    def __init__(self, out: LocalWriter, op: Op, axes: tuple[str, ...], devices: int) -> None:
        self._out, self._op, self._axes, self._devices = out, op, axes, devices
        self._kernels, self._device = _Kernels(op), out.position(axes)

    def _pass_on(self, out: LocalWriter, values: Values) -> list[Value]:
        pairs = [(device, (device + 1) % self._devices) for device in range(self._devices)]
        return [out.permute(value, self._axes, pairs, Purpose.RING) for value in values]

    def _trade(self, x: Value, returns: bool) -> Value:
        """Exchanges consecutive half blocks for an early and a late one, or the other way round."""
        if not is_causal(self._op):
            return x
        out, last = self._out, 2 * self._devices - 1
        dim = sequence_dim(self._op, len(x.shape))

        def early_first(device: Any, even: Any, odd: Any) -> list[Any]:
            return [jnp.where(device % 2, odd, even), jnp.where(device % 2, even, odd)]

        halves = out.call(lambda whole: jnp.split(whole, 2, dim), x)
        if returns:
            halves = out.call(early_first, self._device, *halves)
        for parity, half in enumerate(halves):
            pairs = [(n // 2, min(n, last - n)) for n in range(parity, last + 1, 2)]
            pairs = [(b, a) for a, b in pairs] if returns else pairs
            halves[parity] = out.permute(half, self._axes, pairs, Purpose.ZIGZAG)
        if not returns:
            halves = out.call(early_first, self._device, *halves)
        return out.call(lambda *parts: jnp.concatenate(parts, dim), *halves)[0]

    def _visit(self, out: LocalWriter, fixed: Values, state: Values) -> list[Value]:
        """Adds the keys and values at hand to the totals, and returns those."""
        (stage, k, v), totals = state[:3], state[3:]
        if self._op.name == FORWARD:
            return out.call(self._kernels.forward, stage, k, v, *fixed, *totals)
        totals = [totals[0], *self._pass_on(out, totals[1:])]  # Gradients follow their keys.
        return out.call(self._kernels.backward, stage, k, v, *fixed, *totals)

    def _trip(self, out: LocalWriter, fixed: Values, state: Values) -> list[Value]:
        following = self._pass_on(out, state[1:3])  # They travel while the kernel runs.
        totals = self._visit(out, fixed, state)
        return [*out.call(lambda stage: stage + 1, state[0]), *following, *totals]

    def _repeat(self, fixed: Values, state: Values) -> Values:
        """Runs all trips but the last, which sends no keys on, as a scan."""
        if not (length := self._devices - 2):
            return state
        ops: list[Op] = []

        def emit(op: Op) -> Values:
            ops.append(op)
            return op.outputs

        inputs = tuple(value.like() for value in (*fixed, *state))
        origin, count = self._out.origin, len(fixed)
        results = self._trip(LocalWriter(emit, origin), inputs[:count], inputs[count:])
        body = Graph(inputs, tuple(ops), tuple(results))
        params = {"constants": count, "carried": len(state), "length": length}
        params |= {"reverse": False, "unroll": 1}
        outputs = tuple(value.like() for value in state)
        return self._out.emit(Op("scan", (*fixed, *state), outputs, params, origin, None, (body,)))

    def write(self) -> list[Value]:
        op, out = self._op, self._out
        operands = (*op.inputs[: _UNUSED.start], *op.inputs[_UNUSED.stop :])
        q, k, v, *saved = (self._trade(value, returns=False) for value in operands)
        first = [Value.scalar(1, np.dtype(np.int32)), *self._pass_on(out, [k, v])]
        totals = out.call(self._kernels.with_own_keys, q, k, v, *saved)
        fixed = [self._device, q, *saved]
        totals = self._visit(out, fixed, self._repeat(fixed, [*first, *totals]))
        results = [
            out.call(functools.partial(lax.convert_element_type, new_dtype=result.dtype), total)[0]
            for total, result in zip(totals, op.outputs, strict=False)
        ]
        if op.name != FORWARD:
            results[1:] = self._pass_on(out, results[1:])
        return [self._trade(result, returns=True) for result in results]


def write_ring(out: LocalWriter, op: Op, queries: Placement, sizes: AxisSizes) -> Values:
    """The results of fused attention, given as `op` on one device's part of the sequence."""
    axes = queries.dims[sequence_dim(op)]
    if (devices := group_size(axes, sizes)) == 1:
        return out.emit(op)
    return _Ring(out, op, axes, devices).write()
