"""Reads a plan off a partitioned step."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from autoshard.capture.step import Captured
from autoshard.passes.compile import Partitioned
from autoshard.passes.pipeline.script import Send, write_script
from autoshard.report.evidence import Evidence
from autoshard.report.pipeline import read_pipeline, read_transfers
from autoshard.report.plan import Plan
from autoshard.report.traffic import read_traffic


def read_plan(
    captured: Captured,
    partitioned: Partitioned,
    mesh: Mesh,
    lowering: str,
    *,
    hardware: Any,
    donated: Collection[int],
    returned: Sequence[int],
    input_shardings: Sequence[NamedSharding],
    shaped_shardings: Callable[[], tuple[Any, ...]],
    compile_programs: Callable[[], list[jax.stages.Compiled]],
) -> Plan:
    """`donated` numbers the step's inputs, and `returned` the outputs that its programs make."""
    platform = mesh.devices.flat[0].platform
    collectives, movers, fallbacks = read_traffic(partitioned, platform, lowering == "jit")
    leaves, pipeline = captured.leaves, None
    names = [leaf.name for leaf in leaves]
    if staged := partitioned.staged:
        spans_processes = len({device.process_index for device in mesh.devices.flat}) > 1
        sends = (s for s in write_script(staged, spans_processes).steps if isinstance(s, Send))
        transfers = read_transfers(staged, sends, captured.definition.source)
        collectives += transfers
        leaves, pipeline = staged.stacked.leaves, read_pipeline(staged, transfers)
    return Plan(
        mesh,
        lowering,
        dict(zip(names, input_shardings, strict=True)),
        tuple(leaves[index].name for index in partitioned.batch),
        collectives,
        fallbacks,
        (*partitioned.notes, *captured.context.all_notes()),
        pipeline,
        _evidence=Evidence(
            captured,
            partitioned,
            mesh,
            hardware,
            donated,
            returned,
            input_shardings,
            [*movers, *[None] * (len(collectives) - len(movers))],
        ),
        _shardings=shaped_shardings,
        _compile=compile_programs,
    )
