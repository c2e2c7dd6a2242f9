"""The NNX objects among a call's arguments, flattened once and then only checked for change."""

import functools
import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx
from flax.nnx import graphlib

from autoshard.capture import abstract_arrays
from autoshard.capture.freezing import freeze, is_hashable
from autoshard.errors import ShardingError

_MAX_REMEMBERED = 16


@functools.cache
def _is_nnx_type(cls: type) -> bool:
    return issubclass(cls, nnx.Pytree | nnx.Variable)


def is_nnx(x: Any) -> bool:
    """Asks the type, since `isinstance(x, nnx.Variable)` is slow."""
    cls: Any = type(x)
    return _is_nnx_type(cls)


class Structure:
    """A graph definition that is hashed once. Its lists, dicts and configs count as they were."""

    def __init__(self, graphdef: Any) -> None:
        self.graphdef, self._key = graphdef, graphdef
        self._mutable: list[Any] = []
        if not is_hashable(graphdef):
            parts = [*graphdef.nodes, *graphdef.attributes]
            self._mutable, self._key = (
                list(itertools.filterfalse(is_hashable, parts)),
                freeze(parts),
            )
        self._hash, self._frozen = hash(self._key), freeze(self._mutable)

    def is_current(self) -> bool:
        """Whether no static attribute has been changed in place."""
        return not self._mutable or freeze(self._mutable) == self._frozen

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or self._hash != other._hash:
            return False
        if self._key is not other._key and self._key != other._key:
            return False
        self._key = other._key  # The next comparison of these two is by identity.
        return True


@dataclass
class FlatObjects:
    """Some NNX objects' structure, and their slots: Variables, or arrays held directly."""

    structure: Structure
    paths: Sequence[tuple[Any, ...]]
    slots: Sequence[Any]
    is_variable: Sequence[bool]

    @classmethod
    def of(
        cls, objects: Sequence[Any], returned: Sequence[Any] = (), **options: Any
    ) -> "FlatObjects":
        graphdef, paths, slots = abstract_arrays.flatten(
            (tuple(objects), tuple(returned)), **options
        )
        is_variable = [isinstance(slot, nnx.Variable) for slot in slots]
        for path, slot in itertools.compress(zip(paths, slots, strict=True), is_variable):
            if slot.hijax or slot.ref:
                raise ShardingError(
                    f"The Variable {'.'.join(map(str, path[2:]))} is a Ref or a hijax Variable, "
                    "which a parallel step cannot take. Create it without ref=True or hijax=True."
                )
        return cls(Structure(graphdef), paths, slots, is_variable)

    def values(self) -> list[Any]:
        slots = zip(self.slots, self.is_variable, strict=True)
        return [slot.get_raw_value() if is_variable else slot for slot, is_variable in slots]


def rebuild(graphdef: Any, values: list[Any], objects: Sequence[Any]) -> tuple[Any, ...]:
    """Gives `objects` the structure and values that a step left, and builds those it returned."""
    indices = graphlib.RefMap()
    graphlib.flatten((tuple(objects), ()), with_paths=False, ref_index=indices, graph=True)
    existing = graphlib.IndexMap.from_refmap(indices)
    return graphlib.unflatten(graphdef, values, outer_index_outer_ref=existing)[1]


class _Snapshot:
    """Every mutable container under some objects, with what it held."""

    def __init__(self, objects: Sequence[Any], flat: FlatObjects) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._variables = list(itertools.compress(flat.slots, flat.is_variable))
        self.is_complete = True
        seen: set[int] = set()
        pending = list(objects)
        while pending:
            node = pending.pop()
            if id(node) not in seen:
                seen.add(id(node))
                pending.extend(self._watch(node))
        self._held = list(self._contents())
        self._outline = self._read_outline()
        self._metadata = [dict(variable._var_metadata) for variable in self._variables]

    def _watch(self, node: Any) -> Any:
        """Notes `node` if it can change, and returns its children."""
        if isinstance(node, tuple):
            return node
        if isinstance(node, list):
            self._lists.append(node)
            return node
        if not isinstance(node, dict):
            if type(node).__name__ == "PytreeState" or not graphlib.is_node(node):
                return ()
            if not hasattr(node, "__dict__"):
                self.is_complete &= not jax.tree.leaves(node)
                return ()
            node = vars(node)
        self._dicts.append(node)
        return node.values()

    def _contents(self) -> Iterator[Any]:
        return itertools.chain(*map(dict.values, self._dicts), *self._lists)

    def _read_outline(self) -> list[Any]:
        lengths = map(len, itertools.chain(self._dicts, self._lists))
        return list(itertools.chain(lengths, *self._dicts))

    def holds(self) -> bool:
        return (
            self._read_outline() == self._outline
            and all(map(operator.is_, self._contents(), self._held))
            and [variable._var_metadata for variable in self._variables] == self._metadata
        )


class FlatteningCache:
    """Flattening a large model takes tens of milliseconds; seeing that it is unchanged, one."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], tuple[FlatObjects, _Snapshot, list[Any]]] = {}

    def flatten(self, objects: Sequence[Any]) -> FlatObjects:
        # nnx.cached_partial leaves a cache of its own here, and checks that the callee takes it.
        graphlib.GRAPH_CONTEXT.tmp_static_cache = None
        key = tuple((id(root), type(root)) for root in objects)
        entry = self._entries.get(key)
        if entry is not None and entry[1].holds() and entry[0].structure.is_current():
            return entry[0]
        flat = FlatObjects.of(objects)
        self._entries.pop(key, None)
        if all(isinstance(root, nnx.Pytree) for root in objects):
            snapshot = _Snapshot(objects, flat)
            if snapshot.is_complete:
                if len(self._entries) >= _MAX_REMEMBERED:
                    self._entries.clear()
                # An entry holds the weights, so it must not outlive the user's own reference.
                watchers = [
                    weakref.ref(root, lambda _: self._entries.pop(key, None)) for root in objects
                ]
                self._entries[key] = flat, snapshot, watchers
        return flat
