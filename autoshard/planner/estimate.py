"""What one step costs: memory and time, read off its per-device programs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax.sharding import Mesh

from autoshard.ir.graph import Graph, without_dead_ops
from autoshard.ir.leaves import Leaf
from autoshard.passes.compile import Partitioned
from autoshard.passes.pipeline.schedules import Timed
from autoshard.passes.pipeline.script import write_script
from autoshard.planner.hardware import Hardware, as_hardware, hardware_of
from autoshard.planner.kernels import Fused, fuse
from autoshard.planner.kinds import Kinds, find_kinds
from autoshard.planner.links import Links
from autoshard.planner.memory import Memory, bytes_of, heap, into_donated
from autoshard.planner.pipeline import stage_memory, time_pipeline
from autoshard.planner.timing import time_program


@dataclass(frozen=True)
class Estimate:
    """One step's cost. The seconds of compute, communication and idling are the busiest stage's.

    Attributes:
        stages: The memory of one device of each stage; one entry without a pipeline.
        communication_seconds: Only what compute does not hide.
        timeline: A pipeline's tasks, in seconds from the step's start.
        tokens: In the whole batch, if it holds integers of shape (rows, length).
        flops: Of the products on one device of the busiest stage, recomputation included.
    """

    hardware: Hardware
    stages: tuple[Memory, ...]
    step_seconds: float
    compute_seconds: float
    communication_seconds: float
    timeline: tuple[Timed, ...]
    tokens: int | None
    flops: int

    @property
    def memory(self) -> Memory:
        """Of the fullest device."""
        return max(self.stages, key=lambda memory: memory.total)

    @property
    def peak_bytes(self) -> int:
        return self.memory.total

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.hardware.memory_bytes

    @property
    def idle_seconds(self) -> float:
        return max(self.step_seconds - self.compute_seconds - self.communication_seconds, 0.0)

    @property
    def tokens_per_second(self) -> float | None:
        """Over all the devices."""
        return self.tokens / self.step_seconds if self.tokens and self.step_seconds else None


def _program_memory(fused: Fused, kinds: Kinds, donated: Collection[int]) -> Memory:
    """XLA reserves a program's inputs and outputs for as long as it runs."""
    inputs, outputs = fused.graph.inputs, fused.graph.outputs
    in_place = into_donated(outputs, (inputs[index] for index in donated))
    reserved = [*inputs, *(value for value in outputs if value not in in_place)]
    return bytes_of(reserved, kinds) + heap(fused, kinds)


def _tokens(partitioned: Partitioned) -> int | None:
    batch = (partitioned.whole.inputs[index] for index in partitioned.batch)
    texts = [v for v in batch if len(v.shape) == 2 and jnp.issubdtype(v.dtype, jnp.integer)]
    return max((value.shape[0] * value.shape[1] for value in texts), default=None)


def estimate(
    partitioned: Partitioned,
    mesh: Mesh,
    hardware: Hardware | str | None,
    *,
    leaves: Sequence[Leaf],
    donated: Collection[int],
    returned: Sequence[int],
    carried: Mapping[int, int],
) -> Estimate:
    """The keywords describe the captured step's inputs, and which outputs its programs make."""
    hardware = hardware_of(mesh.devices.flat[0]) if hardware is None else as_hardware(hardware)
    timeline: tuple[Timed, ...] = ()
    if staged := partitioned.staged:
        kinds, script = (
            find_kinds(partitioned, staged.stacked.leaves, staged.stacked.carried),
            write_script(staged),
        )
        fused = {program: fuse(program.graph, hardware.platform) for program in staged.programs}
        given = {staged.inputs[part] for index in donated for part in staged.stacked.inputs[index]}
        stages = stage_memory(staged, script, fused, kinds, given)
        links = Links.of(mesh, hardware, staged.axes)
        seconds, timing, timeline = time_pipeline(staged, script, fused, links)
    else:
        local, kinds = partitioned.local, find_kinds(partitioned, leaves, carried)
        outputs = tuple(local.outputs[position] for position in returned)
        kernels = fuse(without_dead_ops(Graph(local.inputs, local.ops, outputs)), hardware.platform)
        stages = (_program_memory(kernels, kinds, donated),)
        timing = time_program(kernels, Links.of(mesh, hardware))
        seconds = timing.seconds
    return Estimate(
        hardware,
        stages,
        seconds,
        timing.compute,
        timing.communication,
        timeline,
        _tokens(partitioned),
        timing.flops,
    )
