"""Tells which of a step's inputs are the batch and which are weights. Every pass asks here."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from autoshard.ir.forms import Padding
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.loops import scanned_operands
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Axes, Shape
from autoshard.passes.analysis.flow import NodeKind, build_flow
from autoshard.passes.analysis.lineage import (
    Lineage,
    is_lookup,
    is_product,
    is_split_by_hand,
    spreads,
)
from autoshard.rules.elementwise import ELEMENTWISE
from autoshard.rules.manual import ENTER


@dataclass(frozen=True)
class Inputs:
    """A graph's inputs, by their numbers.

    Attributes:
        carried: For each output that is state, the input that it replaces.
        batch: The inputs to split as the batch, each with the dimension of its rows.
        data: The batch or, where no strategy needs one, what the model is probably applied to.
        weights: What Flax calls parameters, and the other arrays that the model applies: plain,
            frozen or quantised ones.
        buffers: The other float arrays outside the optimizer's state, like statistics and caches.
        is_regular: Whether `regularize` is done with the graph. It fills in the rest.
        given_shapes: The shapes that the caller gives, of the inputs that are padded on the way in.
        split_inside: The weights that are split only once the step has padded them, each with that
            dimension and its axes.
        padding: What is held longer than it is.
    """

    leaves: Sequence[Leaf]
    carried: Mapping[int, int]
    batch: Mapping[int, int] = field(default_factory=dict)
    data: Sequence[int] = ()
    weights: Sequence[int] = ()
    buffers: Sequence[int] = ()
    is_regular: bool = False
    given_shapes: Mapping[int, Shape] = field(default_factory=dict)
    split_inside: Mapping[int, tuple[int, Axes]] = field(default_factory=dict)
    padding: Sequence[Padding] = ()

    @property
    def model(self) -> list[int]:
        """The weights and the buffers: all that a stage may hold, or a value be learned from."""
        return sorted((*self.weights, *self.buffers))

    def lineage(self, graph: Graph) -> Lineage:
        return Lineage(build_flow(graph, self.carried), (graph.inputs[i] for i in self.data))


def _is_applied(lineage: Lineage, weight: Value, by_broadcast: bool) -> bool:
    """Whether it reaches a product or is a table, perhaps unpacked and scaled, outside any update.

    Args:
        by_broadcast: Whether it also counts if it is spread over a larger array, as a bias is.
    """
    is_float = jnp.issubdtype(weight.dtype, jnp.inexact)
    pending, seen = [weight], {weight}
    while pending:
        value = pending.pop()
        for node, index in lineage.flow.consumers.get(value, ()):
            if node.kind is NodeKind.INPUT or lineage.is_update(node):
                continue
            # A mask of the loss scales the first cotangent, which then meets products.
            if not is_float and node not in lineage.forward:
                continue
            meets_data = not lineage.from_data.isdisjoint(node.inputs)
            is_table = is_lookup(node) and index == 0 and (is_float or weight.dtype.itemsize == 1)
            # Packed integers grow as they are unpacked, too.
            is_spread = (is_float or meets_data) and (
                spreads(node, value) or is_split_by_hand(node)
            )
            if is_product(node) or (is_table and meets_data) or (by_broadcast and is_spread):
                return True
            if not meets_data or (by_broadcast and is_float):
                onward = [result for result in node.outputs if result.shape and result not in seen]
                seen.update(onward)
                pending += onward
    return False


def with_weights(graph: Graph, inputs: Inputs) -> Inputs:
    """`inputs`, whose data is known, with the rest sorted into weights and buffers."""
    # Flax labels most models throughout, and then no flow need be built.
    lineage = functools.cache(lambda: inputs.lineage(graph))

    def is_weight(role: Role, value: Value) -> bool:
        if jnp.issubdtype(value.dtype, jnp.inexact) and role is Role.STATE:
            # Statistics and caches are floats too, but they are vectors, or the step replaces them.
            is_kept = len(value.shape) > 1 and not lineage().flow.producers[value].is_replaced
            return is_kept and _is_applied(lineage(), value, by_broadcast=False)
        if jnp.issubdtype(value.dtype, jnp.inexact):
            return _is_applied(lineage(), value, by_broadcast=True)
        is_bytes = jnp.issubdtype(value.dtype, jnp.integer) and value.dtype.itemsize == 1
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return not is_key and _is_applied(lineage(), value, is_bytes and len(value.shape) > 1)

    weights, buffers = [], []
    for index, (leaf, value) in enumerate(zip(inputs.leaves, graph.inputs, strict=True)):
        if index in inputs.data or leaf.role is Role.OPTIMIZER:
            continue
        if leaf.role is Role.PARAMETER or (value.shape and is_weight(leaf.role, value)):
            weights.append(index)
        elif value.shape and jnp.issubdtype(value.dtype, jnp.inexact):
            buffers.append(index)
    return dataclasses.replace(inputs, weights=weights, buffers=buffers)


_KEEP_A_WEIGHT = ("constraint", "optimization_barrier", ENTER)


def weight_sources(graph: Graph, weights: Collection[int]) -> dict[Value, int]:
    """The values that are one of the `weights`, perhaps cast or scaled, each with its input."""
    sources = {graph.inputs[index]: index for index in weights}
    for op in graph.ops:
        if op.name in _KEEP_A_WEIGHT:
            pairs = zip(op.inputs, op.outputs, strict=True)
            sources |= {new: sources[old] for old, new in pairs if old in sources}
        elif op.name in ELEMENTWISE:
            alike = [v for v in op.inputs if v in sources and v.shape == op.outputs[0].shape]
            if alike:
                sources[op.outputs[0]] = sources[alike[0]]
    return sources


def layer_scans(graph: Graph, weights: Collection[int]) -> Iterator[tuple[Op, list[int]]]:
    """Each forward scan over stacked matrices, with those of the `weights` that it slices."""
    sources = weight_sources(graph, weights)
    for op in graph.ops:
        if op.name == "scan" and op.phase is not Phase.BACKWARD:
            sliced = [value for value in scanned_operands(op) if value in sources]
            if any(len(value.shape) > 2 for value in sliced):
                yield op, list(dict.fromkeys(sources[value] for value in sliced))
