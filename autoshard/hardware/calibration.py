"""Measures this machine's CPU devices, for estimates that hold here."""

import os
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autoshard.errors import ShardingError
from autoshard.hardware.chips import Hardware
from autoshard.ir.collectives import Move, ring_traffic

_AXIS = "devices"
# These sizes are guesses at what gives steady times within a few seconds.
_REPEATS = 8
_ROUNDS = 7
_SIDE = 256
_LARGE = 2**18
"""Elements in an array that is too large for a core's own caches, with all the devices at work."""

_Operation = Callable[[jax.Array], jax.Array]


def _seconds(mesh: Mesh, operation: _Operation, shape: tuple[int, ...]) -> float:
    """What `operation` takes while every device runs it: the least of several rounds."""

    def repeated(x: jax.Array) -> jax.Array:
        for _ in range(_REPEATS):
            x = lax.optimization_barrier(operation(x))
        return x

    spec = PartitionSpec(_AXIS)
    ones = np.ones((mesh.size * shape[0], *shape[1:]), np.float32)
    x = jax.device_put(ones, NamedSharding(mesh, spec))
    mapped = jax.shard_map(repeated, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(mapped).lower(x).compile({"xla_disable_hlo_passes": "cse_barrier_expander"})
        )
    times = timeit.repeat(lambda: compiled(x).block_until_ready(), number=1, repeat=_ROUNDS)
    return min(times) / _REPEATS


def calibrate() -> Hardware:
    """Times products, memory and collectives on this process's CPU devices, for a few seconds.

    Pass the result as `hardware=`. Whatever else the machine is doing meanwhile slows it.
    """
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        raise ShardingError(
            f"calibrate measures CPU devices, and these are {devices[0].device_kind}. Estimates "
            "take an accelerator's figures from its name, or from a Hardware that you describe."
        )
    mesh, count = Mesh(np.array(devices), (_AXIS,)), len(devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    crowding = max(count / (cores or 1), 1)

    def seconds(operation: _Operation, *shape: int) -> float:
        return _seconds(mesh, operation, shape) / crowding

    def summed(x: jax.Array) -> jax.Array:
        return lax.psum(x, _AXIS)

    figures = {
        "flops": 2 * _SIDE**3 / seconds(lambda x: x @ x / _SIDE, _SIDE, _SIDE),
        # Two reads and a write, of four bytes an element.
        "memory_bandwidth": 3 * 4 * _LARGE / seconds(lambda x: x + jnp.flip(x), _LARGE),
    }
    if count > 1:
        sent = ring_traffic(Move.ALL_REDUCE, 4 * _LARGE, count)
        figures["latency"] = seconds(summed, 1) / (2 * (count - 1))
        figures["link_bandwidth"] = sent / seconds(summed, _LARGE)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // count
    return Hardware.named(
        "cpu", name="this machine's CPU", memory_bytes=memory, cores=cores, **figures
    )
