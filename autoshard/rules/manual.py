"""The edges of a user's shard_map, and the collectives inside it.

These rules are for the axes that the shard_map leaves open, time above all. Its own axes lie on
the major factor of each dimension outside, and on nothing inside.
"""

from autoshard.ir.graph import Op
from autoshard.rules.registry import falling_back, rule_for
from autoshard.rules.rule import Rule, Split, all_but, along, rule_from_labels

ENTER, LEAVE = "enter_shard_map", "leave_shard_map"
EDGES = (ENTER, LEAVE)
_FIRST = ((0,),)


def edge_split(op: Op, rule: Rule) -> Split:
    """An edge's split before any other axis has spread. The shard_map's factors come first."""
    own = [axes for axes in op.params["dims"] if axes]
    return (*own, *[()] * (len(rule.sizes) - len(own)))


@rule_for(*EDGES)
def _edge(op: Op) -> Rule:
    outside, inside = (*op.inputs, *op.outputs) if op.name == ENTER else (*op.outputs, *op.inputs)
    sizes: list[int] = []
    major, minor = {}, {}
    for dim, axes in enumerate(op.params["dims"]):
        if axes:
            major[dim] = (len(sizes),)
            sizes.append(outside.shape[dim] // max(inside.shape[dim], 1))
    for dim, length in enumerate(inside.shape):
        if length > 1:
            minor[dim] = (len(sizes),)
            sizes.append(length)
    dims = range(len(inside.shape))
    outer = tuple((*major.get(dim, ()), *minor.get(dim, ())) for dim in dims)
    inner = tuple(minor.get(dim, ()) for dim in dims)
    operand, result = (outer, inner) if op.name == ENTER else (inner, outer)
    return Rule(tuple(sizes), (operand,), (result,), linear=_FIRST)


@rule_for("psum", "psum_invariant", "pmax", "pmin")
def _reduce(op: Op) -> Rule:
    if not all(isinstance(axis, str) for axis in op.params["axes"]):
        return falling_back(op, f"{op.name} also reduces a dimension of its own")
    return along(op, linear=_FIRST if op.name.startswith("psum") else ())


@rule_for("ppermute", "pbroadcast")
def _copy(op: Op) -> Rule:
    return along(op, linear=_FIRST)


@rule_for("axis_index")
def _position(op: Op) -> Rule:
    return along(op)


@rule_for("all_to_all")
def _exchange(op: Op) -> Rule:
    return along(op, [op.params["split_axis"], op.params["concat_axis"]], linear=_FIRST)


@rule_for("all_gather", "all_gather_invariant", "reduce_scatter")
def _gather_or_scatter(op: Op) -> Rule:
    scatters = op.name == "reduce_scatter"
    dim = op.params["scatter_dimension" if scatters else "all_gather_dimension"]
    whole = all_but(len((op.inputs if scatters else op.outputs)[0].shape), [dim])
    part = whole if op.params["tiled"] else [label for label in whole if label is not None]
    operand, result = (whole, part) if scatters else (part, whole)
    return rule_from_labels(op, [operand], [result], linear=_FIRST)
