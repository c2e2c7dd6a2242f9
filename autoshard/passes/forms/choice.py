"""Gives each dimension the form whose equal blocks are the split that is claimed of it."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from autoshard.ir.forms import Form, joined_form, padded_form, product_form
from autoshard.ir.placement import divides, padded
from autoshard.passes.forms.claims import Claims, Role
from autoshard.passes.forms.dimensions import Dimension, Product, Side
from autoshard.passes.forms.sharing import sharable, shares_all_work

_ALIGNMENTS = (128, 64, 32, 16, 8)
_ALIGNMENT_WASTE = 0.01
"""Matrix units are fastest on multiples of their tiles, so a long dimension gets a little more."""


class ChosenForms:
    """`of(dimension)` is its form, or None if it stays as the step wrote it, as the `plain` do."""

    def __init__(self, claims: Claims, plain: Collection[Dimension] = ()) -> None:
        self.claims, self._plain = claims, plain
        self.of, self._product = functools.cache(self._choose), functools.cache(product_form)
        self.major_of: dict[Dimension, Dimension] = {}  # For a factor that copies share out.
        self._shared: dict[Dimension, Form] = {}
        for dimension in claims.on:
            self._share(dimension)

    def _share(self, major: Dimension) -> None:
        """Repeats a dimension that its axes don't divide, if that wastes less than padding it.

        With 2 key-value heads on 4 devices, each is held twice, and each copy serves half of its
        query heads.
        """
        claims, blocks = self.claims, self.claims.blocks(major)
        is_simple = not claims.made_of[major] and claims.on[major][0].role is Role.FEATURES
        if divides(major.length, blocks) or not is_simple:
            return
        copies = blocks // math.gcd(major.length, blocks)
        waste = padded(major.length, blocks) / major.length
        groups = [
            group
            for group in sharable(claims.dimensions, major)
            if group not in claims.on and padded(group.length, copies) / group.length < waste
        ]
        # A node that pairs two such factors would see only each copy's own pairs.
        nodes = [node for group in (*groups, *self.major_of) for node, _ in group.factors]
        is_apart = bool(groups) and len(set(nodes)) == len(nodes)
        if is_apart and shares_all_work(claims.dimensions, major, groups):
            self.major_of |= dict.fromkeys(groups, major)
            self._shared[major] = Form.of(major.length, np.arange(major.length).repeat(copies))
            for group in groups:
                form = Form.in_order(group.length, padded(group.length, copies))
                self._shared[group] = form._replace(rows=copies)

    def _choose(self, dimension: Dimension) -> Form | None:
        length, blocks = dimension.length, self.claims.blocks(dimension)
        if dimension in self._shared or blocks == 1 or dimension in self._plain:
            return self._shared.get(dimension)
        for parts in self.claims.made_of[dimension]:
            if isinstance(parts, Product):
                form = self.merged(parts.side, [self.of(factor) for factor in parts.factors])
            else:
                forms = tuple(self.of(p.dimension) if p.dimension else None for p in parts)
                form = joined_form([piece.length for piece in parts], forms, blocks)
            if form is not None and divides(form.size, blocks):
                return form
        if not divides(length, blocks) and self.claims.has_role(dimension, Role.FEATURES):
            limit = length * (1 + _ALIGNMENT_WASTE)
            blocks *= next((n for n in _ALIGNMENTS if padded(length, blocks * n) <= limit), 1)
        return padded_form(length, blocks)

    def leading(self, side: Side) -> tuple[tuple[int, int], ...]:
        """The places and blocks of a merged dimension's split factors, unless only the first is."""
        claims = self.claims
        places = list(dict.fromkeys(claims.split_factors.get(side, {}).values()))
        if not any(places):
            return ()
        factors = (claims.dimensions.of_factors[side.node, side.factors[i]] for i in places)
        return tuple(zip(places, map(claims.blocks, factors), strict=True))

    def merged(self, side: Side, forms: Sequence[Form | None]) -> Form | None:
        """The form in which a node needs a merged dimension, if its factors have `forms`."""
        lengths, forms = [side.node.rule.sizes[factor] for factor in side.factors], list(forms)
        for place, form in enumerate(forms):
            if form is not None and form.rows > 1:  # Its rows are the copies of the one before.
                forms[place - 1], forms[place] = None, form._replace(rows=1)
        rest = side.value.shape[side.dim] // math.prod(lengths)
        return self._product((*lengths, rest), (*forms, None), self.leading(side))
