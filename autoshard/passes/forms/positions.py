"""Operations that count or name positions, when those are no longer the elements' own numbers."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from autoshard.ir.forms import Form, Forms, held_shape
from autoshard.ir.graph import Op
from autoshard.passes.analysis.flow import Node
from autoshard.rules.gather_scatter import SCATTERS, Indexing, as_signed, read_indexing
from autoshard.rules.generators import bits_at

INDEXING = ("gather", *SCATTERS)


def looked_up_factors(node: Node) -> list[int]:
    """The factors of a gather's or scatter's operand that its indices pick from freely."""
    assert node.op is not None
    how, dims = read_indexing(node.op), node.rule.operands[0]
    return [factor for component in how.looked_up for factor in dims[how.targets[component]]]


def indices_into(op: Op, how: Indexing, forms: Forms, indices: Any) -> Any:
    """The indices for an operand held in `forms`. One out of range never reaches the padding."""
    drops = op.params["mode"] == GatherScatterMode.FILL_OR_DROP
    components = list(jnp.unstack(as_signed(indices), axis=-1))
    for number, index in enumerate(components):
        if (form := forms[how.targets[number]]) is None:
            continue
        if number in how.own_rows:
            assert op.attributes.own_rows is not None
            dim, repeats = op.attributes.own_rows[number] or (0, 1)
            place = lax.broadcasted_iota(index.dtype, index.shape, dim)
            moved = lax.div(place, index.dtype.type(repeats))
        elif number in how.looked_up:
            moved = jnp.clip(index, 0, form.length - 1)
        else:
            continue
        in_range = (index >= 0) & (index < form.length)
        components[number] = jnp.where(in_range, moved, -1) if drops else moved
    return jnp.stack(components, axis=-1)


def _element_numbers(form: Form | None, shape: Sequence[int], dim: int, dtype: Any) -> Any:
    if form is None or form.is_in_order:
        return lax.broadcasted_iota(dtype, shape, dim)
    numbers = np.maximum(form.elements.array, 0).astype(dtype)
    return lax.broadcast_in_dim(numbers, shape, (dim,))


def counts_in_order(iota: Op, forms: Forms) -> bool:
    form = forms[iota.params["dimension"]]
    return form is None or form.is_in_order


def iota_in(op: Op, forms: Forms) -> Any:
    """Each position gets the number of the element that it holds."""
    (result,), dim = op.outputs, op.params["dimension"]
    return _element_numbers(forms[dim], held_shape(result.shape, forms), dim, result.dtype)


def keeps_its_bits(op: Op, forms: Forms) -> bool:
    """Whether each random element keeps its row-major index, from which its bits follow."""
    drawn = forms[len(op.inputs[0].shape) :]
    return not any(drawn[1:]) and all(form is None or form.is_in_order for form in drawn)


def random_bits_in(op: Op, forms: Forms, keys: Any) -> Any:
    """Each position gets the bits that its element has on one device."""
    (result,), first = op.outputs, keys.ndim
    shape = held_shape(result.shape, forms)
    numbers = [_element_numbers(forms[d], shape, d, np.uint32) for d in range(first, len(shape))]
    return bits_at(keys, numbers, result.shape[first:], result.dtype)
