"""Measures what each padded or repeated dimension adds to a step's arithmetic."""

from collections import defaultdict

from autoshard.ir.flops import ATTENTION, PRODUCTS, flops
from autoshard.ir.forms import Padding, held_shape
from autoshard.ir.loops import runs
from autoshard.ir.time_axis import TIME
from autoshard.passes.compilation import Compilation
from autoshard.passes.forms.claims import Role
from autoshard.passes.forms.dimensions import Dimension
from autoshard.passes.forms.holding import Holding

_KINDS = {Role.ROWS: "rows", Role.TOKENS: "tokens", Role.FEATURES: "features"}


def _wasted_shares(step: Compilation, holding: Holding) -> dict[Dimension, float]:
    """The share of the products' FLOPs that each dimension adds."""
    added: dict[Dimension, float] = defaultdict(float)
    total = 0.0
    for op, count, _ in runs(step.graph):
        if op not in holding.nodes or not (op.name in PRODUCTS or op.name in ATTENTION):
            continue
        node = holding.nodes[op]
        pairs = zip((*op.inputs, *op.outputs), holding.at(node), strict=True)
        held = tuple(value.like(held_shape(value.shape, forms)) for value, forms in pairs)
        work = flops(op.rewired(held[: len(op.inputs)], held[len(op.inputs) :]))
        grown = [
            holding.dimensions.of_factors[node, factor]
            for factor, form in enumerate(holding.factor_forms(node))
            if form and form.size > form.length
        ]
        total += count * work
        for dimension in grown:
            added[dimension] += count * (work - flops(op)) / len(grown)
    return {dimension: extra / (total or 1) for dimension, extra in added.items()}


def find_padding(step: Compilation, holding: Holding) -> tuple[Padding, ...]:
    """One entry for each length that is held longer. Repeated layers share theirs."""
    shares, leaves = _wasted_shares(step, holding), step.inputs.leaves
    names = {value: leaf.name for value, leaf in zip(step.graph.inputs, leaves, strict=True)}
    order = {node: position for position, node in enumerate(step.flow.nodes)}
    found: dict[tuple[object, ...], Padding] = {}
    for dimension, (claim, *_) in holding.forms.claims.on.items():
        if (form := holding.forms.of(dimension)) is None or form.size <= form.length:
            continue
        nodes = (node for node, _ in dimension.factors if node.op is not None)
        first = min(nodes, key=order.__getitem__, default=None)
        padding = Padding(
            kind=_KINDS[claim.role],
            length=form.length,
            padded_length=form.size,
            axes=tuple(axis for axis in claim.axes if axis != TIME),
            leaf=next((names[value] for value, _ in dimension.values if value in names), ""),
            source=(first.op.origin if first and first.op else step.definition).source,
            wasted_flops=0.0,
        )
        is_merged = holding.forms.claims.made_of[dimension]
        if is_merged and not (padding.leaf or shares.get(dimension)):
            continue  # Its parts tell of it.
        key = padding.kind, form.length, form.size, padding.axes
        padding = found.get(key, padding)
        found[key] = padding._replace(wasted_flops=padding.wasted_flops + shares.get(dimension, 0))
    return tuple(found.values())
