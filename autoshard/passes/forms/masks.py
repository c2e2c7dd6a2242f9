"""Finds the padding that a node would sum over, and what must stand there instead."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from autoshard.ir.flops import ATTENTION
from autoshard.ir.forms import Form, Forms
from autoshard.ir.operations import Intrinsic
from autoshard.passes.analysis.flow import Node
from autoshard.rules.gather_scatter import SCATTERS
from autoshard.rules.rule import dim_of

_EXTREMES = {"argmax": "max", "argmin": "min"}


class Sharing(NamedTuple):
    """Two factors of a node: one whose elements are repeated, and one that its copies share out."""

    major: int
    shared: int


class Mask(NamedTuple):
    """Puts the identity of `reduction` into one dimension of an operand.

    Attributes:
        drops_copies: Whether it also replaces an element's further copies.
        copies_dim: If copies share the dimension out, where they lie.
    """

    dim: int
    reduction: str
    drops_copies: bool = False
    copies_dim: int | None = None


def identity_of(reduction: str, dtype: Any) -> np.ndarray:
    """The element that changes nothing in a "sum", "product", "max" or "min"."""
    if reduction in ("sum", "product"):
        return np.asarray(reduction == "product").astype(dtype)
    if dtype == np.bool_:
        return np.asarray(reduction == "min")
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(
            jnp.iinfo(dtype).max if reduction == "min" else jnp.iinfo(dtype).min, dtype
        )
    most = np.asarray(np.inf).astype(dtype)
    most = most if np.isinf(most) else np.asarray(jnp.finfo(dtype).max, dtype)
    return most if reduction == "min" else -most


def _mixed_operands(node: Node) -> Sequence[int]:
    if node.name == "gather":
        return ()  # It reads only what the indices name.
    if node.name in SCATTERS:
        return (2,)
    if node.name in ATTENTION:
        return [i for i, v in enumerate(node.inputs) if jnp.issubdtype(v.dtype, jnp.floating)]
    return range(len(node.inputs))


def _dropping_indices(node: Node, operands: Sequence[Forms]) -> list[tuple[int, int]]:
    """The operand and dimensions in which a negative index leaves a row out, whatever it holds.

    Indices are smaller than the rows, and those may be with their experts.
    """
    if node.name == Intrinsic.ROUTED_DOT:
        return [(2, 0)] if node.rule.operands[2][0] else []
    if node.op is None or node.name != "scatter-add" or any(operands[0]):
        return []
    _, indices, updates = node.inputs
    drops = node.op.params["mode"] != GatherScatterMode.CLIP and indices.dtype.kind == "i"
    if not drops or indices.size >= updates.size or not indices.shape[-1]:
        return []
    summed = [[factor] for factor in node.rule.reductions]
    return [(1, dim) for dim, factors in enumerate(node.rule.operands[1]) if [*factors] in summed]


def masks_for(
    node: Node, factors: Sequence[Form | None], operands: Sequence[Forms], sharing: Sharing | None
) -> Iterator[tuple[int, Mask]]:
    """Each operand and its masks, of a node whose factors and operands have these forms."""
    rule, major = node.rule, sharing.major if sharing else None
    reductions = dict(rule.reductions)
    for operand, dim in _dropping_indices(node, operands):
        factor, held = rule.operands[operand][dim][0], operands[operand][dim]
        if held is not None and not held.has_copies and held.rows == 1:
            reductions.pop(factor, None)
            if held.has_padding:
                yield operand, Mask(dim, "max")
    for factor, reduction in reductions.items():
        is_kept = all(any(factor in own for own in dims) for dims in rule.results)
        if (form := factors[factor]) is None or is_kept:
            continue
        # Copies that share out another factor each do work of their own.
        drops_copies = form.has_copies and factor != major
        reduction = _EXTREMES.get(node.name, reduction)
        for operand in _mixed_operands(node) if form.has_padding or drops_copies else ():
            dims = rule.operands[operand]
            for dim, own in enumerate(dims):
                if factor in own and (held := operands[operand][dim]) is not None:
                    copies_dim = dim_of(dims, major) if held.rows > 1 else None
                    yield operand, Mask(dim, reduction, drops_copies, copies_dim)
