"""Runs a unit's collectives, each by itself or through one flat buffer.

A buffer has a row for each device of the group, and each leaf takes some of its columns. Every
leaf divides evenly, so no padding is needed.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Op, Shape, Value, cast
from autoshard.ir.placement import AxisSizes, group_size

SMALL_LEAF_BYTES = 64 * 1024
"""Below this, starting a collective costs more than copying the leaf."""


@dataclass(frozen=True)
class Member:
    """A collective that the partitioner wrote, and the operand that it is to run on."""

    op: Op
    operand: Value
    trainable: bool


def _pack(dims: Sequence[int | None], rows: int, *arrays: Any) -> Any:
    """Row `i` holds part `i` of each array along its dimension."""

    def as_rows(x: Any, dim: int | None) -> Any:
        if dim is not None:
            x = jnp.moveaxis(x.reshape(*x.shape[:dim], rows, -1, *x.shape[dim + 1 :]), dim, 0)
        return x.reshape(rows, -1)

    return jnp.concatenate(list(map(as_rows, arrays, dims)), axis=1)


def _unpack(dims: Sequence[int | None], shapes: Sequence[Shape], buffer: Any) -> list[Any]:
    rows = buffer.shape[0]

    def from_rows(x: Any, dim: int | None, shape: Shape) -> Any:
        if dim is not None:
            x = jnp.moveaxis(x.reshape(rows, *shape[:dim], -1, *shape[dim + 1 :]), 0, dim)
        return x.reshape(shape)

    ends = np.cumsum([math.prod(shape) // rows for shape in shapes])
    return list(map(from_rows, jnp.split(buffer, ends[:-1], axis=1), dims, shapes))


@dataclass(frozen=True)
class Bucketing:
    """How collectives are grouped.

    Attributes:
        fuse_below: Leaves smaller than this share a buffer.
        reduce_dtype: What sums travel in, if not in their own dtype.
    """

    sizes: AxisSizes
    fuse_below: float
    reduce_dtype: Any = None

    def write(
        self, members: Sequence[Member], unit: str, reason: str
    ) -> tuple[list[Op], list[Value]]:
        """Operations that do the members' work, and each member's result."""
        buckets = defaultdict(list)
        for position, member in enumerate(members):
            op = member.op
            size = max(member.operand.nbytes, op.outputs[0].nbytes)
            fused = size < self.fuse_below and jnp.issubdtype(member.operand.dtype, jnp.number)
            key = op.name, op.params["axes"], member.operand.dtype, member.trainable
            buckets[key if fused else position].append(position)
        ops: list[Op] = []
        results: dict[int, Value] = {}
        for positions in buckets.values():
            bucket = [members[position] for position in positions]
            results.update(
                zip(positions, self._write_bucket(bucket, f"{reason} {unit}", ops), strict=True)
            )
        return ops, [results[position] for position in range(len(members))]

    def _write_bucket(
        self, bucket: Sequence[Member], reason: str, ops: list[Op]
    ) -> Sequence[Value]:
        first, dtype = bucket[0].op, bucket[0].operand.dtype
        origin, shapes = first.origin, [member.op.outputs[0].shape for member in bucket]

        def add(op: Op) -> Value:
            ops.append(op)
            return op.outputs[0]

        def collective(operand: Value, shape: Shape, params: Any, reason: str) -> Value:
            recast = first.name != Move.ALL_GATHER and self.reduce_dtype not in (None, dtype)
            if recast := recast and jnp.issubdtype(dtype, jnp.floating):
                operand = add(cast(operand, self.reduce_dtype, origin))
            result = add(
                Op(
                    first.name,
                    (operand,),
                    (Value(shape, operand.dtype),),
                    params,
                    origin,
                    facts=reason,
                )
            )
            return add(cast(result, dtype, origin)) if recast else result

        if len(bucket) == 1:
            return [collective(bucket[0].operand, shapes[0], first.params, reason)]
        devices = group_size(first.params["axes"], self.sizes)
        dims, none = [member.op.params.get("dim") for member in bucket], [None] * len(bucket)
        rows_in, dims_in = (devices, dims) if first.name == Move.REDUCE_SCATTER else (1, none)
        rows_out, dims_out = (devices, dims) if first.name == Move.ALL_GATHER else (1, none)
        columns = sum(map(math.prod, shapes)) // rows_out
        operands, buffer = (
            tuple(member.operand for member in bucket),
            Value((rows_in, columns), dtype),
        )
        add(
            Op(
                "pack",
                operands,
                (buffer,),
                origin=origin,
                run=functools.partial(_pack, dims_in, rows_in),
            )
        )
        params = {**first.params, "dim": 0} if "dim" in first.params else first.params
        moved = collective(
            buffer, (rows_out, columns), params, f"{reason}, {len(bucket)} leaves in one buffer"
        )
        results = tuple(Value(shape, dtype) for shape in shapes)
        add(
            Op(
                "unpack",
                (moved,),
                results,
                origin=origin,
                run=functools.partial(_unpack, dims_out, shapes),
            )
        )
        return results


def fusion_limit(fuse: bool | str, platform: str, processes: int) -> float:
    """Between CPU processes each collective is dear. Elsewhere copying large matrices is dearer,
    and flattening them can keep the TPU compiler busy for many minutes.
    """
    if fuse == "auto":
        return math.inf if platform == "cpu" and processes > 1 else SMALL_LEAF_BYTES
    return math.inf if fuse else 0
