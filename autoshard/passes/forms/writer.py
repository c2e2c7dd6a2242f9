"""Writes the operations that move, mask and recompute arrays in their forms."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoshard.capture.jaxprs import traced_ops
from autoshard.ir.forms import FILLED, Table
from autoshard.ir.graph import Op, Value
from autoshard.ir.operations import Intrinsic
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Constraint, divides
from autoshard.passes.partition.exchange import plan_exchange


class Source(NamedTuple):
    """An operand of a `take`, and the number of blocks that its dimension is to be split in."""

    value: Value
    blocks: int


def _is_identity(sources: Sequence[Source], dim: int, positions: np.ndarray) -> bool:
    same_length = [source.value.shape[dim] for source in sources] == [len(positions)]
    return same_length and ((positions < 0) | (positions == np.arange(len(positions)))).all()


class Writer:
    """Collects one graph's operations. New ones get the current `origin`."""

    def __init__(self, origin: Origin) -> None:
        self.ops: list[Op] = []
        self.origin = origin

    def _add(self, name: str, inputs: Sequence[Value], result: Value, **params: Any) -> Value:
        self.ops.append(Op(name, tuple(inputs), (result,), params, self.origin))
        return result

    def call(self, function: Callable[..., Any], *inputs: Value) -> Sequence[Value]:
        """Writes what `function` does to arrays like `inputs`."""
        ops, outputs = traced_ops(function, inputs, self.origin)
        self.ops += ops
        return outputs

    def constrain(self, value: Value, constraint: Constraint) -> Value:
        return self._add("constraint", [value], value.like(), constraint=constraint)

    def turn(self, value: Value, dim: int, to_dim: int) -> Value:
        """The same array, with the axes that split `dim` moved to `to_dim`."""
        return self._add(Intrinsic.TURN, [value], value.like(), dim=dim, to_dim=to_dim)

    def take(
        self,
        sources: Sequence[Source],
        dim: int,
        positions: np.ndarray,
        result_blocks: int,
        fill: Value | None = None,
        gives_rows: bool = False,
    ) -> Value:
        """Picks `positions` from the sources joined along `dim`.

        Args:
            fill: The scalar for the positions that are `FILLED`.
            gives_rows: Whether the result's dimension is the batch's, however the sources lie.
        """
        first = sources[0].value
        fill = fill if (positions == FILLED).any() else None
        is_identity = _is_identity(sources, dim, positions)
        blocks = max(result_blocks, *(source.blocks for source in sources))
        lengths = tuple(source.value.shape[dim] for source in sources)
        is_split = tuple(s.blocks > 1 and divides(s.value.shape[dim], blocks) for s in sources)
        table, local_blocks, crosses = Table(positions[None]), 0, True
        gives_blocks = result_blocks > 1 and divides(len(positions), blocks) and any(is_split)
        if is_identity:
            is_split, gives_blocks, crosses = (True,), True, False
        elif gives_blocks:
            crosses = bool(plan_exchange(table, lengths, is_split, blocks).rounds)
            local_blocks = 0 if crosses else blocks
        elif all(is_split) and fill is None and _is_worth_summing(first, positions, lengths):
            fill = Value.scalar(0, first.dtype)
        else:
            is_split = (False,) * len(sources)
        scalars = [] if fill is None else [fill]
        return self._add(
            Intrinsic.TAKE,
            [*(source.value for source in sources), *scalars],
            first.like((*first.shape[:dim], len(positions), *first.shape[dim + 1 :])),
            dim=dim,
            table=table,
            axes=(),
            in_blocks=(*is_split, *(False for _ in scalars), gives_blocks),
            local_blocks=local_blocks,
            crosses=crosses and any(is_split),
            gives_rows=gives_rows,
        )

    def mask(self, value: Value, dim: int, is_kept: np.ndarray, identity: np.ndarray) -> Value:
        positions = np.where(is_kept, np.arange(len(is_kept)), FILLED)
        return self.take([Source(value, 1)], dim, positions, 1, Value((), value.dtype, identity))


def _is_worth_summing(like: Value, positions: np.ndarray, lengths: Sequence[int]) -> bool:
    """Whether an all-reduce of the result sends less than a gather of the operands."""
    is_summable = not jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended)
    return is_summable and 2 * len(positions) < sum(lengths)
