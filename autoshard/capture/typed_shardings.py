"""Reads the placements that JAX's Explicit axes and memory kinds leave in a jaxpr.

JAX writes such shardings on operations of its own too, and the step's inputs are typed as whole.
So only the axes that a sharding names count: its silence on others is no request to gather.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal
from jax.sharding import PartitionSpec

from autoshard import compat
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Constraint, Placement

_COMBINERS = frozenset({"update_jaxpr", "select_jaxpr", "scatter_jaxpr", "jaxpr"})


def _named_dims(spec: PartitionSpec, rank: int) -> Placement:
    return Placement(Constraint.from_spec(spec, rank, "").dims)


@functools.lru_cache(maxsize=256)
def _untyped_combiner(jaxpr: Any) -> Jaxpr:
    """A scatter's or reduction's function of scalars, traced under no mesh.

    It would otherwise be lowered with constraints on the whole mesh, which a stage lacks.
    """
    meshes = list(map(compat.traced_under, jaxpr.eqns))
    if jaxpr.constvars or all(mesh.empty or mesh.are_all_axes_auto for mesh in meshes):
        return jaxpr

    def combine(*scalars: Any) -> list[Any]:
        env: dict[Any, Any] = dict(zip(jaxpr.invars, scalars, strict=True))

        def read(atoms: Any) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for step in jaxpr.eqns:
            results = read(step.invars)
            if step.primitive.name != "pvary":
                params = step.primitive.get_bind_params(take_from(step.params)[0])
                results = jax.tree.leaves(step.primitive.bind(*results, **params))
            env.update(zip(step.outvars, results, strict=True))
        return read(jaxpr.outvars)

    scalars = [jax.ShapeDtypeStruct((), var.aval.dtype) for var in jaxpr.invars]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return compat.opened(jax.make_jaxpr(combine)(*scalars))[0]


def _is_scalar(aval: Any) -> bool:
    return type(aval) is jax.core.ShapedArray and not aval.shape


def take_from(params: dict[str, Any]) -> tuple[dict[str, Any], PartitionSpec | None]:
    """An equation's parameters without its result's sharding, and that if it names an axis."""
    for name in _COMBINERS.intersection(params):
        jaxpr = params[name]
        if isinstance(jaxpr, Jaxpr) and all(_is_scalar(var.aval) for var in jaxpr.invars):
            params = {**params, name: _untyped_combiner(jaxpr)}
    for name in ("out_sharding", "sharding"):
        if isinstance(sharding := params.get(name), jax.NamedSharding):
            return {**params, name: None}, sharding.spec if any(sharding.spec) else None
    return params, None


def of_result(spec: PartitionSpec, rank: int) -> Constraint:
    return Constraint(_named_dims(spec, rank).dims, label="out_sharding")


def of_reshard(equation: Any, phase: Phase) -> Constraint | None:
    """The constraint of a `jax.sharding.reshard`. Axes that it takes off count as replicated."""
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    had, has = (_named_dims(aval.sharding.spec, aval.ndim) for aval in (before, after))
    dropped = set(had.axes) - set(has.axes) if phase is not Phase.BACKWARD else set()
    replicated = frozenset(dropped.intersection(after.sharding.mesh.explicit_axes))
    if not has.axes and not replicated:
        return None
    return Constraint(has.dims, replicated, label="jax.sharding.reshard")


def memory_space(target: Any, is_transfer: bool) -> Any:
    """The memory that `target` moves an array to. Only a transfer can bring one back."""
    if isinstance(target, jax.memory.Space):
        return target
    kind = getattr(target, "memory_kind", None)
    if kind is not None and "host" in kind:
        return jax.memory.Space.Host
    return jax.memory.Space.Device if kind is not None and is_transfer else None
