"""Reads a `custom_partitioning` as a `local_map`: a signature, and a function of the shards.

Its `sharding_rule` names the dimensions, but its `partition` callback has the last word: it may
ask for other shardings, or mix the shards with collectives. So each name is tried out, and may
split only if the callback then does to a shard just what it would do to a whole array.
"""

import math
import numbers
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from autoshard import compat
from autoshard.capture import unit_axes
from autoshard.ir.placement import Shape
from autoshard.rules.custom import Signature, Terms

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


@dataclass(frozen=True)
class PartitionedCall:
    """What a `custom_partitioning` allows.

    Attributes:
        is_complete: Whether every name that its rule lets split does so in `signature`.
    """

    signature: Signature
    function: Callable[..., list[Any]]
    is_complete: bool


def _term(mapping: Sequence[Any], shape: Shape, whole: Sequence[str]) -> tuple[Hashable, ...]:
    """A label for each dimension of one array, or None for one that may not split."""
    labels: list[Hashable] = []
    for entry in mapping:
        if isinstance(entry, str) and entry.startswith(_ELLIPSIS):
            labels += [(entry[1:] or "0", dim) for dim in range(len(shape) - len(mapping) + 1)]
        else:
            labels.append(entry if isinstance(entry, str) and entry not in whole else None)
    return tuple(label if n > 1 else None for label, n in zip(labels, shape, strict=True))


def _equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """All equations, nested ones too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _as_text(param: Any) -> str:
    """A parameter's numbers and names. Functions and shardings differ between any two traces."""
    if isinstance(param, tuple | list):
        return " ".join(map(_as_text, param))
    if isinstance(param, np.ndarray | jax.Array):
        return np.asarray(param).tobytes().hex()
    return str(param) if isinstance(param, numbers.Number | str) else ""


def _work(traced: Any, summed: Collection[int] = ()) -> list[Any] | None:
    """Its steps and constants, or None unless its only collectives sum the `summed` results."""
    jaxpr, steps = traced.jaxpr, list[Any]([_as_text(traced.consts)])
    unsummed = [jaxpr.outvars[position] for position in summed]
    for equation in _equations(jaxpr):
        name = equation.primitive.name
        if name not in unit_axes.COLLECTIVES:
            literals = [str(atom.val) for atom in equation.invars if hasattr(atom, "val")]
            shapes = [var.aval.shape for var in equation.outvars]
            steps.append((name, literals, shapes, _as_text(list(equation.params.values()))))
        elif name.startswith("psum") and equation.outvars[0] in unsummed:
            unsummed.remove(equation.outvars[0])
        else:
            return None
    return None if unsummed else steps


