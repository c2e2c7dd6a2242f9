"""Deals tokens anew among a loop's tiles, so that each tile has some from every device.

A loss that is computed in tiles scans over consecutive rows, and so would visit one device or one
micro-batch after the other. If it treats each token alike and only sums over them, it makes no
difference which tile a token is in.
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import lax

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.loops import scanned_operands
from autoshard.ir.operations import apply
from autoshard.ir.placement import Shape, divides, group_size
from autoshard.ir.rewriting import without_dead_ops
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.dimensions import Dimension, Dimensions
from autoshard.passes.forms.tile_loops import TileLoop
from autoshard.passes.forms.writer import Writer


def _moved(source: int, destination: int, x: Any) -> Any:
    return jnp.moveaxis(x, source, destination)


def _by_block(dim: int, blocks: int, x: Any) -> Any:
    """From dealt tiles with tokens along `dim` to `(blocks, tiles, tokens of a block, ...)`."""
    tiles = _moved(dim, 1, x)
    return tiles.reshape(len(x), blocks, -1, *tiles.shape[2:]).swapaxes(0, 1)


def _dealt(shape: Shape, dim: int, blocks: int, x: Any) -> Any:
    """Dealt tiles of this shape, from any array with the tokens in their first order."""
    rest = [length for d, length in enumerate(shape) if d not in (0, dim)]
    tiles = x.reshape(blocks, shape[0], -1, *rest).swapaxes(0, 1)
    return _moved(1, dim, tiles.reshape(shape[0], shape[dim], *rest))


def _in_first_order(shape: Shape, dim: int, x: Any) -> Any:
    rest = [length for d, length in enumerate(shape) if d not in (0, dim)]
    return _moved(1, dim, x.reshape(shape[0], shape[dim], *rest))


class _Dealer:
    """Rewrites the loops. A result's tokens return to their first order, for its other users."""

    def __init__(
        self, step: Compilation, dimensions: Dimensions, rows: Collection[Dimension]
    ) -> None:
        self._step, self._dimensions, self._rows = step, dimensions, rows
        self._out = Writer(step.definition)
        self._by_block: dict[tuple[Value, int], Value] = {}  # Results, by their tokens' dimension.
        self.has_dealt = False

    def _unreshaped(self, value: Value) -> Value:
        """An array with the same elements in the same order, from before it was cut into tiles."""
        while (value, 1) not in self._by_block:
            op = self._step.flow.producers[value].op if value.literal is None else None
            if op is None or op.name != "reshape" or op.params["dimensions"] is not None:
                return value
            value = op.inputs[0]
        return self._by_block[value, 1]

    def _blocks(self, value: Value) -> int | None:
        """How many runs of tokens to deal from, if `value` is activations in tiles."""
        if (value, 1) in self._by_block:
            return self._by_block[value, 1].shape[0]
        source = self._unreshaped(value)
        is_rows = self._dimensions.of_values.get((source, 0)) in self._rows
        if len(value.shape) < 2 or not is_rows or value not in self._dimensions.learned:
            return None
        rows, parts = source.shape[0], group_size(self._step.batch_axes, self._step.sizes)
        if divides(value.shape[1], rows) and rows < math.prod(value.shape[:2]):
            return rows  # Each tile gets a part of each row, so the rows may still be padded.
        return parts if divides(value.shape[1], parts) else None

    def _dealt_operand(self, tiles: Value, dim: int, blocks: int) -> Value:
        source = self._unreshaped(tiles) if dim == 1 else self._by_block.get((tiles, dim))
        if source is None:
            (source,) = self._out.call(functools.partial(_moved, dim, 1), tiles)
        return self._out.call(functools.partial(_dealt, tiles.shape, dim, blocks), source)[0]

    def _define_from_dealt(self, old: Value, new: Value, dim: int, blocks: int) -> None:
        (by_block,) = self._out.call(functools.partial(_by_block, dim, blocks), new)
        self._by_block[old, dim] = by_block
        (ordered,) = self._out.call(functools.partial(_in_first_order, old.shape, dim), by_block)
        self._out.ops.append(apply(lax.copy_p, [ordered], old, self._out.origin))

    def _deal(self, scan: Op, loop: TileLoop, blocks: int) -> None:
        (body,), count = scan.regions, scan.params["carried"]
        operands, results = list(scan.inputs), list(scan.outputs)
        for index in range(scan.params["constants"] + count, len(operands)):
            for dim in loop.token_dims(body.inputs[index]):
                operands[index] = self._dealt_operand(operands[index], dim + 1, blocks)
        dims = {
            index: dim + 1
            for index in range(count, len(results))
            for dim in loop.token_dims(body.outputs[index])
        }
        results = [value.like() if i in dims else value for i, value in enumerate(results)]
        self._out.ops.append(scan.rewired(tuple(operands), tuple(results)).marked(is_dealt=True))
        for index, dim in dims.items():
            self._define_from_dealt(scan.outputs[index], results[index], dim, blocks)
        self.has_dealt = True

    def _try_dealing(self, scan: Op) -> bool:
        for value in scanned_operands(scan):
            if blocks := self._blocks(value):
                loop = TileLoop(self._dimensions, scan, value)
                if is_indifferent := loop.is_indifferent():
                    self._deal(scan, loop, blocks)
                return is_indifferent
        return False

    def run(self, graph: Graph) -> Graph:
        for op in graph.ops:
            self._out.origin = op.origin
            if op.name == "reshape" and op.params["dimensions"] is None:
                source = self._unreshaped(op.inputs[0])
                op = op.rewired((source,)) if source in self._by_block.values() else op
            if op.name != "scan" or op.attributes.is_dealt or not self._try_dealing(op):
                self._out.ops.append(op)
        return without_dead_ops(graph.with_ops(self._out.ops))


def with_tokens_dealt(
    step: Compilation, dimensions: Dimensions, rows: Collection[Dimension]
) -> Graph | None:
    """The step's graph with each such loop's tiles dealt anew, if it has any."""
    if not any(op.name == "scan" for op in step.graph.ops):
        return None
    dealer = _Dealer(step, dimensions, rows)
    graph = dealer.run(step.graph)
    return graph if dealer.has_dealt else None
