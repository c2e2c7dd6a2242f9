"""Which rows of the batch each process brings, and the global arrays that they make."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autoshard.capture.local_rows import LocalRows
from autoshard.ir.placement import Axes, group_size
from autoshard.runtime.moving import from_host, move, within


class DataShards:
    """Processes share a shard if their devices, on any stage, work on some of the same rows.

    Attributes:
        of_process: Each process's shard.
        blocks: How many parts the devices cut a shard into.
    """

    def __init__(self, mesh: Mesh, batch_axes: Axes) -> None:
        leading = [mesh.axis_names.index(axis) for axis in batch_axes]
        grid = np.moveaxis(mesh.devices, leading, range(len(leading)))
        blocks = grid.reshape(group_size(batch_axes, mesh.shape), -1)
        groups: dict[int, list[int]] = {}
        for block in blocks:
            owners = {device.process_index for device in block}
            joined = sorted(owners.union(*(groups.get(process, ()) for process in owners)))
            groups |= dict.fromkeys(joined, joined)
        firsts = [groups[block[0].process_index][0] for block in blocks]
        if len(set(np.unique(firsts, return_counts=True)[1])) > 1:  # Loaders cut equal shards.
            firsts, groups = [0] * len(blocks), {process: [0] for process in groups}
        index = {first: i for i, first in enumerate(dict.fromkeys(firsts))}
        self.of_process = {process: index[group[0]] for process, group in groups.items()}
        self.count, self.blocks = len(index), len(blocks) // len(index)
        self._devices = sorted(grid.flat, key=lambda device: self.of_process[device.process_index])

    def rows_of(self, process: int, rows: int) -> slice:
        each = rows // self.count
        return slice(self.of_process[process] * each, (self.of_process[process] + 1) * each)

    @functools.cached_property
    def as_brought(self) -> NamedSharding:
        """Each device has all the rows of its process."""
        mesh = Mesh(np.reshape(self._devices, (self.count, -1)), ("shard", "copy"))
        return NamedSharding(mesh, PartitionSpec("shard"))


@functools.lru_cache(maxsize=1024)
def _serves(shards: DataShards, wanted: NamedSharding, shape: tuple[int, ...]) -> bool:
    """Whether every device wants only rows that its own process brings."""
    indices: dict[Any, Any] = dict(wanted.devices_indices_map(shape))
    return all(
        within(index[:1], (shards.rows_of(device.process_index, shape[0]),), shape[:1])
        for device, index in indices.items()
    )


@functools.lru_cache(maxsize=256)
def _without_gaps(counts: tuple[int, ...], whole: NamedSharding) -> Any:
    real = np.flatnonzero(np.arange(max(counts)) < np.array(counts)[:, None])
    return jax.jit(lambda rows: rows[real], out_shardings=whole)


@dataclass(frozen=True, eq=False)
class GlobalRows:
    """An array of the global batch, of which this process has `local`.

    Attributes:
        counts: The rows that each shard brings, if they differ and no fill evens them out.
    """

    local: LocalRows
    shape: tuple[int, ...]
    dtype: Any
    shards: DataShards
    counts: tuple[int, ...] = ()

    def _joined(self, host: np.ndarray) -> jax.Array:
        """On every device, from shards of unequal length."""
        most, brought = max(self.counts), self.shards.as_brought
        evened = np.pad(host, [(0, most - len(host)), *[(0, 0)] * (host.ndim - 1)])
        typed = jax.ShapeDtypeStruct((most * len(self.counts), *self.shape[1:]), self.dtype)
        rows = self.shards.rows_of(jax.process_index(), typed.shape[0])
        array = from_host(typed, brought, evened, (rows, *[slice(None)] * (host.ndim - 1)))
        assert isinstance(brought.mesh, Mesh)
        with jax.set_mesh(brought.mesh):
            return _without_gaps(self.counts, brought.update(spec=PartitionSpec()))(array)

    def placed(self, wanted: NamedSharding) -> jax.Array:
        host = np.asarray(self.local.rows, self.dtype)
        if self.counts:
            return move(self._joined(host), wanted)
        padded = (self.shape[0] // self.shards.count, *self.shape[1:])
        if host.shape != padded:
            widths = [(0, full - size) for full, size in zip(padded, host.shape, strict=True)]
            host = np.pad(host, widths, constant_values=self.local.fill)
        rows = self.shards.rows_of(jax.process_index(), self.shape[0])
        block = (rows, *[slice(None)] * (host.ndim - 1))
        if _serves(self.shards, wanted, self.shape):
            return from_host(self, wanted, host, block)
        return move(from_host(self, self.shards.as_brought, host, block), wanted)
