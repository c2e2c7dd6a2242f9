"""Reads a plan off a partitioned step."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from autoshard.capture.step import Captured
from autoshard.passes.compilation import Compilation
from autoshard.report.evidence import Evidence
from autoshard.report.padding import padding_note
from autoshard.report.pipeline import read_pipeline, read_transfers
from autoshard.report.plan import Plan
from autoshard.report.traffic import read_collectives, read_fallbacks


def read_plan(
    captured: Captured,
    compilation: Compilation,
    mesh: Mesh,
    *,
    donated: Collection[int],
    input_shardings: Sequence[NamedSharding],
    shaped_shardings: Callable[[], tuple[Any, ...]],
    compile_programs: Callable[[], list[jax.stages.Compiled]],
) -> Plan:
    """`donated` numbers the captured step's inputs."""
    platform, lowering = compilation.target.platform, compilation.target.lowering
    found = read_collectives(compilation, platform, lowering == "jit")
    collectives, movers = [each for each, _ in found], [mover for _, mover in found]
    names, pipeline = [leaf.name for leaf in captured.leaves], None
    if staged := compilation.staged:
        transfers = read_transfers(compilation, staged)
        collectives += transfers
        pipeline = read_pipeline(compilation.inputs, staged, transfers)
    every_mover = [*movers, *[None] * (len(collectives) - len(movers))]
    notes = dict.fromkeys((*compilation.placement_notes, *compilation.notes))
    notes |= dict.fromkeys(map(padding_note, compilation.inputs.padding))
    return Plan(
        mesh,
        lowering,
        dict(zip(names, input_shardings, strict=True)),
        tuple(compilation.inputs.leaves[index].name for index in compilation.inputs.batch),
        collectives,
        read_fallbacks(compilation.layout, found),
        (*notes, *captured.context.all_notes()),
        pipeline,
        _evidence=Evidence(captured, compilation, mesh, donated, input_shardings, every_mover),
        _shardings=shaped_shardings,
        _compile=compile_programs,
    )
