"""Keeps track of the new graph's values, and hands them out in the forms that uses need."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoshard.ir.forms import Form, Forms, elements_of, held_shape, positions_in
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.origin import Origin
from autoshard.ir.placement import Constraint, divides
from autoshard.passes.forms.claims import Role
from autoshard.passes.forms.holding import Holding
from autoshard.passes.forms.masks import Mask, identity_of
from autoshard.passes.forms.writer import Source, Writer


def _select(is_kept: np.ndarray, dims: tuple[int, int], identity: np.ndarray, x: Any) -> Any:
    mask = lax.broadcast_in_dim(is_kept if dims[0] < dims[1] else is_kept.T, x.shape, sorted(dims))
    return jnp.where(mask, x, identity)


class Converter(Writer):
    """Writes one graph or region. Arguments named `old` are values of the graph as it was."""

    def __init__(self, holding: Holding, origin: Origin) -> None:
        super().__init__(origin)
        self.holding = holding
        self._new: dict[Value, Value] = {}
        self._written: dict[Hashable, Value] = {}

    def like(self, old: Value) -> Value:
        """A new value with the shape in which `old` is made."""
        return old.like(held_shape(old.shape, self.holding.made_in(old)))

    def bind(self, old: Value, new: Value) -> None:
        """Makes `new` stand for `old`."""
        self._new[old] = new

    def bind_result(self, old: Value, new: Value) -> None:
        """The same, with zeros in the padding if a use needs them. All uses share that array."""
        forms = self.holding.made_in(old)
        masks = [Mask(dim, "sum") for dim in self.holding.zeroed_dims(old)]
        for mask in masks:
            new = self.masked(new, forms, mask)
        self._written |= {(new, forms[mask.dim], mask): new for mask in masks}
        self.bind(old, new)

    def operand(self, user: Op | Graph, index: int, old: Value) -> Value:
        """As the use needs it, masks included."""
        forms = self.holding.needed[user, index]
        new = self.in_forms(old, forms)
        for mask in self.holding.masks.get((user, index), ()):
            new = self.masked(new, forms, mask)
        return new

    def in_forms(self, old: Value, wanted: Sequence[Form | None]) -> Value:
        if old.literal is not None:
            return old
        new = self._new[old]
        for dim, (held, form) in enumerate(zip(self.holding.made_in(old), wanted, strict=True)):
            if held != form:
                if (key := (new, dim, held, form)) not in self._written:
                    self._written[key] = self._converted(old, new, dim, form)
                new = self._written[key]
        return new

    def _converted(self, old: Value, new: Value, dim: int, form: Form | None) -> Value:
        holding, length = self.holding, old.shape[dim]
        held, blocks = holding.made_in(old)[dim], holding.blocks(old, dim)
        positions = positions_in(held, elements_of(form, length))
        if not divides(length, blocks) and not (held and form) and self._is_matrix(old, dim, form):
            return self._by_another_dim(old, new, dim, positions, is_padding=form is not None)
        gives_rows = form is not None and holding.has_rows(old, dim)
        return self.take([Source(new, blocks)], dim, positions, blocks, gives_rows=gives_rows)

    def _is_matrix(self, old: Value, dim: int, wanted: Form | None) -> bool:
        """Whether it is a weight on its way from storage, or a gradient on its way there."""
        lineage = self.holding.dimensions.lineage
        is_gradient = wanted is None and old in lineage.gradients.values
        is_state = is_gradient or old not in lineage.from_data
        is_open = len(old.shape) > 1 and not self.origin.manual
        return is_state and is_open and bool(self.holding.feature_axes(old, dim))

    def _by_another_dim(
        self, old: Value, new: Value, dim: int, positions: np.ndarray, is_padding: bool
    ) -> Value:
        """Pads or unpads a dimension that can't be stored split, while another one is split."""
        holding, blocks = self.holding, self.holding.blocks(old, dim)
        dividing = (other for other, length in enumerate(new.shape) if divides(length, blocks))
        free = [other for other in dividing if not holding.feature_axes(old, other)]
        other = max(reversed(free), key=new.shape.__getitem__, default=None)
        if not is_padding:
            new = new if other is None else self.turn(new, dim, other)
            return self.take([Source(new, 1)], dim, positions, 1)
        new = self.take([Source(new, 1)], dim, positions, 1)
        new = new if other is None else self.turn(new, other, dim)
        axes = holding.feature_axes(old, dim)
        return self.constrain(
            new, Constraint.splitting(len(new.shape), dim, axes, "a padded split")
        )

    def masked(self, new: Value, forms: Forms, mask: Mask) -> Value:
        form = forms[mask.dim]
        assert form is not None
        if (key := (new, form, mask)) not in self._written:
            identity = identity_of(mask.reduction, new.dtype)
            is_kept = form.first_copies() if mask.drops_copies else form.elements.array >= 0
            if (major := mask.copies_dim) is None:
                self._written[key] = self.mask(new, mask.dim, is_kept, identity)
            else:
                rows = np.tile(is_kept.reshape(form.rows, -1), (new.shape[major] // form.rows, 1))
                select = functools.partial(_select, rows, (major, mask.dim), identity)
                self._written[key] = self.call(select, new)[0]
        return self._written[key]

    def across_copies(
        self, old: Value, new: Value, dim: int, copies: int, combine: Callable[..., Any]
    ) -> Value:
        """Gives each copy the combination of all, by doubling if their number allows it."""
        places, blocks = (
            np.arange(new.shape[dim]).reshape(-1, copies),
            self.holding.blocks(old, dim),
        )
        doubles, total = copies.bit_count() == 1, new
        for shift in range(1, copies):
            if not doubles or shift.bit_count() == 1:
                source = Source(total if doubles else new, blocks)
                other = self.take([source], dim, np.roll(places, shift, 1).ravel(), blocks)
                (total,) = self.call(combine, total, other)
        return total

    def whole_where_padded(self, old: Value, new: Value) -> Value:
        """One of the step's results, kept whole along rows or tokens that had been padded."""
        uneven = frozenset(
            dim
            for dim, length in enumerate(old.shape)
            if not divides(length, self.holding.blocks(old, dim))
            if not self.holding.has_role(old, dim, Role.FEATURES)
        )
        whole = Constraint(((),) * len(old.shape), closed=uneven, label="an unpadded result")
        return self.constrain(new, whole) if uneven else new
