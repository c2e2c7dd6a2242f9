"""How long a collective takes, by its size and the links that its mesh axes lie on."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from jax.sharding import AbstractMesh, Mesh

from autoshard.ir.collectives import Move, ring_traffic
from autoshard.planner.hardware import Hardware

_LINK_EFFICIENCY = {"gpu": 0.82, "tpu": 0.9, "cpu": 1.0}
"""An H100's all-reduce reaches 370 of its 450 GB/s."""
_HOPS_BETWEEN_PROCESSES = 10
_MOST_HOPS = 128


@dataclass(frozen=True)
class Links:
    """The devices' links, if the mesh's last axes lie inside a node, as `make_mesh` lays them.

    Attributes:
        inside: For each axis, how many of its devices share a node.
        crowding: How many CPU devices that run one program take turns on each core.
    """

    hardware: Hardware
    sizes: dict[str, int]
    inside: dict[str, int]
    crowding: float

    @classmethod
    def of(
        cls, mesh: Mesh | AbstractMesh, hardware: Hardware, stage_axes: Collection[str] = ()
    ) -> "Links":
        room, inside = hardware.node_size or mesh.size, {}
        if hardware.platform == "cpu" and hardware.node_size is None and isinstance(mesh, Mesh):
            room = mesh.size // len({device.process_index for device in mesh.devices.flat})
        for axis, size in reversed(mesh.shape.items()):
            inside[axis] = min(size, room)
            room = max(room // size, 1)
        together = math.prod(count for axis, count in inside.items() if axis not in stage_axes)
        return cls(
            hardware, dict(mesh.shape), inside, max(together / (hardware.cores or together), 1)
        )

    def devices_in_node(self, axes: Iterable[str]) -> int:
        return math.prod(self.inside[axis] for axis in axes)

    def crosses_nodes(self, axes: Collection[str]) -> bool:
        return any(self.inside[axis] < self.sizes[axis] for axis in axes)

    def _near_bandwidth(self, devices: int) -> float:
        """On a torus, a group uses the links of each dimension that it spans."""
        dims = self.hardware.torus_dims
        if dims is None:
            return self.hardware.link_bandwidth
        chips, ring = math.prod(self.inside.values()), 4 if dims == 3 else 16
        spanned = dims * math.log(devices) / math.log(chips)
        wraps = chips >= ring**dims and devices >= ring
        return self.hardware.link_bandwidth * max(spanned, 1) * (2 if wraps else 1)

    def seconds(self, kind: str, result_bytes: float, axes: Collection[str]) -> float:
        """For one collective whose result on one device has `result_bytes`."""
        hardware = self.hardware
        devices = math.prod(self.sizes[axis] for axis in axes)
        if devices == 1:
            return 0.0
        near = self.devices_in_node(axes)
        sent = ring_traffic(kind, result_bytes, devices)
        transfer = sent / self._near_bandwidth(near) if near > 1 else 0.0
        if near < devices:
            # A ring leaves a node once, through the ports of all its members there.
            is_ring = kind not in (Move.ALL_TO_ALL, Move.PERMUTE)
            leaving = sent / near if is_ring else sent * (devices - near) / (devices - 1)
            network = hardware.network_bandwidth or hardware.link_bandwidth
            transfer = max(transfer, leaving / network)
        dims = hardware.torus_dims or 1
        hops = 1 if kind == Move.PERMUTE else dims * (devices ** (1 / dims) - 1)
        hops *= 2 if kind == Move.ALL_REDUCE else 1
        if hardware.platform == "cpu":
            hops *= _HOPS_BETWEEN_PROCESSES if near < devices else 1
        elif hardware.torus_dims is None:  # Over many nodes a tree replaces the ring.
            hops = min(hops, _MOST_HOPS)
        seconds = hops * hardware.latency + transfer / _LINK_EFFICIENCY[hardware.platform]
        return seconds * self.crowding