class _Callback:
    """Calls `partition` as XLA would."""

    def __init__(self, equation: Any, axes: Sequence[str], terms: Terms) -> None:
        self._params, self._axes, self._terms = equation.params, tuple(axes), terms
        self._avals = [var.aval for var in (*equation.invars, *equation.outvars)]
        self._count = len(equation.invars)

    def _call(
        self, mesh: AbstractMesh, shapes: Sequence[Shape], specs: Sequence[PartitionSpec]
    ) -> tuple[Callable[..., list[Any]], list[Any]]:
        """The function of the shards, and the shardings that it wants for its operands."""
        params = self._params
        typed = [
            jax.ShapeDtypeStruct(shape, aval.dtype, sharding=NamedSharding(mesh, spec))
            for shape, aval, spec in zip(shapes, self._avals, specs, strict=True)
        ]
        operands = params["in_tree"].unflatten(typed[: self._count])
        results = params["out_tree"].unflatten(typed[self._count :])
        _, function, _, wanted = params["partition"](
            *params["static_args"], mesh, tuple(operands), results
        )

        def flat(*shards: Any) -> list[Any]:
            return jax.tree.leaves(function(*params["in_tree"].unflatten(shards)))

        return flat, jax.tree.leaves(wanted)

    def _for_whole_arrays(self, shapes: Sequence[Shape]) -> Callable[..., list[Any]]:
        mesh = AbstractMesh((1,) * len(self._axes), self._axes)
        specs = [PartitionSpec(*[None] * len(shape)) for shape in shapes]
        return self._call(mesh, shapes, specs)[0]

    def _shapes(self, lengths: dict[Hashable, int]) -> list[Shape]:
        return [
            tuple(lengths.get(label, n) for label, n in zip(term, aval.shape, strict=True))
            for term, aval in zip(self._terms, self._avals, strict=True)
        ]

    def on_shards(self, *shards: Any) -> list[Any]:
        """Runs the callback's function as if the shards were whole arrays."""
        lengths = {
            label: length
            for term, shard in zip(self._terms, shards, strict=False)
            for label, length in zip(term, shard.shape, strict=True)
            if label is not None
        }
        return self._for_whole_arrays(self._shapes(lengths))(*shards)

    def separates(self, label: Hashable, length: int) -> bool:
        """Whether the shards along `label` can be worked on alone."""
        parts = next((n for n in range(2, math.isqrt(length) + 1) if length % n == 0), length)
        shapes = self._shapes({label: length // parts})
        dtypes = [aval.dtype for aval in self._avals[: self._count]]
        operands = list(map(jax.core.ShapedArray, shapes, dtypes))
        summed = [i for i, term in enumerate(self._terms[self._count :]) if label not in term]
        for axis in self._axes:
            mesh = AbstractMesh(tuple(parts if a == axis else 1 for a in self._axes), self._axes)
            specs = [PartitionSpec(*(axis if x == label else None for x in t)) for t in self._terms]
            try:
                function, wanted = self._call(mesh, self._shapes({}), specs)
                asked = [s.shard_shape(a.shape) for s, a in zip(wanted, self._avals, strict=False)]
                if asked != shapes[: self._count]:
                    continue
                split, alone = (
                    jax.make_jaxpr(f, axis_env=list(mesh.shape.items()))(*operands)
                    for f in (function, self._for_whole_arrays(shapes))
                )
            except Exception:  # A callback refuses a sharding in whatever way it likes.
                continue
            work = _work(alone)
            fits = [aval.shape for aval in alone.out_avals] == shapes[self._count :]
            if fits and work is not None and work == _work(split, summed):
                return True
        return False


def read_partitioned_call(equation: Any, mesh: AbstractMesh) -> PartitionedCall | None:
    """What may split in a `custom_partitioning`. None if nothing may, or if it has no rule."""
    if (rule := compat.sharding_rule(equation, mesh)) is None:
        return None
    mappings = (*rule.operand_mappings, *rule.result_mappings)
    shapes = [var.aval.shape for var in (*equation.invars, *equation.outvars)]
    compound = [f for m in mappings for entry in m if not isinstance(entry, str) for f in entry]
    whole = [*rule.need_replication_factors, *rule.permutation_factors, *compound]
    terms = tuple(_term(m, shape, whole) for m, shape in zip(mappings, shapes, strict=True))
    count, lengths = len(equation.invars), dict[Hashable, int]()
    for term, shape in zip(terms[:count], shapes, strict=False):
        lengths |= {label: n for label, n in zip(term, shape, strict=True) if label is not None}
    summed = {label for label in lengths if any(label not in term for term in terms[count:])}
    callback = _Callback(equation, mesh.axis_names, terms)
    free = {
        label
        for label, length in lengths.items()
        if (label not in summed or label in rule.reduction_factors)
        and callback.separates(label, length)
    }
    if not free:
        return None
    kept = tuple(tuple(label if label in free else None for label in term) for term in terms)
    signature = Signature(kept[:count], kept[count:], frozenset(summed & free), str(rule))
    function = _Callback(equation, mesh.axis_names, kept).on_shards
    return PartitionedCall(signature, function, is_complete=not compound and free == {*lengths})
