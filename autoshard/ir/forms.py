"""Other ways to hold a dimension than its elements in order: padded, interleaved or repeated.

A form says which element lies at each position. It is chosen so that equal, contiguous blocks of
positions are the split that an expert would want.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoshard.ir.placement import padded

PADDING = -1
"""A position that holds no element. Anything may be there, NaN included."""
FILLED = -2
"""In a `take`, a position that gets the operation's last operand, a scalar."""


class Table:
    """An array of positions that can be compared and hashed, as an operation's parameter must."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.asarray(array, np.int32)
        self._hash = hash((self.array.shape, self.array.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Table) and np.array_equal(self.array, other.array)
        )

    def __str__(self) -> str:
        text = np.array2string(self.array, separator=",", threshold=16, edgeitems=3)
        return "".join(text.split())


class Form(NamedTuple):
    """How a dimension of `length` elements is held.

    Attributes:
        elements: The element at each position, or `PADDING`.
        rows: If more than 1, the positions are cut into so many rows, and the dimension holds only
            one: that of its copy of a repeated dimension. Query heads share a key-value head so.
    """

    length: int
    elements: Table
    rows: int = 1

    @classmethod
    def of(cls, length: int, elements: np.ndarray) -> "Form":
        return cls(length, Table(elements))

    @classmethod
    def in_order(cls, length: int, size: int | None = None) -> "Form":
        """The elements as they are, and then padding up to `size`."""
        positions = np.arange(length if size is None else size)
        return cls.of(length, np.where(positions < length, positions, PADDING))

    @property
    def size(self) -> int:
        """The length of the dimension as it is held."""
        return len(self.elements.array) // self.rows

    @property
    def is_in_order(self) -> bool:
        """Whether each element is at its own position, with at most padding behind."""
        elements = self.elements.array
        is_kept = np.array_equal(elements[: self.length], np.arange(self.length))
        return self.rows == 1 and is_kept and not (elements[self.length :] >= 0).any()

    @property
    def has_padding(self) -> bool:
        return bool((self.elements.array < 0).any())

    @property
    def has_copies(self) -> bool:
        return int(np.count_nonzero(self.elements.array >= 0)) > self.length

    def first_copies(self) -> np.ndarray:
        """Which positions hold an element that no earlier position holds."""
        elements = self.elements.array
        is_first = np.zeros(len(elements), bool)
        is_first[np.unique(elements, return_index=True)[1]] = True
        return is_first & (elements >= 0)


Forms = tuple[Form | None, ...]
"""For each dimension of an array; None for one that is held as the step wrote it."""


class Padding(NamedTuple):
    """A dimension that is held longer than it is, so that its axes can split it.

    Attributes:
        kind: "rows", "tokens" or "features".
        leaf: The name of an input that has it, if any does.
        source: The user's `file:line` that first works on it.
        wasted_flops: The share of the step's products that is spent on the added positions.
    """

    kind: str
    length: int
    padded_length: int
    axes: tuple[str, ...]
    leaf: str
    source: str
    wasted_flops: float


def unless_plain(form: Form) -> Form | None:
    return None if form.size == form.length and form.is_in_order else form


def elements_of(form: Form | None, length: int) -> np.ndarray:
    return np.arange(length, dtype=np.int32) if form is None else form.elements.array


def held_shape(shape: Sequence[int], forms: Forms) -> tuple[int, ...]:
    return tuple(n if form is None else form.size for n, form in zip(shape, forms, strict=True))


def padded_form(length: int, blocks: int) -> Form | None:
    size = padded(length, blocks)
    return None if size == length else Form.in_order(length, size)


def product_form(
    lengths: Sequence[int], forms: Forms, leading: Sequence[tuple[int, int]] = ()
) -> Form | None:
    """The form of a dimension that merges several, major first.

    Args:
        leading: Factors that are split, each with its number of blocks. Their blocks become major.
    """
    if not leading and not any(forms):
        return None
    grid: np.ndarray = np.zeros((), np.int32)
    for length, form in zip(lengths, forms, strict=True):
        minor, major = elements_of(form, length), grid[..., None]
        grid = np.where((major < 0) | (minor < 0), PADDING, major * length + minor)
    blocks = dict(leading)
    cut = [(blocks.get(i, 1), size // blocks.get(i, 1)) for i, size in enumerate(grid.shape)]
    first = [2 * factor for factor in blocks]
    order = [*first, *(dim for dim in range(2 * len(cut)) if dim not in first)]
    moved = grid.reshape([n for pair in cut for n in pair]).transpose(order)
    return unless_plain(Form.of(math.prod(lengths), moved.ravel()))


def joined_form(lengths: Sequence[int], forms: Forms, blocks: int) -> Form | None:
    """The form of a dimension that joins several, in which each block has a block of each."""
    parts, start = [], 0
    for length, form in zip(lengths, forms, strict=True):
        elements = elements_of(form, length)
        elements = np.where(elements < 0, PADDING, elements + start)
        widths = 0, padded(len(elements), blocks) - len(elements)
        parts.append(np.pad(elements, widths, constant_values=PADDING).reshape(blocks, -1))
        start += length
    return unless_plain(Form.of(start, np.concatenate(parts, axis=1).ravel()))


def positions_in(form: Form | None, elements: np.ndarray) -> np.ndarray:
    """Where `form` holds each of `elements`. Negative entries stay.

    Of an element's copies it picks the one that lies as far along as the entry does, since that
    one is likeliest to be on the same device.
    """
    if form is None:
        return elements
    held, count = form.elements.array.astype(np.int64), len(form.elements.array)
    keys = np.sort((held * count + np.arange(count))[held >= 0])  # By element, and then position.
    wanted = np.maximum(elements, 0).astype(np.int64) * count
    near = wanted + (2 * np.arange(len(elements)) + 1) * count // (2 * len(elements))
    first, last = keys.searchsorted(wanted), keys.searchsorted(wanted + count) - 1
    after = np.clip(keys.searchsorted(near), first, last)
    before = np.maximum(after - 1, first)
    nearest = np.where(abs(keys[before] - near) < abs(keys[after] - near), before, after)
    return np.where(elements < 0, elements, keys[nearest] % count)
