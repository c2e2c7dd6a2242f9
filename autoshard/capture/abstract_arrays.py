"""Makes NNX see the abstract arrays that a module holds outside Variables.

NNX takes a shape in a plain container, or a tracer in a new attribute, for a static value, where
it would take a real array for data. `eval_shape` and `step.init` leave both.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx import graphlib


class _Disguised(np.ndarray):
    """An empty array that stands for `abstract`."""

    abstract: jax.ShapeDtypeStruct


def _is_abstract(attribute: Any) -> bool:
    is_static = type(attribute) is graphlib.Static
    return is_static and isinstance(attribute.value, jax.ShapeDtypeStruct | jax.core.Tracer)


def _disguise(value: Any) -> _Disguised:
    array = np.empty(0).view(_Disguised)
    if isinstance(value, jax.core.Tracer):
        value = jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type)
    array.abstract = value
    return array


def mark_as_data(objects: Any) -> None:
    """Marks the attributes that hold traced or disguised arrays."""
    for _, node in nnx.iter_graph(objects, graph=True):
        if isinstance(node, nnx.Pytree) and node._pytree__is_pytree:
            for name, value in list(vars(node).items()):
                if isinstance(value, jax.core.Tracer | _Disguised) and not node._pytree__nodes.get(
                    name
                ):
                    setattr(node, name, nnx.data(value))


def flatten(objects: Any, **options: Any) -> tuple[Any, Any, list[Any]]:
    """The graph definition, and the slots' paths and contents. Abstract objects are copied."""
    graphdef, state = graphlib.flatten(objects, graph=True, **options)
    if not any(_is_abstract(attribute) for _, attribute in graphdef.attributes):
        return graphdef, state.paths, list(state.leaves)
    attributes = [
        (key, graphlib.Static(_disguise(attribute.value)) if _is_abstract(attribute) else attribute)
        for key, attribute in graphdef.attributes
    ]
    copies = graphlib.unflatten(dataclasses.replace(graphdef, attributes=attributes), state)
    mark_as_data(copies)
    graphdef, state = graphlib.flatten(copies, graph=True, **options)
    return (
        graphdef,
        state.paths,
        [x.abstract if isinstance(x, _Disguised) else x for x in state.leaves],
    )
