"""From a traced step and its candidates to the trials of the best."""

import dataclasses
import operator
from collections.abc import Collection, Sequence

from jax.sharding import Mesh
from rich.filesize import decimal

from autoshard.errors import NothingFitsError
from autoshard.ir.graph import Graph
from autoshard.planner.auto.choice import Choice
from autoshard.planner.auto.probe import CONTEXT, EXPERTS, TENSOR, Probe
from autoshard.planner.auto.profile import Profile
from autoshard.planner.auto.sketch import Sketch, Sketcher
from autoshard.planner.auto.space import Space
from autoshard.planner.auto.trials import Trial
from autoshard.planner.hardware import Hardware

_OPERATIONS = 40_000
"""How many a search may partition in all."""
_FEWEST_PLANS, _MOST_PLANS = 2, 16
_TRIPS = 10
"""A loop counts for up to this many trips, as a pipeline copies it for each chunk."""


def _operations(graph: Graph) -> int:
    trips = (min(op.params.get("length", 1), _TRIPS) for op in graph.ops if op.regions)
    inside = (sum(map(_operations, op.regions)) for op in graph.ops if op.regions)
    return len(graph.ops) + sum(map(operator.mul, trips, inside))


def plan_budget(graph: Graph) -> int:
    """How many candidates may be planned in full. The deeper a model, the better its sketches."""
    return min(max(_OPERATIONS // max(_operations(graph), 1), _FEWEST_PLANS), _MOST_PLANS)


def with_node_size(hardware: Hardware, mesh: Mesh) -> Hardware:
    """CPU devices form a node if they share a process."""
    processes = len({device.process_index for device in mesh.devices.flat})
    together = mesh.size // processes if hardware.platform == "cpu" else mesh.size
    return dataclasses.replace(hardware, node_size=hardware.node_size or together)


def sketch_all(
    space: Space,
    choices: Sequence[Choice],
    hardware: Hardware,
    limit: int,
    donated: Collection[int],
    bypassed: Collection[int],
) -> dict[Choice, Sketch]:
    """A sequence is split only for want of rows or of memory, since rows split for less."""
    structure, request = space.structure, space.request
    devices = choices[0].devices(tuple(dict(choices[0].shape)))

    def sketches(choices: Sequence[Choice]) -> dict[Choice, Sketch]:
        fields = {TENSOR: "tensor", CONTEXT: "context", EXPERTS: "experts"}
        wanted = [role for role, name in fields.items() if any(getattr(c, name) for c in choices)]
        probe = Probe(structure, request, devices, wanted)
        profile = Profile(structure, probe, hardware, donated, bypassed)
        sketch = Sketcher(structure, profile, hardware)
        return {choice: sketch(choice) for choice in choices}

    plain = [choice for choice in choices if choice.context == request.context_axes]
    if len(plain) < len(choices) and structure.rows % devices == 0:
        found = sketches(plain)
        if any(2 * sketch.peak_bytes <= limit for sketch in found.values()):
            return found
    return sketches(choices)


def nothing_fits(
    leanest: Trial, layout: str, limit: int, remedies: Sequence[str]
) -> NothingFitsError:
    memory = leanest.memory
    parts = sorted(vars(memory).items(), key=lambda part: -part[1])
    taken = ", ".join(f"{name.replace('_', ' ')} {decimal(size)}" for name, size in parts if size)
    if parts[0][0] == "activations":
        remedies = ["recompute activations with remat", "shrink the batch", *remedies]
    return NothingFitsError(
        f"No layout fits in {decimal(limit)} a device. The least memory that would do is "
        f"{decimal(memory.total)} ({memory.total} bytes), with {layout}: {taken}. Raise "
        f"{', '.join(['memory_limit', *remedies])}, or use more devices."
    )
