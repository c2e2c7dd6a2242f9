"""Tells a step's weights, per-example work and update apart, by what flows where."""

import math
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp

from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.ir.origin import Phase
from autoshard.passes.flow import Flow, Kind, Node

_CUTS = frozenset({"slice", "dynamic_slice", "unstack", "squeeze"})
_REARRANGEMENTS = frozenset(
    {"reshape", "transpose", "broadcast_in_dim", "convert_element_type", "copy"}
)


def _phase(node: Node) -> Phase:
    return node.op.origin.phase if node.op else Phase.OUTSIDE


def nodes_serving(flow: Flow, per_example: Collection[Node]) -> set[Node]:
    """`per_example`, and the nodes that lead to it other than through an update.

    They need weights whole. The rest, the update above all, can work on shards.
    """
    from_gradients: set[Value] = set()
    updates = set()
    for node in flow.nodes:
        if node.kind is Kind.INPUT:
            continue
        if _phase(node) is Phase.BACKWARD or not from_gradients.isdisjoint(node.operands):
            from_gradients.update(node.results)
            if _phase(node) is Phase.OUTSIDE:
                updates.add(node)
    serving, pending = set(per_example), list(per_example)
    while pending:
        node = pending.pop()
        for value in node.operands if node.kind is not Kind.INPUT else ():
            producer = flow.producers.get(value)
            if producer is not None and producer not in serving and producer not in updates:
                serving.add(producer)
                pending.append(producer)
    return serving


def find_parameters(
    flow: Flow, leaves: Sequence[Leaf], serving: Collection[Node], batch: Collection[int]
) -> list[int]:
    """What Flax calls parameters and, in plain pytrees, the float arrays that examples meet."""

    def is_weight(index: int, role: Role) -> bool:
        node = flow.nodes[index]
        is_float = jnp.issubdtype(node.results[0].dtype, jnp.inexact)
        return role is Role.PARAMETER or (
            role in (Role.PLAIN, Role.CLOSURE) and is_float and node in serving
        )

    return [i for i, leaf in enumerate(leaves) if i not in batch and is_weight(i, leaf.role)]


def _passes_shards(flow: Flow, node: Node, index: int) -> bool:
    """Whether a node is better done on a weight's shard, before the gather."""
    if node.kind is not Kind.OP:
        return node.kind is not Kind.INPUT and bool(node.results)
    assert node.op is not None
    operand, result = node.operands[0], node.results[0] if node.results else None
    if index or result is None:
        return False
    if node.op.name in _CUTS:
        return True
    if node.op.name == "convert_element_type" and result.nbytes <= operand.nbytes:
        return True
    # What a scan saves for the backward pass is stacked, so it had better be a shard.
    is_saved = any(user.kind is Kind.STACKED for user, _ in flow.consumers.get(result, ()))
    return (
        is_saved
        and node.op.name in _REARRANGEMENTS
        and math.prod(result.shape) == math.prod(operand.shape)
    )


def shard_path(flow: Flow, weight: Value, ends: Collection[Node] = ()) -> Iterator[Node]:
    """The nodes that a weight's shard can pass through on its way to being gathered."""
    pending, seen = [weight], set()
    while pending:
        for node, index in flow.consumers.get(pending.pop(), ()):
            if node not in seen and node not in ends and _passes_shards(flow, node, index):
                seen.add(node)
                yield node
                pending += node.results


def surviving_dims(flow: Flow, weight: Value, path: Collection[Node]) -> list[int]:
    """The dimensions that no scan or slice on the path cuts, as a stack of layers is cut."""

    def survives(start: int) -> bool:
        pending, seen = [(weight, start)], set()
        while pending:
            value, dim = pending.pop()
            for node, index in flow.consumers.get(value, ()):
                if node in path and node not in seen:
                    seen.add(node)
                    if not (factors := node.rule.operands[index][dim]):
                        return False
                    for result, dims in zip(node.results, node.rule.results, strict=True):
                        pending += [
                            (result, d) for d, held in enumerate(dims) if factors[0] in held
                        ]
        return True

    return [dim for dim, length in enumerate(weight.shape) if length > 1 and survives(dim)]
