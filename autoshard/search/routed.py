"""Prices a candidate's routed products, whose tiles don't shrink in step with their shapes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.cost.timing import unfused_seconds
from autoshard.hardware.chips import Hardware
from autoshard.ir.graph import Op, Value
from autoshard.ir.grouped import RAGGED_DOT, arrays_of
from autoshard.passes.partition.tile_products import fastest_tiling


class RoutedProduct(NamedTuple):
    """`by_tensor` has the dimension that `TensorParallel` splits in each operand and the result."""

    op: Op
    by_tensor: Sequence[int | None]
    runs: int


def _on_one_device(product: RoutedProduct, rows: int, experts: int, tensor: int) -> Op:
    op, arrays, where = product.op, [], arrays_of(product.op)
    own_rows = -(-op.inputs[2].size // rows)
    for position, value in enumerate((*op.inputs, *op.outputs)):
        shape = list(value.shape)
        shape[0] = own_rows * experts if position in where.with_rows else -(-shape[0] // experts)
        if dim := product.by_tensor[position]:
            shape[dim] = -(-shape[dim] // tensor)
        arrays.append(Value(tuple(shape), value.dtype))
    arrays[2] = arrays[2].like(arrays[where.matrices].shape[:1])
    local = op.rewired(tuple(arrays[:3]), tuple(arrays[3:])).marked(expected_rows=own_rows)
    return dataclasses.replace(local, name=RAGGED_DOT)


class RoutedCosts:
    def __init__(self, products: Sequence[RoutedProduct], hardware: Hardware) -> None:
        self._products, self._hardware = products, hardware
        self.seconds = functools.cache(self._seconds)

    def _seconds(self, rows: int, experts: int, tensor: int) -> float:
        """For one micro-batch, with the rows, the experts and the features in so many parts."""
        total = 0.0
        for product in self._products:
            local = fastest_tiling(_on_one_device(product, rows, experts, tensor), self._hardware)
            total += product.runs * unfused_seconds(local, self._hardware)
        return total
