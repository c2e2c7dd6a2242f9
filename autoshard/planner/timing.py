"""A program's time: a roofline for each kernel, beside a queue of collectives for each link."""

import math
from collections import defaultdict
from dataclasses import dataclass

import jax.numpy as jnp

from autoshard.ir.collectives import Move, named_axes
from autoshard.ir.flops import ATTENTION, PRODUCTS, flops
from autoshard.ir.graph import Op, Value
from autoshard.planner.hardware import Hardware
from autoshard.planner.kernels import Fused, Kernel, updates_in_place
from autoshard.planner.links import Links

_MEMORY_EFFICIENCY = {"gpu": 0.85, "tpu": 0.85, "cpu": 1.0}
_ATTENTION_EFFICIENCY = 0.7
"""A fused attention kernel's rate, as a share of a large product's."""
_TILE = {"gpu": 64, "tpu": 128, "cpu": 8}
"""Each dimension of a product costs as much as the next multiple of this."""
_ELEMENTWISE_SHARE = {"gpu": 1 / 32, "tpu": 1 / 64, "cpu": 1 / 4}
"""The rate of other arithmetic, as a share of the peak for products."""


@dataclass(frozen=True)
class Timing:
    """`communication` is only what compute does not hide. `flops` counts products alone."""

    compute: float = 0.0
    communication: float = 0.0
    flops: int = 0

    @property
    def seconds(self) -> float:
        return self.compute + self.communication

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(
            self.compute + other.compute,
            self.communication + other.communication,
            self.flops + other.flops,
        )

    def __mul__(self, runs: int) -> "Timing":
        return Timing(runs * self.compute, runs * self.communication, runs * self.flops)


def _relative_rate(op: Op, platform: str) -> float:
    """By default a GPU multiplies float32 as TF32, and a TPU as bfloat16."""
    width = max(value.dtype.itemsize for value in op.inputs[:2])
    if platform == "cpu":
        return min(1.0, 4 / width)
    if width > 4 or (width == 4 and "HIGHEST" in str(op.params.get("precision"))):
        return 1 / 16 if platform == "gpu" else 1 / 6
    return 2 / width if platform == "gpu" else 1.0


def _padding(op: Op, tile: int) -> float:
    if op.name != "dot_general":
        return 1.0
    (summed, _), (batched, _) = op.params["dimension_numbers"]
    lhs, rhs = op.inputs[0].shape, op.inputs[1].shape
    batch, depth = (math.prod(lhs[dim] for dim in dims) for dims in (batched, summed))
    if not batch * depth:
        return 1.0
    rows, columns = sorted(math.prod(shape) // (batch * depth) for shape in (lhs, rhs))
    tiles = (rows, max(tile // 8, 1)), (columns, tile), (depth, tile)
    return math.prod(-(-length // size) * size / max(length, 1) for length, size in tiles)


def product_flops(op: Op) -> int:
    """A kernel that autoshard cannot see into counts only if it declares its cost."""
    if op.name in PRODUCTS or op.name in ATTENTION:
        return flops(op)
    return getattr(op.params.get("cost_estimate"), "flops", 0)


def _kernel_seconds(kernel: Kernel, work: int, hardware: Hardware) -> float:
    op, platform = kernel.op, hardware.platform
    if not kernel.writes:
        return 0.0
    moved = sum(kernel.reads.values()) + sum(value.nbytes for value in kernel.writes)
    if updates_in_place(op):
        moved = 3 * sum(value.nbytes for value in op.inputs[1:])
    arithmetic = kernel.elements / (hardware.flops * _ELEMENTWISE_SHARE[platform])
    if work:
        rate = hardware.flops * hardware.efficiency
        if op.name in PRODUCTS:
            rate *= _relative_rate(op, platform) / _padding(op, _TILE[platform])
        else:
            rate *= _ATTENTION_EFFICIENCY
        arithmetic = work / rate
    traffic = moved / (hardware.memory_bandwidth * _MEMORY_EFFICIENCY[platform])
    # A CPU's core both computes and waits for memory, and does little of the two at once.
    return hardware.kernel_seconds + (
        arithmetic + traffic if platform == "cpu" else max(arithmetic, traffic)
    )


def unfused_seconds(op: Op, hardware: Hardware) -> float:
    """If it were a kernel of its own, less the time that it takes to start one."""
    reads = {value: value.nbytes for value in op.inputs}
    elements = sum(math.prod(value.shape) for value in op.outputs)
    seconds = _kernel_seconds(Kernel(op, reads, elements), product_flops(op), hardware)
    return max(seconds - hardware.kernel_seconds, 0.0)


def _axes(op: Op, links: Links) -> tuple[str, ...]:
    return tuple(axis for axis in named_axes(op) if axis in links.sizes)


def _wire_bytes(kernel: Kernel, platform: str) -> int:
    """XLA:CPU sums bfloat16 as float32."""
    widens = platform == "cpu" and kernel.collective in (Move.ALL_REDUCE, Move.REDUCE_SCATTER)
    return sum(v.nbytes * (2 if widens and v.dtype == jnp.bfloat16 else 1) for v in kernel.writes)


def time_program(fused: Fused, links: Links) -> Timing:
    """Kernels run in order, and each waits for the collectives whose results it reads."""
    hardware = links.hardware
    now = compute = 0.0
    work = 0
    ready: dict[Value, float] = {}
    free_at: dict[bool, float] = defaultdict(float)  # By whether the links leave the node.
    # XLA combines all-reduces, until one's result is needed. Those of a group start up once.
    combining: dict[tuple[str, ...], set[Value]] = {}
    for kernel in fused.kernels:
        start = max([now, *(ready[value] for value in kernel.reads if value in ready)])
        if combining:
            combining = {a: g for a, g in combining.items() if g.isdisjoint(kernel.reads)}
        if kind := kernel.collective:
            axes = _axes(kernel.op, links)
            seconds = links.seconds(kind, _wire_bytes(kernel, hardware.platform), axes)
            if kind is Move.ALL_REDUCE:
                seconds -= links.seconds(kind, 0, axes) if axes in combining else 0.0
                combining.setdefault(axes, set()).update(kernel.writes)
            link = links.crosses_nodes(axes)
            free_at[link] = max(start, free_at[link]) + seconds
            ready.update(dict.fromkeys(kernel.writes, free_at[link]))
            if hardware.platform == "cpu":  # The cores that compute also do the copying.
                now = free_at[link]
            continue
        if kernel.regions:
            inner = [time_program(region, links) for region in kernel.regions]
            timing = max(inner, key=lambda timing: timing.seconds) * kernel.trips
        else:
            done = product_flops(kernel.op)
            timing = Timing(links.crowding * _kernel_seconds(kernel, done, hardware), 0.0, done)
        now, compute, work = start + timing.seconds, compute + timing.compute, work + timing.flops
    return Timing(compute, max(max([now, *free_at.values()]) - compute, 0.0), work)
