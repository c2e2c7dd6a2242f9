"""Finds what goes with a stack of layers, by propagating one more axis along it."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.placement import Constraint, Placement
from autoshard.ir.resizing import RESIZED
from autoshard.passes.analysis.flow import build_flow
from autoshard.passes.sharding.layout import Layout, layout_of
from autoshard.passes.sharding.propagation import AxisPropagation, initial_splits
from autoshard.rules.manual import EDGES
from autoshard.rules.registry import find_rule, rule_for
from autoshard.rules.rule import Rule, along, rule_from_labels

LAYERS = "<layers>"
LAYER_STACK = "layer_stack"


@rule_for(LAYER_STACK)
def _layer_stack(op: Op) -> Rule:
    """A scan seen from outside. Its carry passes from piece to piece, which stands as a sum."""
    constants, carried = op.params["constants"], op.params["carried"]
    operands, results = (
        [
            [LAYERS if i >= first and not d else None for d in range(len(v.shape))]
            for i, v in enumerate(side)
        ]
        for side, first in ((op.inputs, constants + carried), (op.outputs, carried))
    )
    return rule_from_labels(op, operands, results, reduce={LAYERS: "sum"})


@rule_for("keeping_whole")
def _keeping_whole(op: Op) -> Rule:
    return along(op, op.params["whole"])


def layers_dim(placement: Placement) -> int | None:
    return next((dim for dim, axes in enumerate(placement.dims) if LAYERS in axes), None)


def _runs_on_pieces(op: Op) -> bool:
    """Whether a copy on a piece of the operands gives that piece of the results."""
    if op.name in ("constraint", "optimization_barrier", "slice", *RESIZED):
        return True
    return op.name not in ("argmax", "argmin") and find_rule(op).local is None


def _as_seen(op: Op) -> Op:
    """The operation as the layers' axis may pass through it."""
    if op.name in EDGES:
        whole = tuple(dim for dim, axes in enumerate(op.params["dims"]) if axes)
        return dataclasses.replace(op, name="keeping_whole", params={"whole": whole})
    if op.name == "constraint":
        return dataclasses.replace(op, params={})
    if op.effectful or op.name == "shard_map" or not (op.regions or _runs_on_pieces(op)):
        return _opaque(op)
    regions = (r.with_ops(map(_as_seen, r.ops)) for r in op.regions)
    return op.rewired(op.inputs, regions=tuple(regions))


def _opaque(op: Op) -> Op:
    return dataclasses.replace(op, name="opaque", params={}, regions=())


def _is_over_layers(op: Op, depths: Collection[int]) -> bool:
    if op.name != "scan" or op.params["length"] not in depths:
        return False
    start, carried = op.params["constants"], op.params["carried"]
    return len(op.inputs) > start + carried or len(op.outputs) > carried


def _mixes_layers(op: Op, layout: Layout) -> bool:
    """Whether something inside a loop or branch needs more layers than one piece has."""
    for region in op.regions:
        uses: list[tuple[Op | Graph, Sequence[Value]]] = [(region, region.outputs)]
        uses += [(inner, inner.inputs) for inner in region.ops]
        for user, values in uses:
            if any(layout.needed[user, i] != layout.of(value) for i, value in enumerate(values)):
                return True
        if any(_mixes_layers(inner, layout) for inner in region.ops):
            return True
    return False


def spread_layers(
    graph: Graph, carried: Mapping[int, int], stack: Collection[int], count: int
) -> tuple[Sequence[Op], Layout]:
    """Each operation as propagation saw it, and where the axis lies if it splits `stack`.

    A loop that treats each layer alone, like Muon's iteration, lets the axis through.
    """
    depths, sizes = {graph.inputs[index].shape[0] for index in stack}, {LAYERS: count}
    seen = [
        dataclasses.replace(op, name=LAYER_STACK, regions=())
        if _is_over_layers(op, depths)
        else _as_seen(op)
        for op in graph.ops
    ]
    while True:
        flow = build_flow(graph.with_ops(seen), carried)
        pins = {
            flow.nodes[i]: Constraint.splitting(len(graph.inputs[i].shape), 0, (LAYERS,), "")
            for i in stack
        }
        splits = initial_splits(flow, pins)
        AxisPropagation(flow, splits, pins, LAYERS, [LAYERS], sizes).spread_annotations()
        layout = layout_of(flow, splits, {}, sizes)
        if not (mixing := {op for op in seen if _mixes_layers(op, layout)}):
            return seen, layout
        seen = [_opaque(op) if op in mixing else op for op in seen]
