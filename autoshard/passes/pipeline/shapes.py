"""Settles a pipeline's numbers, and which scans over stacked layers it cuts."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from autoshard.ir.flops import flops
from autoshard.ir.graph import Graph
from autoshard.ir.leaves import Leaf, Role, covered_leaves
from autoshard.ir.placement import divides, group_size
from autoshard.passes.analysis.batch import count_rows
from autoshard.passes.analysis.inputs import Inputs, layer_scans
from autoshard.passes.compilation import Compilation
from autoshard.passes.pipeline.options import (
    chunks_for_each_stage,
    microbatch_count,
    with_several_chunks,
)
from autoshard.passes.pipeline.stacks import Stacked, cut_stack
from autoshard.strategies import Pipeline

_WORTH_CUTTING = 0.25
"""The least work of a further stack, as a share of the costliest one's. It is a guess."""


@dataclass
class _Stack:
    """The inputs that a scan slices, with those of other models that have the same paths."""

    layers: int
    paths: set[str]
    inputs: list[int]
    flops: int = 0


def named_weights(inputs: Inputs) -> dict[int, Leaf]:
    """The model's inputs that have paths, and so can be cut between."""
    leaves = inputs.leaves
    return {
        index: leaves[index] for index in inputs.model if leaves[index].role is not Role.CLOSURE
    }


def _find_stacks(graph: Graph, weights: Mapping[int, Leaf]) -> list[_Stack]:
    """The costliest first."""
    stacks: list[_Stack] = []
    for scan, sliced in layer_scans(graph, weights):
        found, layers = [i for i in sliced if len(graph.inputs[i].shape) > 2], scan.params["length"]
        paths = {weights[index].model_path or weights[index].name for index in found}
        stack = next((s for s in stacks if s.layers == layers and s.paths & paths), None)
        if stack is None:
            stacks.append(stack := _Stack(layers, paths, []))
        stack.inputs += [index for index in found if index not in stack.inputs]
        stack.flops += flops(scan)
    return sorted(stacks, key=lambda stack: -stack.flops)


def _may_add_chunks(pipeline: Pipeline, stages: int, rows: int) -> bool:
    schedule = with_several_chunks(pipeline)
    has_groups = not schedule.works_in_groups or (pipeline.microbatches or rows) % stages == 0
    return pipeline.chunks is None and schedule.takes_any_chunks and has_groups


def cut_stacks(step: Compilation) -> None:
    """Cuts scans over stacked layers into one for each chunk, and counts the micro-batches.

    Several stacks, like an encoder and a decoder, each go round the stages as chunks.

    Input: the whole graph.
    Output: a graph and inputs with a part of each stacked leaf for each stage; `step.stacked`,
    which maps to them; and `step.microbatches`.
    Example: on two stages, `scan(x, w)` over four layers becomes `scan(scan(x, w0), w1)`.
    """
    pipeline, (graph, inputs) = step.request.pipeline, (step.graph, step.inputs)
    assert pipeline is not None
    stages, weights = math.prod(step.stage_sizes.values()), named_weights(inputs)
    devices = group_size(step.request.batch_axes, step.mesh_sizes)
    rows = -(-count_rows(graph.inputs, inputs.batch) // devices) or 1
    chunks = chunks_for_each_stage(pipeline, stages)
    if isinstance(pipeline.split, str):
        weights = {index: weights[index] for index in covered_leaves(pipeline.split, weights)}
    may_cut = stages * chunks > 1 and not isinstance(pipeline.split, Mapping)
    step.uncut = graph, inputs, list(step.notes)
    step.stacked = Stacked.uncut(graph, inputs, chunks)
    if may_cut and (stacks := _find_stacks(graph, weights)):
        large = [stack for stack in stacks if stack.flops >= _WORTH_CUTTING * stacks[0].flops]
        total = len(large) if len(large) > 1 and _may_add_chunks(pipeline, stages, rows) else chunks
        each, left = divmod(total, len(large))
        if left or not all(divides(stack.layers, stages * each) for stack in large):
            large, each, total = stacks[:1], chunks, chunks
        seeds = [index for stack in large for index in stack.inputs]
        cut = cut_stack(graph, inputs, seeds, stages, each, step.mesh_sizes)
        step.stacked = dataclasses.replace(cut, chunks=total)
        step.graph, step.inputs = cut.graph, cut.renumbered(inputs)
    step.microbatches = microbatch_count(pipeline, stages, step.stacked.chunks, rows)
