"""XLA's real GPU and TPU compilers, for devices that this machine does not have."""

import functools
import importlib.metadata
import math
import os
from collections.abc import Sequence
from typing import Any

from jax.experimental import topologies
from jax.sharding import Mesh

from autoshard.errors import ShardingError
from autoshard.mesh import arrange, is_virtual
from autoshard.planner.hardware import CHIPS, Hardware
from autoshard.planner.virtual import VirtualDevice, keep_libtpu_offline, slice_shape

# Name, multiprocessors, shared memory for each in KiB, L2 cache in MiB, clock in GHz.
_GPUS = {
    "a100": ("NVIDIA A100-SXM4-80GB", 108, 164, 40, 1.41),
    "h100": ("NVIDIA H100 80GB HBM3", 132, 228, 50, 1.98),
    "h200": ("NVIDIA H200", 132, 228, 50, 1.98),
    "b200": ("NVIDIA B200", 148, 228, 126, 1.965),
}
_PLUGINS = {"gpu": ("cuda", "jax-cuda13-plugin", "jax-cuda12-plugin"), "tpu": ("tpu", "libtpu")}


def _gpu_description(device: VirtualDevice) -> str:
    name, cores, shared_kib, cache_mib, clock = _GPUS[device.hardware.name]
    major = device.compute_capability.partition(".")[0]
    return f"""
        gpu_device_info {{
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_core: {shared_kib * 1024}
            shared_memory_per_block_optin: {(shared_kib - 1) * 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: {cores} fpus_per_core: {64 if major == "8" else 128}
            clock_rate_ghz: {clock} l2_cache_size: {cache_mib * 2**20}
            memory_bandwidth: {round(device.hardware.memory_bandwidth)}
            device_memory_size: {device.hardware.memory_bytes}
            cuda_compute_capability {{ major: {major} }}
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "{name}"
    """


def _require_compiler(hardware: Hardware) -> None:
    known = CHIPS.get(hardware.name)
    if known is None or known.platform not in _PLUGINS or known.platform != hardware.platform:
        chips = ", ".join(name for name, chip in CHIPS.items() if chip.platform in _PLUGINS)
        raise ShardingError(
            f"There is no compiler for virtual {hardware.name!r} devices, only for {chips}. Start "
            "from the nearest, as in Hardware.named('h100', memory_bytes='96GB'); for CPUs, call "
            "autoshard.simulate."
        )
    extra, *packages = _PLUGINS[hardware.platform]
    if not any(list(importlib.metadata.distributions(name=name)) for name in packages):
        raise ShardingError(
            f"Compiling for {hardware.name} needs JAX's plugin for it, which runs on Linux with no "
            f"accelerator: pip install 'autoshard[{extra}]'. The plan and its estimates need none."
        )


@functools.cache
def _compile_only_devices(first: VirtualDevice) -> Sequence[Any]:
    _require_compiler(first.hardware)
    chip = CHIPS[first.hardware.name]
    size = min(first.count, first.hardware.node_size or first.count)
    if chip.platform == "gpu":
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
        return topologies.get_topology_desc(
            chip.name,
            "cuda",
            target_config=_gpu_description(first),
            topology=f"{first.count // size}x1x{size}",
        ).devices
    keep_libtpu_offline()
    if (shape := slice_shape(chip, size)) is None:
        raise ShardingError(f"{chip.name} has no slice of {size} chips. Change its node_size.")
    generation = chip.name.removeprefix("tpu-")
    host = [min(length, 2) for length in shape[:2]]
    # libtpu warns unless it is told what this machine is.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", f"{generation}-{2 * math.prod(host)}")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip needs guarding.
    return topologies.get_topology_desc(
        f"{generation}:{'x'.join(map(str, shape))}",
        "tpu",
        chips_per_host_bounds=(*host, 1),
        num_slices=first.count // size,
    ).devices


def compilers_mesh(mesh: Mesh) -> Mesh:
    """`mesh` itself if its devices are real, or else the same on devices that can only compile."""
    first = mesh.devices.flat[0]
    if not is_virtual(first):
        return mesh
    devices = _compile_only_devices(VirtualDevice(first.hardware, 0, first.count))
    grid = arrange([devices[device.id] for device in mesh.devices.flat], mesh.devices.shape)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)
