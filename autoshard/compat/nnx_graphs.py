"""Takes NNX objects apart and puts them together, through Flax's private graph library.

A *slot* is a Variable, or an array that an object holds directly. NNX takes a shape in a plain
container, or a tracer in a new attribute, for a static value, where it would take a real array for
data. `eval_shape` and `step.init` leave both, so here they count as slots too.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx import graphlib, pytreelib

Path = tuple[Any, ...]
Numbering = graphlib.RefMap
"""The number that `flatten` gives each node of some objects."""


class _Disguised(np.ndarray):
    """An empty array that stands for `abstract`."""

    abstract: jax.ShapeDtypeStruct


def _is_abstract(attribute: Any) -> bool:
    is_static = type(attribute) is graphlib.Static
    return is_static and isinstance(attribute.value, jax.ShapeDtypeStruct | jax.core.Tracer)


def _disguise(attribute: Any) -> Any:
    """A static attribute with an array in place of its abstract value, or any other as it is."""
    if not _is_abstract(attribute):
        return attribute
    value, array = attribute.value, np.empty(0).view(_Disguised)
    if isinstance(value, jax.core.Tracer):
        value = jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type)
    array.abstract = value
    return graphlib.Static(array)


def mark_as_data(objects: Any) -> None:
    """Marks the attributes that hold traced or disguised arrays as data."""
    for _, node in nnx.iter_graph(objects, graph=True):
        if isinstance(node, nnx.Pytree) and node._pytree__is_pytree:
            for name, value in list(vars(node).items()):
                is_array = isinstance(value, jax.core.Tracer | _Disguised)
                if is_array and not node._pytree__nodes.get(name):
                    setattr(node, name, nnx.data(value))


def number_nodes(objects: Sequence[Any]) -> Numbering:
    numbering = Numbering()
    graphlib.flatten((tuple(objects), ()), with_paths=False, ref_index=numbering, graph=True)
    return numbering


def flatten(
    objects: Sequence[Any], returned: Sequence[Any], before: Numbering | None
) -> tuple[nnx.GraphDef, Sequence[Path], list[Any]]:
    """The graph definition of `(objects, returned)`, the slots' paths, and the slots.

    Objects that hold abstract arrays are copied, so the slots are then the copies'.

    Args:
        before: The nodes of `objects` before a step ran, by which `update` finds them again.
    """
    pair = tuple(objects), tuple(returned)
    graphdef, state = graphlib.flatten(pair, ref_outer_index=before, graph=True)
    if not any(_is_abstract(attribute) for _, attribute in graphdef.attributes):
        return graphdef, state.paths, list(state.leaves)
    attributes = [(key, _disguise(attribute)) for key, attribute in graphdef.attributes]
    copies = graphlib.unflatten(dataclasses.replace(graphdef, attributes=attributes), state)
    mark_as_data(copies)
    graphdef, state = graphlib.flatten(copies, ref_outer_index=before, graph=True)
    slots = [slot.abstract if isinstance(slot, _Disguised) else slot for slot in state.leaves]
    return graphdef, state.paths, slots


def unflatten(graphdef: nnx.GraphDef, values: list[Any]) -> tuple[Any, ...]:
    """New objects whose slots hold `values`."""
    return graphlib.unflatten(graphdef, values)[0]


def update(graphdef: nnx.GraphDef, values: list[Any], objects: Sequence[Any]) -> tuple[Any, ...]:
    """Gives `objects` the structure and values that a step left, and builds those it returned."""
    existing = graphlib.IndexMap.from_refmap(number_nodes(objects))
    return graphlib.unflatten(graphdef, values, outer_index_outer_ref=existing)[1]


def left_unchanged(graphdef: nnx.GraphDef) -> nnx.GraphDef:
    """What `flatten`, given `before`, finds after a step that has only set Variables."""
    return graphdef.with_same_outer_index()


def static_parts(graphdef: nnx.GraphDef) -> list[Any]:
    """The entries for the nodes and their attributes, which hold every static value."""
    return [*graphdef.nodes, *graphdef.attributes]


def set_value(variable: nnx.Variable, value: Any) -> None:
    """Sets a Variable without its setter's checks, which cost more than calling the step."""
    object.__setattr__(variable, "_raw_value", value)


def drop_partial_cache() -> None:
    """Drops the cache that `nnx.cached_partial` leaves, and checks that its callee takes."""
    graphlib.GRAPH_CONTEXT.tmp_static_cache = None


class Snapshot:
    """Every mutable container under some objects, with what it held.

    Attributes:
        is_complete: False if some container's contents can't be watched.
    """

    def __init__(self, objects: Sequence[Any], variables: Iterable[nnx.Variable]) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._variables = list(variables)
        self.is_complete = True
        seen: set[int] = set()
        pending = list(objects)
        while pending:
            node = pending.pop()
            if id(node) not in seen:
                seen.add(id(node))
                pending.extend(self._watch(node))
        self._held = list(self._contents())
        self._layout = self._lengths_and_keys()
        self._metadata = [dict(variable._var_metadata) for variable in self._variables]

    def _watch(self, node: Any) -> Iterable[Any]:
        """Notes `node` if it can change, and returns its children."""
        if isinstance(node, tuple):
            return node
        if isinstance(node, list):
            self._lists.append(node)
            return node
        if not isinstance(node, dict):
            if isinstance(node, pytreelib.PytreeState) or not graphlib.is_node(node):
                return ()
            if not hasattr(node, "__dict__"):
                self.is_complete &= not jax.tree.leaves(node)
                return ()
            node = vars(node)
        self._dicts.append(node)
        return node.values()

    def _contents(self) -> Iterator[Any]:
        return itertools.chain(*map(dict.values, self._dicts), *self._lists)

    def _lengths_and_keys(self) -> list[Any]:
        lengths = map(len, itertools.chain(self._dicts, self._lists))
        return list(itertools.chain(lengths, *self._dicts))

    def holds(self) -> bool:
        """Whether nothing but the Variables' values has changed."""
        return (
            self._lengths_and_keys() == self._layout
            and all(map(operator.is_, self._contents(), self._held))
            and [variable._var_metadata for variable in self._variables] == self._metadata
        )
