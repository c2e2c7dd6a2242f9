"""Settles a pipeline's numbers, and which scans over stacked layers it cuts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from autoshard.ir.flops import flops
from autoshard.ir.graph import Graph, Value
from autoshard.ir.leaves import Leaf, Role, covered_leaves
from autoshard.ir.origin import Phase
from autoshard.ir.placement import AxisSizes
from autoshard.passes.pipeline.options import Shape, chunks_for_each_stage, microbatch_count
from autoshard.passes.pipeline.stacks import Stacked, cut_stack
from autoshard.rules.elementwise import ELEMENTWISE
from autoshard.rules.manual import ENTER
from autoshard.strategies import Pipeline

_KEEP_A_WEIGHT = ("constraint", "optimization_barrier", ENTER)
_WORTH_CUTTING = 0.25
"""The least work of a further stack, as a share of the costliest one's."""


@dataclass
class _Stack:
    """The inputs that a scan slices, with those of other models that have the same paths."""

    layers: int
    paths: set[str]
    inputs: list[int]
    flops: int = 0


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


def model_weights(leaves: Sequence[Leaf], batch: Collection[int]) -> dict[int, Leaf]:
    """The inputs that may be the model's, frozen ones included."""
    return {
        index: leaf
        for index, leaf in enumerate(leaves)
        if leaf.role in (Role.PARAMETER, Role.PLAIN, Role.STATE) and index not in batch
    }


def _find_stacks(graph: Graph, weights: Mapping[int, Leaf]) -> list[_Stack]:
    """The costliest first."""
    sources = weight_sources(graph, weights)
    stacks: list[_Stack] = []
    for op in graph.ops:
        if op.name != "scan" or op.origin.phase is Phase.BACKWARD:
            continue
        sliced, layers = (
            op.inputs[op.params["constants"] + op.params["carried"] :],
            op.params["length"],
        )
        if found := [sources[v] for v in sliced if v in sources and len(v.shape) > 2]:
            paths = {weights[index].model_path or weights[index].name for index in found}
            stack = next((s for s in stacks if s.layers == layers and s.paths & paths), None)
            if stack is None:
                stacks.append(stack := _Stack(layers, paths, []))
            stack.inputs += [index for index in found if index not in stack.inputs]
            stack.flops += flops(op)
    return sorted(stacks, key=lambda stack: -stack.flops)


def _may_add_chunks(pipeline: Pipeline, stages: int, rows: int) -> bool:
    can_interleave = (pipeline.microbatches or rows) % stages == 0
    return pipeline.chunks is None and (
        pipeline.schedule == "gpipe"
        or (pipeline.schedule in ("auto", "interleaved") and can_interleave)
    )


def shape_pipeline(
    graph: Graph,
    leaves: Sequence[Leaf],
    carried: dict[int, int],
    batch: Collection[int],
    pipeline: Pipeline,
    stages: int,
    rows: int,
    sizes: AxisSizes,
) -> tuple[Shape, Stacked]:
    """Several stacks, like an encoder and a decoder, each go round the stages as chunks.

    Args:
        rows: How many of the batch's rows one device has.
    """
    chunks, split = chunks_for_each_stage(pipeline, stages), pipeline.split
    weights = model_weights(leaves, batch)
    if isinstance(split, str):
        weights = {index: weights[index] for index in covered_leaves(split, weights)}
    stacks = (
        [] if stages * chunks == 1 or isinstance(split, Mapping) else _find_stacks(graph, weights)
    )
    stacked = Stacked.uncut(graph, leaves, carried)
    if stacks:
        large = [stack for stack in stacks if stack.flops >= _WORTH_CUTTING * stacks[0].flops]
        total = len(large) if len(large) > 1 and _may_add_chunks(pipeline, stages, rows) else chunks
        each, left = divmod(total, len(large))
        if left or any(stack.layers % (stages * each) for stack in large):
            large, each, total = stacks[:1], chunks, chunks
        inputs, chunks = [index for stack in large for index in stack.inputs], total
        stacked = cut_stack(graph, leaves, carried, inputs, stages, each, sizes)
    return Shape(stages, chunks, microbatch_count(pipeline, stages, chunks, rows)), stacked
