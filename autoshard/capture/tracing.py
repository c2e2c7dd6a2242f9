"""Traces a function under a mesh that its annotations accept, and explains JAX's errors."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from autoshard import compat
from autoshard.capture.arguments import ArrayType
from autoshard.compat import cudnn
from autoshard.errors import ShardingError
from autoshard.ir.origin import is_users_file
from autoshard.mesh import with_auto_axes

_ABSENT_AXIS = re.compile(r"(?:Resource axis: |_specs refers to ')([^\s']+)")


def _explained(error: Exception, mesh: Mesh) -> Exception:
    """JAX's errors about axis names, restated with the line and the remedy."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    cause = str(error).partition("\n")[0]
    if "unbound axis name" in cause:
        return ShardingError(
            f"{where}this collective (pmean, psum, axis_index or the like) is over an axis that "
            "nothing binds. A parallel step is written for one device and sees the whole batch: "
            "remove the collective, or give its name to parallelize as axis_name=."
        )
    if "not found in mesh" in cause:
        return ShardingError(
            f"{where}a NamedSharding names an axis that its own mesh lacks. Give the constraint "
            f"a bare PartitionSpec, or add the axis to the mesh {dict(mesh.shape)}. ({cause})"
        )
    if "should match the mesh passed to shard_map" in cause:
        return ShardingError(
            f"{where}this shard_map is over a mesh of its own. Give it the step's mesh, "
            f"{dict(mesh.shape)}, or no mesh."
        )
    return error


def _with_axis(mesh: AbstractMesh, axis: str) -> AbstractMesh:
    """The new axis has one device, so that it splits nothing."""
    kind = AxisType.Explicit if mesh.explicit_axes else AxisType.Auto
    return mesh.update(
        axis_sizes=(*mesh.axis_sizes, 1),
        axis_names=(*mesh.axis_names, axis),
        axis_types=(*mesh.axis_types, kind),
    )


def _typed(
    types: Sequence[ArrayType], specs: Sequence[PartitionSpec | None] | None, mesh: AbstractMesh
) -> Iterator[jax.ShapeDtypeStruct]:
    for (shape, dtype, weak), spec in zip(types, specs or [None] * len(types), strict=True):
        sharding = NamedSharding(mesh, spec or PartitionSpec()) if mesh.explicit_axes else None
        yield jax.ShapeDtypeStruct(shape, dtype, weak_type=weak, sharding=sharding)


def trace_on(
    mesh: Mesh,
    function: Callable[..., Any],
    types: Sequence[ArrayType],
    specs: Sequence[PartitionSpec | None],
    pmap_axes: Sequence[str],
) -> Any:
    """The jaxpr of `function`, under the caller's mesh or else under `mesh`.

    The first try has Auto axes and whole inputs, which leave propagation most freedom. Each
    further try concedes what the model has asked for.

    Args:
        specs: How the inputs lie now, for a model whose Explicit types need to know.
        pmap_axes: Names to bind with size 1.
    """
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.manual_axes:
        raise ShardingError(
            "A parallel step cannot run inside shard_map or pmap, since it splits the work "
            "itself. Call it outside, or call the plain function here."
        )
    under = with_auto_axes(mesh).abstract_mesh if ambient.empty else ambient
    may_be_explicit, typed_as = ambient.empty and bool(mesh.explicit_axes), None
    make_jaxpr = jax.make_jaxpr(function, axis_env=[(axis, 1) for axis in pmap_axes])
    while True:
        is_ambient = under is ambient
        context = contextlib.nullcontext() if is_ambient else jax.sharding.use_abstract_mesh(under)
        try:
            with context, cudnn.assumed_for(mesh):
                return make_jaxpr(*_typed(types, typed_as, under))
        except (NameError, TypeError, ValueError, compat.ShardingTypeError) as error:
            absent = _ABSENT_AXIS.search(str(error))
            if absent and absent[1] not in under.axis_names:
                under = _with_axis(under, absent[1])
            elif may_be_explicit and isinstance(error, ValueError) and "Auto" in str(error):
                under, may_be_explicit = mesh.abstract_mesh, False
            elif under.explicit_axes and typed_as is None and any(specs):
                typed_as = specs
            elif (explained := _explained(error, mesh)) is error:
                raise
            else:
                raise explained from None
