"""Moves a stack whose layers the stages don't divide between its storage and the stages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from autoshard.ir.forms import positions_in
from autoshard.ir.placement import Axes
from autoshard.mesh import with_auto_axes
from autoshard.passes.pipeline.uneven import UnevenStack
from autoshard.runtime.buffers import on_mesh


class StackMover:
    """`by_stage` is the sharding of the padded array whose shards are the stages' parts."""

    def __init__(self, stack: UnevenStack, mesh: Mesh, axes: Axes, by_stage: NamedSharding) -> None:
        self._stack, self._mesh, self._axes = stack, with_auto_axes(mesh), axes
        self.stored, self._by_stage = NamedSharding(mesh, stack.stored.spec), by_stage

    def _turned(self, x: Any, to_stages: bool) -> Any:
        if (dim := self._stack.dim) is None:
            return x
        specs = self._stack.stored.spec, self._stack.on_stage.with_dim(0, self._axes).spec
        (before, after), dims = (specs, (0, dim)) if to_stages else (specs[::-1], (dim, 0))
        return jax.shard_map(
            lambda shard: lax.all_to_all(shard, self._axes, *dims, tiled=True),
            mesh=self._mesh,
            in_specs=before,
            out_specs=after,
            check_vma=False,
        )(x)

    def _rows(self, x: Any, rows: np.ndarray) -> Any:
        taken = jnp.take(x, rows, axis=0, mode="clip")
        return lax.with_sharding_constraint(taken, self.stored.update(mesh=self._mesh))

    @functools.cached_property
    def _programs(self) -> tuple[Any, Any]:
        form = self._stack.rows

        def to_stages(x: Any) -> Any:
            return self._turned(self._rows(x, form.elements.array), to_stages=True)

        def to_storage(x: Any) -> Any:
            layers = positions_in(form, np.arange(form.length))
            return self._rows(self._turned(x, to_stages=False), layers)

        return (
            jax.jit(to_stages, out_shardings=self._by_stage.update(mesh=self._mesh)),
            jax.jit(to_storage, out_shardings=self.stored.update(mesh=self._mesh)),
        )

    def _run(self, program: Any, x: jax.Array, result: NamedSharding) -> jax.Array:
        with jax.set_mesh(self._mesh):
            moved = program(on_mesh(x, self._mesh))
        return on_mesh(moved, result.mesh)

    def to_stages(self, x: jax.Array) -> jax.Array:
        return self._run(self._programs[0], x, self._by_stage)

    def to_storage(self, x: jax.Array) -> jax.Array:
        return self._run(self._programs[1], x, self.stored)
