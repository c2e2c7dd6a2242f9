"""XLA's real GPU and TPU compilers, for devices that this machine does not have."""

import functools
import importlib.metadata
import math
import os
from collections.abc import Sequence

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from autoshard.errors import ShardingError
from autoshard.hardware.chips import CHIPS, Gpu, Hardware, compiler_of
from autoshard.hardware.virtual import keep_libtpu_offline, slice_shape
from autoshard.mesh import arrange, is_virtual

_PLUGINS = {"gpu": ("cuda", "jax-cuda13-plugin", "jax-cuda12-plugin"), "tpu": ("tpu", "libtpu")}


def _gpu_description(gpu: Gpu, hardware: Hardware) -> str:
    """XLA's `GpuTargetConfigProto`, as text. The fixed limits are those of all the known GPUs."""
    return f"""
        gpu_device_info {{
            threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_core: {gpu.shared_kib * 1024}
            shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: {gpu.cores} fpus_per_core: {gpu.fpus}
            clock_rate_ghz: {gpu.ghz} l2_cache_size: {gpu.l2_mib * 2**20}
            memory_bandwidth: {round(hardware.memory_bandwidth)}
            device_memory_size: {hardware.memory_bytes}
            cuda_compute_capability {{ major: {gpu.capability[0]} minor: {gpu.capability[1]} }}
        }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
        device_description_str: "{gpu.product}"
    """


def _require_plugin(hardware: Hardware) -> None:
    extra, *packages = _PLUGINS[hardware.platform]
    if not any(list(importlib.metadata.distributions(name=name)) for name in packages):
        raise ShardingError(
            f"Compiling for {hardware.name} needs JAX's plugin for it, which runs on Linux with no "
            f"accelerator: pip install 'autoshard[{extra}]'. The plan and its estimates need none."
        )


@functools.cache
def _compile_only_devices(hardware: Hardware, count: int) -> Sequence[jax.Device]:
    """Devices of the chip's plugin, in nodes or slices of `hardware.node_size`."""
    if (compiler := compiler_of(hardware)) is None:
        chips = ", ".join(name for name, chip in CHIPS.items() if chip.compiler)
        raise ShardingError(
            f"There is no compiler for virtual {hardware.name!r} devices, only for {chips}. Start "
            "from the nearest, as in Hardware.named('h100', memory_bytes='96GB'); for CPUs, call "
            "autoshard.simulate."
        )
    _require_plugin(hardware)
    size = min(count, hardware.node_size or count)
    if isinstance(compiler, Gpu):
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
        return topologies.get_topology_desc(
            hardware.name,
            "cuda",
            target_config=_gpu_description(compiler, hardware),
            topology=f"{count // size}x1x{size}",
        ).devices
    keep_libtpu_offline()
    if (shape := slice_shape(Hardware.named(hardware.name), size)) is None:
        raise ShardingError(f"{hardware.name} has no slice of {size} chips. Change its node_size.")
    host = [min(length, 2) for length in shape[:2]]
    # libtpu warns unless it is told what this machine is.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", f"{compiler.generation}-{2 * math.prod(host)}")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip needs guarding.
    return topologies.get_topology_desc(
        f"{compiler.generation}:{'x'.join(map(str, shape))}",
        "tpu",
        chips_per_host_bounds=(*host, 1),
        num_slices=count // size,
    ).devices


def compilers_mesh(mesh: Mesh) -> Mesh:
    """`mesh` itself if its devices are real, or else the same on devices that can only compile."""
    first = mesh.devices.flat[0]
    if not is_virtual(first):
        return mesh
    devices = _compile_only_devices(first.hardware, first.count)
    grid = arrange([devices[device.id] for device in mesh.devices.flat], mesh.devices.shape)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)
