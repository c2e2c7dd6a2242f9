"""What one step costs: memory and time, read off its per-device programs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax.sharding import Mesh

from autoshard.ir.collectives import COLLECTIVES
from autoshard.ir.flops import flops
from autoshard.ir.graph import Graph, Value
from autoshard.ir.leaves import Leaf, Role
from autoshard.passes.compile import Partitioned
from autoshard.passes.pipeline.schedules import Timed, make_orders, simulate
from autoshard.planner.hardware import Hardware, as_hardware, hardware_of
from autoshard.planner.kernels import fuse
from autoshard.planner.kinds import Kind, mark_gradients, mark_weights
from autoshard.planner.links import Links


@dataclass(frozen=True)
class Memory:
    """Bytes on one device at the moment when it holds most.

    Attributes:
        activations: These include the batch, and state that is no parameter, such as a cache.
        gathered_weights: Whole copies of parameters that are stored in shards.
    """

    parameters: int
    gradients: int
    optimizer_state: int
    activations: int
    gathered_weights: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Estimate:
    """One step's cost. The seconds of compute, communication and idling are the busiest stage's.

    Attributes:
        stages: The memory of one device of each stage; one entry without a pipeline.
        communication_seconds: Only what compute does not hide.
        timeline: A pipeline's tasks, in seconds from the step's start.
        tokens: In the whole batch, if it holds integers of shape (rows, length).
        flops: Of one device of the busiest stage, recomputation included.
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


def _seconds(graph: Graph, links: Links) -> tuple[float, float]:
    compute = communication = 0.0
    for kernel in fuse(graph).kernels:
        op, hardware = kernel.op, links.hardware
        if op.regions:
            inner, runs = _seconds(op.regions[-1], links), op.params.get("length", 1)
            compute, communication = compute + runs * inner[0], communication + runs * inner[1]
        elif op.name in COLLECTIVES:
            communication += links.seconds(op.name, op.outputs[0].nbytes, op.params["axes"])
        else:
            moved = sum(value.nbytes for value in (*kernel.reads, *kernel.writes))
            compute += max(flops(op) / hardware.flops, moved / hardware.memory_bandwidth)
    return compute, communication


def _memory(graph: Graph, held: Collection[Value], kinds: dict[Value, Kind]) -> Memory:
    kernels, now = fuse(graph).kernels, [0] * len(Kind)
    last = {value: kernel for kernel in kernels for value in (*kernel.writes, *kernel.reads)}
    for value in {*graph.inputs, *held}:
        now[kinds.get(value, Kind.ACTIVATION)] += value.nbytes
    peak = list(now)
    for kernel in kernels:
        for value in kernel.writes:
            now[kinds.get(value, Kind.ACTIVATION)] += value.nbytes
        peak = max(peak, list(now), key=sum)
        for value in (*kernel.reads, *kernel.writes):
            if last[value] is kernel and value not in held:
                now[kinds.get(value, Kind.ACTIVATION)] -= value.nbytes
    return Memory(*peak)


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
) -> Estimate:
    """`leaves` and `donated` describe the captured step's inputs, and `returned` its outputs."""
    hardware = hardware_of(mesh.devices.flat[0]) if hardware is None else as_hardware(hardware)
    links, graph, staged = Links.of(mesh, hardware), partitioned.local, partitioned.staged
    leaves = staged.stacked.leaves if staged else leaves
    kinds = dict.fromkeys(graph.inputs, Kind.ACTIVATION)
    for index, value in enumerate(graph.inputs):
        if leaves[index].role is Role.OPTIMIZER:
            kinds[value] = Kind.OPTIMIZER
        elif partitioned.placed and index in partitioned.placed.weights:
            kinds[value] = Kind.PARAMETER
    if staged is None:
        mark_weights(graph, kinds)
        mark_gradients(graph, [graph.outputs[i] for i in returned], kinds)
        held = {value for index, value in enumerate(graph.inputs) if index not in donated}
        compute, exposed = _seconds(graph, links)
        memory, work = (_memory(graph, held, kinds),), sum(map(flops, graph.ops))
        return Estimate(
            hardware, memory, compute + exposed, compute, exposed, (), _tokens(partitioned), work
        )
    shape, tasks = staged.shape, [p for p in staged.programs if p.work]
    times = {p: _seconds(p.graph, links) for p in tasks}
    timeline = simulate(
        make_orders(staged.schedule, shape.stages, shape.chunks, shape.microbatches),
        {p.work: sum(times[p]) for p in tasks if p.work},
        {p.work: {s.work for s in p.sources.values() if s.work} for p in tasks if p.work},
        shape.microbatches,
    )
    stages = []
    for stage in range(shape.stages):
        held = {v for v, s in zip(staged.inputs, staged.input_stages, strict=True) if s == stage}
        peaks = (_memory(p.graph, held, kinds) for p in staged.programs if p.stage == stage)
        stages.append(max(peaks, key=lambda m: m.total, default=Memory(0, 0, 0, 0, 0)))
    share = shape.microbatches / shape.stages
    return Estimate(
        hardware,
        tuple(stages),
        max(timed.end for timed in timeline),
        share * sum(compute for compute, _ in times.values()),
        share * sum(exposed for _, exposed in times.values()),
        tuple(timeline),
        _tokens(partitioned),
        round(share * sum(flops(op) for p in tasks for op in p.graph.ops)),
    )
