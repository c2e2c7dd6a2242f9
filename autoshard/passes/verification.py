"""Checks each pass's output, if the environment has AUTOSHARD_VERIFY=1. The tests set it."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.placement import Axes, AxisSizes, Placement, group_size
from autoshard.ir.printer import format_type
from autoshard.ir.time_axis import TIME
from autoshard.ir.verifier import InvalidProgram, verify
from autoshard.passes.flow import Node, build_flow
from autoshard.passes.layout import Layout
from autoshard.passes.pipeline.programs import StageProgram


def _is_on() -> bool:
    return os.environ.get("AUTOSHARD_VERIFY") == "1"


@contextlib.contextmanager
def _after(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidProgram as error:
        raise InvalidProgram(f"After {name}: {error}") from None


def checked(name: str, graph: Graph, sizes: AxisSizes) -> Graph:
    """`graph`, which the pass `name` made."""
    if _is_on():
        with _after(name):
            verify(graph, sizes)
    return graph


def _check_placement(value: Value, placement: Placement, sizes: AxisSizes) -> None:
    axes = (*placement.axes, *placement.partial)
    is_valid = (
        len(placement.dims) == len(value.shape)
        and len(set(axes)) == len(axes)
        and set(axes) <= set(sizes)
        and not any(
            length % group_size(held, sizes)
            for length, held in zip(value.shape, placement.dims, strict=True)
        )
    )
    if not is_valid:
        raise InvalidProgram(f"{format_type(value)} cannot lie as {placement} on {dict(sizes)}")


def _factor_axes(node: Node, placements: Iterable[Placement], sizes: AxisSizes) -> dict[int, Axes]:
    """The axes on each factor of the node's rule, on which all its arrays must agree."""
    rule, found = node.rule, dict[int, Axes]()
    for dims, placement in zip((*rule.operands, *rule.results), placements, strict=True):
        for factors, held in zip(dims, placement.dims, strict=True):
            left = [axis for axis in held if sizes[axis] > 1]
            for factor in factors:
                own: Axes = ()
                while left and group_size(own, sizes) < rule.sizes[factor]:
                    own += (left.pop(0),)
                if found.setdefault(factor, own) != own:
                    raise InvalidProgram(f"one factor is split over {found[factor]} and {own}")
            if left:
                raise InvalidProgram(f"{placement} splits a dimension that its rule keeps whole")
    return found


def _check_node(node: Node, layout: Layout) -> None:
    rule, sizes = node.rule, layout.sizes
    needed = [layout.needed[use] for use in node.uses]
    made = [layout.of(value) for value in node.results]
    for value, placement in zip((*node.operands, *node.results), (*needed, *made), strict=True):
        _check_placement(value, placement, sizes)
    split = _factor_axes(node, (*needed, *made), sizes)
    passing = {axis for placement in needed for axis in placement.partial if sizes[axis] > 1}
    for axis in passing:
        group = tuple(i for i, placement in enumerate(needed) if axis in placement.partial)
        if group not in rule.linear and group != (rule.accumulator,):
            raise InvalidProgram(f"it is not linear in the operands {group}, which are partial")
    for dims, placement in zip(rule.results, made, strict=True):
        present = {factor for factors in dims for factor in factors}
        due = passing.union(*(split.get(f, ()) for f in rule.reductions if f not in present))
        if not rule.runs_once and due != {a for a in placement.partial if sizes[a] > 1}:
            raise InvalidProgram(f"a result lies as {placement}, but is partial over {due}")


def check_layout(graph: Graph, layout: Layout) -> None:
    """Each placement is possible, and each operation's agree with its rule."""
    for node in build_flow(graph, {})[0].nodes if _is_on() else ():
        with _after(f"place, at {node.op.name if node.op else 'an input or a result'}"):
            _check_node(node, layout)


def check_shards(graph: Graph, layout: Layout, local: Graph) -> None:
    """The per-device graph takes and returns the shards that the layout describes."""
    if not _is_on():
        return
    checked("partition", local, layout.sizes)
    placements = [*map(layout.of, graph.inputs)]
    placements += [layout.needed[graph, position] for position in range(len(graph.outputs))]
    wholes, shards = (*graph.inputs, *graph.outputs), (*local.inputs, *local.outputs)
    for whole, placement, shard in zip(wholes, placements, shards, strict=True):
        shape = placement.local_shape(whole.shape, layout.sizes)
        if (shard.shape, shard.dtype) != (shape, whole.dtype):
            raise InvalidProgram(
                f"After partition: {format_type(shard)} is no shard of {format_type(whole)} as "
                f"{placement}"
            )


def _check_time(ops: Iterable[Op], is_repeated: bool) -> None:
    for op in ops:
        if is_repeated and op.effectful:
            raise InvalidProgram(f"{op.name} would have its effect for each micro-batch")
        is_local = is_repeated and op.name in (Move.KEEP_SHARD, Move.KEEP_ON_FIRST)
        if isinstance(op.name, Move) and TIME in op.params["axes"] and not is_local:
            raise InvalidProgram(f"{op.name} over time is left, from {op.origin.source}")
        for region in op.regions:
            _check_time(region.ops, is_repeated or op.name == "microbatches")


def check_runnable(graph: Graph, sizes: AxisSizes, is_task: bool = False) -> None:
    """Time is left only in loops over the micro-batches, or in tasks, and they have no effects."""
    if _is_on():
        with _after("scheduling"):
            verify(graph, sizes)
            _check_time(graph.ops, is_task)


def check_programs(programs: list[StageProgram], inputs: set[Value], sizes: AxisSizes) -> None:
    """A pipeline's programs can run, get all that they take, and have each effect once."""
    effects: set[Op] = set()
    for program in programs if _is_on() else ():
        check_runnable(program.graph, sizes, is_task=program.work is not None)
        with _after(f"cutting the program {program.name!r}"):
            for value in program.graph.inputs:
                source = program.sources.get(value)
                if value not in (source.exports if source else inputs):
                    raise InvalidProgram(f"nothing gives it its {format_type(value)}")
            if not effects.isdisjoint(own := [op for op in program.ops if op.effectful]):
                raise InvalidProgram("another program has one of its effects too")
            effects.update(own)
