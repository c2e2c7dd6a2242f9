"""Decides which dimensions each set of mesh axes will split.

These are only choices. Whatever they are, the rewrite converts between forms that don't match.
"""

import enum
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.ir.graph import Value
from autoshard.ir.placement import Axes, AxisSizes, divides, group_size, padded
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.batch import count_rows
from autoshard.passes.analysis.flow import Node, NodeKind
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.blockwise import blocked_sides
from autoshard.passes.forms.dimensions import (
    JOINS,
    Dimension,
    Dimensions,
    Piece,
    Product,
    Side,
    factors_cover,
    is_sealed,
)
from autoshard.rules.manual import EDGES


class Role(enum.Enum):
    ROWS = enum.auto()
    FEATURES = enum.auto()
    TOKENS = enum.auto()


class Claim(NamedTuple):
    """Axes that are to split a dimension, and as what."""

    role: Role
    axes: Axes


def _sizes_to_hold_for(step: Compilation) -> AxisSizes:
    """A pipeline needs time on the rows even if it has one micro-batch, so it counts as a few."""
    if step.microbatches != 1:
        return step.sizes
    rows = count_rows(step.graph.inputs, step.inputs.batch)
    own = -(-rows // group_size(step.batch_axes, step.sizes))
    return {**step.sizes, TIME: next((n for n in range(2, own + 1) if divides(own, n)), 1)}


class Claims:
    """Spreads claims from some dimensions to those that reshapes and slices relate to them.

    Attributes:
        on: The claims on each dimension.
        split_factors: For a merged dimension, the places of its factors that are split.
        along: Where a node that works across a dimension can take it split.
        related: For each dimension, those that a claim passed to or from.
        made_of: The shorter dimensions whose forms a dimension's form may follow from.
    """

    def __init__(self, step: Compilation, dimensions: Dimensions) -> None:
        self._step, self._lineage, self.dimensions = step, step.lineage, dimensions
        self._sizes = _sizes_to_hold_for(step)
        self.on: dict[Dimension, list[Claim]] = {}
        self.split_factors: dict[Side, dict[Claim, int]] = defaultdict(dict)
        self.along: dict[tuple[Node, int], None] = {}
        self.related: dict[Dimension, list[Dimension]] = defaultdict(list)
        self.made_of: dict[Dimension, list[Product | Sequence[Piece]]] = defaultdict(list)
        self._segments: dict[tuple[Dimension, Claim], int] = {}
        self._given: set[Dimension] = set()
        self._pending: deque[Dimension] = deque()

    def blocks(self, dimension: Dimension) -> int:
        axes = {axis for claim in self.on.get(dimension, ()) for axis in claim.axes}
        return group_size(axes, self._sizes)

    def has_role(self, dimension: Dimension | None, role: Role) -> bool:
        return dimension in self.on and any(claim.role is role for claim in self.on[dimension])

    def spread(self, seeds: Sequence[tuple[Value, int]], claim: Claim) -> None:
        for value, dim in seeds:
            dimension = self.dimensions.of(value, dim, claim.role is Role.ROWS)
            self._given.add(dimension)
            self._claim(dimension, claim)
        while self._pending:
            dimension = self._pending.popleft()
            for side in dimension.merged:
                product = self.dimensions.product(side, dimension.through_updates)
                if side.node.name in EDGES:
                    self._follow_edge(product, claim)
                else:
                    self._follow_product(product, claim)
            for side in dimension.whole_at:
                if side.node.kind is not NodeKind.OP or is_sealed(side.node, side.dim):
                    continue
                if side.node.name in JOINS:
                    self._follow_join(side, dimension, claim)
                else:
                    self._follow_across(side, dimension, claim)

    def _has(self, dimension: Dimension | None, claim: Claim) -> bool:
        return dimension in self.on and claim in self.on[dimension]

    def _is_beyond(self, dimension: Dimension | None, claim: Claim) -> bool:
        """Whether features stay whole there, like the depth of a single key-value head."""
        return claim.role is Role.FEATURES and bool(
            dimension and self.dimensions.is_minor(dimension)
        )

    def _claim(self, dimension: Dimension, claim: Claim, source: Dimension | None = None) -> None:
        if source is not None:
            self.related[source].append(dimension)
            self.related[dimension].append(source)
        if not self._has(dimension, claim):
            self.on.setdefault(dimension, []).append(claim)
            self._pending.append(dimension)

    def _parts(self, claim: Claim) -> int:
        return group_size(claim.axes, self._sizes)

    def _is_learned(self, node: Node) -> bool:
        return not self.dimensions.learned.isdisjoint(node.inputs)

    def _is_worth_interleaving(self, whole: Dimension, node: Node, claim: Claim) -> bool:
        """Whether to reorder a dimension that is split already, for the sake of one node.

        The batch then moves between devices. That pays if it keeps micro-batches apart, or if the
        node would move more.
        """
        if claim.role is not Role.ROWS:
            return claim.role is Role.FEATURES
        batch = sum(self._step.graph.inputs[index].nbytes for index in self._step.inputs.batch)
        is_large = whole not in self._given or node.inputs[0].nbytes > batch
        return self._is_learned(node) and (TIME in claim.axes or is_large)

    def _choose_factor(self, product: Product, claim: Claim) -> int | None:
        """The factor that a split of the whole dimension should become."""
        factors, parts = product.factors, self._parts(claim)
        places = range(len(factors) if self._may_reorder(product) else 1)
        segments = self._segments.get((product.whole, claim))
        if found := [i for i in places if product.elements_before(i) == segments]:
            return found[0]
        if claim.role is Role.TOKENS:
            return 0
        free = [i for i in places if not self.dimensions.is_mixed(factors[i])]
        sizes = (self._sizes[axis] for axis in claim.axes[:-1])
        if 0 in free and factors[0].length in itertools.accumulate(sizes, operator.mul):
            return None  # Some of the axes split it fully, and the others split the next.
        if not free:
            return 0 if divides(factors[0].length, parts) else None
        if claim.role is Role.FEATURES:
            return free[0]
        return min(free, key=lambda i: padded(factors[i].length, parts) / factors[i].length)

    def _may_reorder(self, product: Product) -> bool:
        node = product.side.node
        return node.name == "reshape" and factors_cover(node)

    def _follow_product(self, product: Product, claim: Claim) -> None:
        whole, chosen = product.whole, self.split_factors[product.side]
        if claim in chosen:
            return
        claimed = (i for i, factor in enumerate(product.factors) if self._has(factor, claim))
        place = next((i for i in claimed if not self._is_beyond(product.factors[i], claim)), None)
        if place is None and self._has(whole, claim):
            place = self._choose_factor(product, claim)
        if place is None:
            return
        if place and not self._may_reorder(product):
            return
        factor = product.factors[place]
        if not self._has(whole, claim):
            is_followed = self._may_extend(product, place, claim)
        else:
            is_alike = self._segments.get((whole, claim)) == product.elements_before(place)
            is_followed = is_alike or self._may_reform(product, place, claim)
        if is_followed:
            self.made_of[whole].append(product)
            self._segments.setdefault((whole, claim), product.elements_before(place))
            chosen[claim] = place
            self._claim(whole, claim, factor)
            self._claim(factor, claim)
        elif self._has(whole, claim) and self._is_only_data(product, place, claim):
            self._claim(factor, claim, whole)  # Propagation moves the data, and goes on.

    def _follow_edge(self, product: Product, claim: Claim) -> None:
        """A shard_map keeps the major factor for its own axes. Other axes pass on the minor one."""
        node, inside = product.side.node, product.factors[-1]
        assert node.op is not None
        is_open = set(claim.axes).isdisjoint(node.op.origin.manual)
        if is_open and len(product.factors) == 2 and product not in self.made_of[product.whole]:
            self.made_of[product.whole].append(product)
            self._claim(product.whole, claim, inside)
            self._claim(inside, claim)

    def _is_even(self, dimension: Dimension, claim: Claim) -> bool:
        return divides(dimension.length, self._parts(claim))

    def _is_only_data(self, product: Product, place: int, claim: Claim) -> bool:
        is_even = self._is_even(product.factors[place], claim)
        return is_even and not self._is_learned(product.side.node)

    def _may_extend(self, product: Product, place: int, claim: Claim) -> bool:
        """Whether a claim on a factor should pass to the dimension that it is merged into."""
        whole = product.whole
        needs_order = any(side.node.name not in JOINS for side in whole.whole_at)
        if place and needs_order and self._is_even(product.factors[place], claim):
            return False
        return self.split_factors[product.side].keys() >= {*self.on.get(whole, ())}

    def _may_reform(self, product: Product, place: int, claim: Claim) -> bool:
        """Whether a dimension that is split already should take the form that a factor needs."""
        whole, factor = product.whole, product.factors[place]
        if not self._is_even(factor, claim):
            is_slight = claim.role is not Role.FEATURES and self.dimensions.is_slight(
                [factor], whole
            )
            if is_slight and self._pads_more(product, place, claim):
                return False
        elif place and not self._is_worth_interleaving(whole, product.side.node, claim):
            return False
        if place and self.made_of[whole] and claim.role is Role.ROWS:
            return self._interleave_major(whole, product.elements_before(place), claim)
        return True

    def _pads_more(self, product: Product, place: int, claim: Claim) -> bool:
        length, whole, parts = product.factors[place].length, product.whole, self._parts(claim)
        return padded(length, parts) * (whole.length // length) > padded(whole.length, parts)

    def _interleave_major(self, whole: Dimension, count: int, claim: Claim) -> bool:
        """Where rows were merged with tokens and are then cut into tiles, interleaves the rows."""
        merged = next((each for each in self.made_of[whole] if isinstance(each, Product)), None)
        if merged is None or self.split_factors[merged.side].get(claim) != 0:
            return False
        major = merged.factors[0]
        if self._segments.get((major, claim)) == count:
            return True
        if self.made_of[major] or not divides(major.length, count * self._parts(claim)):
            return False
        length, self._segments[major, claim] = major.length // count, count
        self.made_of[major].append([Piece(i * length, length, None) for i in range(count)])
        return True

    def _suits(self, whole: Dimension, pieces: Sequence[Piece], side: Side, claim: Claim) -> bool:
        """Whether each device should hold a block of each piece, rather than one of the whole."""
        parts, dimensions = self._parts(claim), [piece.dimension for piece in pieces]
        are_claimed = all(
            self._has(each, claim) or self._is_beyond(each, claim) for each in dimensions
        )
        is_alike = len({piece.length for piece in pieces}) == 1
        grows = sum(padded(piece.length, parts) for piece in pieces) > padded(whole.length, parts)
        if claim.role is Role.TOKENS or any(other != claim for other in self.on.get(whole, ())):
            return False
        if not self._has(whole, claim):
            from_data = self._lineage.from_data.issuperset(side.node.inputs)
            return are_claimed or (claim.role is Role.ROWS and from_data and not grows)
        if list(map(_span, pieces)) in map(_spans, self.made_of[whole]):
            return True
        if is_alike and self._segments.get((whole, claim)) == len(pieces):
            return True
        is_merged = any(isinstance(each, Product) for each in self.made_of[whole])
        if is_merged and claim.role is Role.ROWS:
            return is_alike and self._interleave_major(whole, len(pieces), claim)
        is_slight = self.dimensions.is_slight(filter(None, dimensions), whole)
        if claim.role is Role.FEATURES:
            return not is_slight
        if grows and (is_slight or not is_alike):
            return False
        return self._is_worth_interleaving(whole, side.node, claim)

    def _follow_join(self, side: Side, known: Dimension, claim: Claim) -> None:
        node, through_updates = side.node, known.through_updates
        if claim.role is not Role.FEATURES and self._lineage.from_data.isdisjoint(node.inputs):
            return
        whole, pieces = self.dimensions.joined(side, through_updates)
        if whole is None:
            return
        tiling = self.dimensions.tiling(side, through_updates)
        if tiling and self._suits(whole, tiling, side, claim):
            if len({piece.length for piece in tiling}) == 1:
                self._segments.setdefault((whole, claim), len(tiling))
            self.made_of[whole].append(tiling)
            long = pieces
        else:
            longest = max(piece.length for piece in pieces)
            is_shift = 2 * longest > whole.length or claim.role is Role.TOKENS
            if not (self._has(whole, claim) or is_shift):
                return
            splits_all = claim.role is Role.TOKENS or (tiling and claim.role is Role.FEATURES)
            least = self._parts(claim) if splits_all else whole.length // 2 + 1
            long = [piece for piece in pieces if piece.length >= least]
        self._claim(whole, claim, known)
        for piece in long:
            if piece.dimension is not None and not self._is_beyond(piece.dimension, claim):
                self._claim(piece.dimension, claim, whole)
        self.along[node, side.dim] = None

    def _follow_across(self, side: Side, known: Dimension, claim: Claim) -> None:
        """A scan or a convolution can work on blocks. Past anything else, the claim goes on."""
        node = side.node
        if node.name == "conv_general_dilated" and claim.role is not Role.TOKENS:
            return
        if sides := blocked_sides(side, self._parts(claim), self._lineage.from_data):
            self.along[node, sides[0].dim] = None
        elif claim.role is not Role.FEATURES and side.array < len(node.inputs):
            rank = max(len(side.value.shape), 2)
            results = enumerate(node.outputs, len(node.inputs))
            sides = [Side(node, i, side.dim) for i, v in results if len(v.shape) >= rank]
            lengths = range(self._parts(claim), known.length) if claim.role is Role.TOKENS else ()
            sides = [
                each
                for each in sides
                if not each.factors
                if (length := each.value.shape[each.dim]) == known.length or length in lengths
            ]
        for other in sides:
            dimension = self.dimensions.of(other.value, other.dim, known.through_updates)
            self._claim(dimension, claim, known)


def _span(piece: Piece) -> tuple[int, int]:
    return piece.start, piece.length


def _spans(parts: Product | Sequence[Piece]) -> list[tuple[int, int]]:
    return [] if isinstance(parts, Product) else list(map(_span, parts))
