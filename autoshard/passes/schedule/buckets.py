"""Runs a unit's collectives, each by itself or through one flat buffer.

A buffer has a row for each device of the group, and each leaf takes some of its columns. Every
leaf divides evenly, so no padding is needed.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from autoshard.ir.collectives import SUMS, Move
from autoshard.ir.graph import Bucket, Cargo, Op, Value
from autoshard.ir.operations import Intrinsic, cast
from autoshard.ir.placement import AxisSizes, Shape, group_size

SMALL_LEAF_BYTES = 64 * 1024
"""A guess at the size below which starting a collective costs more than copying the leaf."""


@dataclass(frozen=True)
class Member:
    """A collective that the partitioner wrote, and the operand that it is to run on."""

    op: Op
    operand: Value
    trainable: bool


@dataclass(frozen=True)
class Bucketing:
    """How collectives are grouped.

    Attributes:
        fuse_below: Leaves smaller than this share a buffer.
        reduce_dtype: What sums travel in, if not in their own dtype.
    """

    sizes: AxisSizes
    fuse_below: float
    reduce_dtype: np.dtype | None = None

    def write(
        self, members: Sequence[Member], unit: str, cargo: Cargo
    ) -> tuple[list[Op], list[Value]]:
        """Operations that do the members' work, and each member's result."""
        buckets = defaultdict(list)
        for member in members:
            op, operand = member.op, member.operand
            size = max(operand.nbytes, op.outputs[0].nbytes)
            is_fused = size < self.fuse_below and jnp.issubdtype(operand.dtype, jnp.number)
            key = op.name, op.params["axes"], operand.dtype, member.trainable
            buckets[key if is_fused else op].append(member)
        ops: list[Op] = []
        results: dict[Member, Value] = {}
        for alike in buckets.values():
            bucket, first = Bucket(unit, cargo, len(alike)), alike[0]
            if len(alike) == 1:
                ops += self._move(first.op, first.operand, first.op.outputs[0].shape, bucket)
            else:
                ops += self._move_in_buffer(alike, bucket)
            results.update(zip(alike, ops[-1].outputs, strict=True))
        return ops, [results[member] for member in members]

    def _move(self, like: Op, operand: Value, shape: Shape, bucket: Bucket) -> list[Op]:
        """A collective, between casts if it sums in `reduce_dtype`."""
        sums_floats = like.name in SUMS and jnp.issubdtype(operand.dtype, jnp.floating)
        if sums_floats and self.reduce_dtype not in (None, operand.dtype):
            there = cast(operand, self.reduce_dtype, like.origin)
            (moved,) = self._move(like, there.outputs[0], shape, bucket)
            return [there, moved, cast(moved.outputs[0], operand.dtype, like.origin)]
        return [like.rewired((operand,), (operand.like(shape),)).marked(change=None, bucket=bucket)]

    def _move_in_buffer(self, members: Sequence[Member], bucket: Bucket) -> list[Op]:
        first, operands = members[0].op, tuple(member.operand for member in members)
        results = tuple(member.op.outputs[0].like() for member in members)
        devices = group_size(first.params["axes"], self.sizes)
        by_device = devices, tuple(member.op.params.get("dim") for member in members)
        flat = 1, (None,) * len(members)
        rows_in, dims_in = by_device if first.name == Move.REDUCE_SCATTER else flat
        rows_out, dims_out = by_device if first.name == Move.ALL_GATHER else flat
        columns = sum(result.size for result in results) // rows_out
        buffer = operands[0].like((rows_in, columns))
        if "dim" in first.params:
            first = dataclasses.replace(first, params={**first.params, "dim": 0})
        moves = self._move(first, buffer, (rows_out, columns), bucket)
        pack = Op(Intrinsic.PACK, operands, (buffer,), {"dims": dims_in}, first.origin)
        unpack = Op(Intrinsic.UNPACK, moves[-1].outputs, results, {"dims": dims_out}, first.origin)
        return [pack, *moves, unpack]


def fusion_limit(fuse: bool | str, platform: str, processes: int) -> float:
    """The size below which leaves share a buffer.

    Between CPU processes each collective is dear. Elsewhere copying large matrices is dearer, and
    flattening them can keep the TPU compiler busy for many minutes.
    """
    if fuse == "auto":
        return math.inf if platform == "cpu" and processes > 1 else SMALL_LEAF_BYTES
    return math.inf if fuse else 0
