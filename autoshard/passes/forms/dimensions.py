"""Finds the dimensions that must be held alike, and how reshapes and slices relate them."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autoshard.ir.graph import Value
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.analysis.lineage import Lineage, is_product
from autoshard.rules.manual import EDGES

JOINS = frozenset({"concatenate", "split", "slice", "pad", "rev", "tile"})
"""They pick positions that are known when compiling."""

_SLIGHT = 8
"""A guess: work this many times smaller than the rest is not worth reordering the rest for."""


class Side(NamedTuple):
    """One dimension of one of a node's arrays, which are numbered operands first."""

    node: Node
    array: int
    dim: int

    @property
    def value(self) -> Value:
        return (*self.node.inputs, *self.node.outputs)[self.array]

    @property
    def factors(self) -> tuple[int, ...]:
        return (*self.node.rule.operands, *self.node.rule.results)[self.array][self.dim]


@dataclass(eq=False)
class Dimension:
    """Dimensions of many values that rules pass on to each other unchanged.

    Attributes:
        factors: The nodes that pass it on, each with its factor there.
        merged: Where it is a factor of a longer dimension, or is made of shorter ones.
        whole_at: Where a node works across it.
    """

    length: int
    through_updates: bool
    reaches_update: bool = False
    values: list[tuple[Value, int]] = field(default_factory=list)
    factors: list[tuple[Node, int]] = field(default_factory=list)
    merged: list[Side] = field(default_factory=list)
    whole_at: list[Side] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Product:
    """A dimension that one node sees as several factors, major first, and a minor `rest`."""

    side: Side
    whole: Dimension
    factors: Sequence[Dimension]
    rest: int

    def elements_before(self, position: int) -> int:
        return math.prod(factor.length for factor in self.factors[:position])


class Piece(NamedTuple):
    """A part of a dimension. One of a single element is no `Dimension`."""

    start: int
    length: int
    dimension: Dimension | None


def is_sealed(node: Node, dim: int) -> bool:
    """Whether a shard_map leaves no freedom here: it wasn't opened, or gives each device one."""
    if node.op is not None and node.name in EDGES:
        shortest = min(value.shape[dim] for value, _ in node.sides())
        return bool(node.op.params["dims"][dim]) and shortest == 1
    return node.name == "shard_map"


def factors_cover(node: Node) -> bool:
    """Whether every dimension is just the product of its factors."""
    return all(
        math.prod(node.rule.sizes[factor] for factor in factors) == length
        for value, dims in node.sides()
        for factors, length in zip(dims, value.shape, strict=True)
    )


