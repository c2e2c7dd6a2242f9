"""Finds one shape for each array of the batch, from the shapes that the processes bring."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from autoshard.capture.local_rows import LocalRows
from autoshard.errors import ShardingError
from autoshard.ir.placement import Shape


class Brought(NamedTuple):
    """What the other processes are told of an array."""

    name: str
    dtype: str
    shape: Sequence[int]
    has_fill: bool
    buckets: Sequence[int] | None

    @classmethod
    def of(cls, rows: LocalRows) -> "Brought":
        return cls(rows.name, str(rows.dtype), rows.shape, rows.fill is not None, rows.buckets)

    def __str__(self) -> str:
        return f"{self.name} as {self.dtype}[{','.join(map(str, self.shape))}]"


def _bucket(size: int, buckets: Sequence[int] | None) -> int:
    """The smallest bucket that holds `size`. The defaults waste a third at most."""
    if buckets is None:
        power = 1 << (size - 1).bit_length()
        buckets = [3 * power // 4, power]
    return next((bucket for bucket in buckets if bucket >= size), size)


def _check_alike(brought: Mapping[int, Sequence[Brought]]) -> None:
    def kinds(arrays: Sequence[Brought]) -> list[Any]:
        return [(array.name, array.dtype, len(array.shape), array.buckets) for array in arrays]

    (first, expected), *others = brought.items()
    for process, arrays in others:
        if kinds(arrays) != kinds(expected):
            raise ShardingError(
                f"Process {first} passed local_batch {', '.join(map(str, expected))}, but process "
                f"{process} passed it {', '.join(map(str, arrays))}. All must pass the same "
                "arrays, with the same dtypes, numbers of dimensions and buckets."
            )


def unequal_rows(arrays: Mapping[int, Brought], shard_of: Mapping[int, int]) -> tuple[int, ...]:
    """Each data shard's rows of one array, if they differ and have no fill. Else nothing."""
    rows: dict[int, tuple[int, int]] = {}
    for process, array in arrays.items():
        first, count = rows.setdefault(shard_of[process], (process, array.shape[0]))
        if count != array.shape[0] and not array.has_fill:
            raise ShardingError(
                f"Processes {first} and {process} share a data shard, but brought {count} and "
                f"{array.shape[0]} rows of {array.name}. Load the part that step.data_shard() "
                "names."
            )
    counts = tuple(count for _, (_, count) in sorted(rows.items()))
    is_even = len(set(counts)) == 1 or all(array.has_fill for array in arrays.values())
    return () if is_even else counts


class Padding:
    """Remembers which dimensions vary, so that a chance tie compiles no program of its own."""

    def __init__(self, row_multiple: int) -> None:
        self._row_multiple = row_multiple
        self._varying: set[tuple[str, int]] = set()

    def common_shapes(self, brought: Mapping[int, Sequence[Brought]]) -> list[list[Shape]]:
        """The arrays' shapes on each process: first in buckets, and then as small as can be."""
        _check_alike(brought)
        bucketed, tight = [], []
        for arrays in zip(*brought.values(), strict=True):
            in_buckets, smallest = self._shapes(dict(zip(brought, arrays, strict=True)))
            bucketed.append(in_buckets)
            tight.append(smallest)
        return [bucketed] if bucketed == tight else [bucketed, tight]

    def _shapes(self, arrays: Mapping[int, Brought]) -> tuple[Shape, Shape]:
        """One array's shape in buckets and its smallest, given what each process brings."""
        (first, array), *others = arrays.items()
        if not all(each.has_fill for each in arrays.values()):
            for process, other in others:
                if other.shape[1:] != array.shape[1:]:
                    raise ShardingError(
                        f"Processes brought different shapes: process {first} has {array}, and "
                        f"process {process} has {other}. Give local_batch a fill value that the "
                        "loss ignores, as in pad={'tokens': 0, 'labels': -100}, or load one shape."
                    )
            shape = max(each.shape[0] for each in arrays.values()), *array.shape[1:]
            return shape, shape
        sizes = list(zip(*(each.shape for each in arrays.values()), strict=True))
        self._varying |= {(array.name, dim) for dim, on in enumerate(sizes) if len(set(on)) > 1}
        rows, *rest = map(max, sizes)
        if (array.name, 0) in self._varying:
            rows += -rows % self._row_multiple
        bucketed = (
            _bucket(size, array.buckets) if (array.name, dim) in self._varying else size
            for dim, size in enumerate(rest, 1)
        )
        return (rows, *bucketed), (rows, *rest)
