"""Lets cuDNN's attention be traced for GPUs that this machine doesn't have.

While tracing, JAX asks the installed cuDNN for its version, and the local GPU for its compute
capability. For virtual GPUs we answer in their place, and only until tracing ends.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.sharding import Mesh

from autoshard.compat.jax_internals import cudnn_attention

CUDNN_VERSION = 91100
"""9.11: the oldest with which JAX allows each of its kernels on each GPU."""

_patching = threading.RLock()


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def compute_capability(device: Any) -> tuple[int, ...]:
    """An NVIDIA GPU's capability, as in (9, 0). For any other device (), which is less than all."""
    text = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    return _version(text) if text[:1].isdigit() else ()


@contextlib.contextmanager
def assumed_for(mesh: Mesh) -> Iterator[None]:
    """Makes JAX's checks of cuDNN describe the mesh's GPUs, if those are virtual."""
    device = mesh.devices.flat[0]
    capability = compute_capability(device)
    if not capability or device in jax.devices():
        yield
        return
    answers: dict[str, Any] = {
        "check_cudnn_version": lambda: CUDNN_VERSION,
        "check_compute_capability": lambda least: capability >= _version(least),
        "is_cuda_compute_capability_equal": lambda other: capability == _version(other),
    }
    with _patching, mock.patch.multiple(cudnn_attention, **answers):
        yield
