"""Pads a batch on its way into a program, where its length doesn't divide among the devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from autoshard.ir.placement import Shape
from autoshard.lowering.take import poison
from autoshard.mesh import with_auto_axes
from autoshard.passes.verification import is_verifying
from autoshard.runtime.buffers import is_key, on_mesh


def padded_to(shape: Shape, x: Any) -> Any:
    """A host array or a tracer, made longer by repeating its last element.

    The program ignores the padding, and a real example is harmless to whatever works on it.
    """
    library: Any = np if isinstance(x, np.ndarray) else jnp
    for dim, (length, size) in enumerate(zip(x.shape, shape, strict=True)):
        if length == size:
            continue
        x = library.take(x, np.minimum(np.arange(size), length - 1), axis=dim)
        if is_verifying() and not is_key(x.dtype):
            is_real = (np.arange(size) < length).reshape(-1, *[1] * (x.ndim - dim - 1))
            x = library.where(is_real, x, poison(x.dtype))
    return x


def without_uneven_axes(sharding: NamedSharding, given: Shape, held: Shape) -> NamedSharding:
    """How an array can lie before it is padded from the shape `given` to `held`."""
    entries = zip(sharding.spec, given, held, strict=False)
    spec = [axes if length == size else None for axes, length, size in entries]
    return NamedSharding(sharding.mesh, jax.P(*spec) if any(spec) else jax.P())


@functools.lru_cache(maxsize=256)
def padding_program(shape: Shape, wanted: NamedSharding) -> Any:
    """Pads an array on the devices of `wanted`, and gives it that sharding."""
    assert isinstance(wanted.mesh, Mesh)
    auto = with_auto_axes(wanted.mesh)
    padding = jax.jit(functools.partial(padded_to, shape), out_shardings=wanted.update(mesh=auto))

    def run(x: jax.Array) -> jax.Array:
        with jax.set_mesh(auto):
            padded = padding(on_mesh(x, auto))
        return on_mesh(padded, wanted.mesh)

    return run