class Dimensions:
    """Follows only the dimensions that are asked for.

    A walk enters the update only if told to: a weight's dimension is plain there, and rows aren't.
    """

    def __init__(self, lineage: Lineage, weights: Sequence[Value]) -> None:
        self._weights = weights
        self.lineage, self.flow = lineage, lineage.flow
        self.of_values: dict[tuple[Value, int], Dimension] = {}
        self.of_factors: dict[tuple[Node, int], Dimension] = {}
        self._products: dict[Side, Product] = {}
        self.activation_bytes = functools.cache(self._activation_bytes)

    @functools.cached_property
    def learned(self) -> set[Value]:
        """The values that depend on weights."""
        return self.lineage.reached_from(self._weights)

    def _activation_bytes(self, dimension: Dimension) -> int:
        return sum(value.nbytes for value, _ in dimension.values if value in self.lineage.from_data)

    def is_slight(self, parts: Iterable[Dimension], whole: Dimension) -> bool:
        """Whether little of the step works on `parts`, beside what works on `whole`."""
        return _SLIGHT * sum(map(self.activation_bytes, set(parts))) < self.activation_bytes(whole)

    def of(self, value: Value, dim: int, through_updates: bool = False) -> Dimension:
        if (value, dim) not in self.of_values:
            self._flood(Dimension(value.shape[dim], through_updates), [(value, dim)])
        return self.of_values[value, dim]

    def _of_factor(self, node: Node, factor: int, through_updates: bool) -> Dimension:
        if (node, factor) not in self.of_factors:
            dimension = Dimension(node.rule.sizes[factor], through_updates)
            self._flood(dimension, self._cross(dimension, node, factor))
        return self.of_factors[node, factor]

    def _cross(self, dimension: Dimension, node: Node, factor: int) -> list[tuple[Value, int]]:
        """Adds a node's factor, and gives the dimensions that are nothing but that factor."""
        self.of_factors[node, factor] = dimension
        dimension.factors.append((node, factor))
        found = []
        for array, (value, dims) in enumerate(node.sides()):
            for dim, factors in enumerate(dims):
                if factor in factors:
                    if value.shape[dim] == dimension.length:
                        found.append((value, dim))
                    else:
                        dimension.merged.append(Side(node, array, dim))
        return found

    def _flood(self, dimension: Dimension, pending: list[tuple[Value, int]]) -> None:
        barred = () if dimension.through_updates else self.lineage.gradients.updates
        while pending:
            if (key := pending.pop()) in self.of_values:
                continue
            value, dim = key
            self.of_values[key] = dimension
            dimension.values.append(key)
            maker = self.flow.producers[value]
            made_at = maker, len(maker.inputs) + maker.outputs.index(value)
            for node, array in (made_at, *self.flow.consumers.get(value, ())):
                rule, count = node.rule, len(node.inputs)
                factors = (rule.operands[array] if array < count else rule.results[array - count])[
                    dim
                ]
                is_sole = len(factors) == 1 and rule.sizes[factors[0]] == dimension.length
                if is_sole and (node, factors[0]) in self.of_factors:
                    continue
                if node in barred:
                    dimension.reaches_update = True
                elif not factors or is_sealed(node, dim):
                    dimension.whole_at.append(Side(node, array, dim))
                elif is_sole:
                    pending += self._cross(dimension, node, factors[0])
                else:
                    dimension.merged.append(Side(node, array, dim))

    def product(self, side: Side, through_updates: bool) -> Product:
        if side not in self._products:
            whole = self.of(side.value, side.dim, through_updates)
            factors = [self._of_factor(side.node, f, through_updates) for f in side.factors]
            rest = whole.length // math.prod(factor.length for factor in factors)
            self._products[side] = Product(side, whole, factors, rest)
        return self._products[side]

    def joined(self, side: Side, through_updates: bool) -> tuple[Dimension | None, list[Piece]]:
        """The longer dimension of one of the `JOINS`, and the pieces of it on the other side."""
        node, dim = side.node, side.dim
        assert node.op is not None and node.kind is NodeKind.OP

        def dimension(value: Value) -> Dimension | None:
            return self.of(value, dim, through_updates) if value.shape[dim] > 1 else None

        whole, parts, start = node.outputs[0], [v for v in node.inputs if v.shape], 0
        if node.name in ("split", "slice"):
            whole, parts = node.inputs[0], list(node.outputs)
        if node.name == "slice":
            start = node.op.params["start_indices"][dim]
        elif node.name == "pad":
            start = node.op.params["padding_config"][dim][0]
        elif node.name == "tile":
            parts *= node.op.params["reps"][dim]
        pieces = []
        for part in parts:
            pieces.append(Piece(start, part.shape[dim], dimension(part)))
            start += part.shape[dim]
        return dimension(whole), pieces

    def tiling(self, side: Side, through_updates: bool) -> list[Piece] | None:
        """Pieces of several elements each that make up the longer dimension of a join.

        One slice shows only one piece, so all slices of that dimension count together.
        """
        whole, pieces = self.joined(side, through_updates)
        if whole is None or side.node.name == "rev":
            return None
        own = {piece[:2] for piece in pieces}
        if side.node.name in ("slice", "pad"):
            others = (s for s in whole.whole_at if s.node.name in ("slice", "pad"))
            joins = [self.joined(s, through_updates) for s in others]
            found = {p[:2]: p for longer, theirs in joins if longer is whole for p in theirs}
            pieces = [found[span] for span in sorted(found)]
        ends = [0, *(piece.start + piece.length for piece in pieces)]
        is_tiled = [*(piece.start for piece in pieces), whole.length] == ends
        has_own = own <= {piece[:2] for piece in pieces}
        return pieces if is_tiled and has_own and all(p.dimension for p in pieces) else None

    def is_mixed(self, dimension: Dimension) -> bool:
        """Whether the forward pass works across it, as across a head's depth or across q, k, v."""
        for side in dimension.whole_at:
            is_join = side.node.name in JOINS
            if not (is_join and self.tiling(side, dimension.through_updates)):
                return True
        return any(self._mixes(node, factor) for node, factor in dimension.factors)

    def _mixes(self, node: Node, factor: int) -> bool:
        if factor not in node.rule.reductions or node not in self.lineage.forward:
            return False
        if is_product(node):
            return self.lineage.from_data.issuperset(node.inputs)
        return node.outputs[0].size > 1

    def is_minor(self, dimension: Dimension) -> bool:
        """Whether it is merged behind a factor that could be split, as a head's depth is."""
        products = (self.product(side, dimension.through_updates) for side in dimension.merged)
        return any(
            not self.is_mixed(major)
            for product in products
            if dimension in product.factors
            for major in product.factors[: product.factors.index(dimension)]
        )
