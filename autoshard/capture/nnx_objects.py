"""The NNX objects among a call's arguments, flattened once and then only checked for change."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flax import nnx

from autoshard.capture.freezing import freeze, is_hashable
from autoshard.compat import nnx_graphs
from autoshard.compat.nnx_graphs import Numbering, Path, Snapshot
from autoshard.errors import ShardingError

_MAX_REMEMBERED = 16


@functools.cache
def _is_nnx_type(cls: type) -> bool:
    return issubclass(cls, nnx.Pytree | nnx.Variable)


def is_nnx(x: Any) -> bool:
    """Whether `x` is an NNX object or a Variable. `isinstance(x, nnx.Variable)` is slow."""
    cls: Any = type(x)
    return _is_nnx_type(cls)


def modules_in(root: Any) -> dict[Path, nnx.Module]:
    """The NNX modules under `root` by path, each once."""
    nodes = nnx.iter_graph(root, graph=True)
    return {path: node for path, node in nodes if isinstance(node, nnx.Module)}


class Structure:
    """A graph definition that is hashed once. Its lists, dicts and configs count as they were."""

    def __init__(self, graphdef: nnx.GraphDef) -> None:
        self.graphdef, self._key = graphdef, graphdef
        self._mutable: list[Any] = []
        if not is_hashable(graphdef):
            parts = nnx_graphs.static_parts(graphdef)
            self._mutable = [part for part in parts if not is_hashable(part)]
            self._key = freeze(parts)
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
    paths: Sequence[Path]
    slots: Sequence[Any]
    is_variable: Sequence[bool]

    @classmethod
    def of(
        cls, objects: Sequence[Any], returned: Sequence[Any] = (), before: Numbering | None = None
    ) -> "FlatObjects":
        """Flattens `objects` and those that a step `returned`. Each path starts with 0 or 1."""
        graphdef, paths, slots = nnx_graphs.flatten(objects, returned, before)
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


class FlatteningCache:
    """Remembers flattened objects until they change.

    Flattening a large model takes tens of milliseconds; seeing that it is unchanged, one.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Any, ...], tuple[FlatObjects, Snapshot, list[Any]]] = {}

    def flatten(self, objects: Sequence[Any]) -> FlatObjects:
        nnx_graphs.drop_partial_cache()
        key = tuple((id(root), type(root)) for root in objects)
        if entry := self._entries.get(key):
            flat, snapshot, _ = entry
            if snapshot.holds() and flat.structure.is_current():
                return flat
        flat = FlatObjects.of(objects)
        self._entries.pop(key, None)
        if not all(isinstance(root, nnx.Pytree) for root in objects):
            return flat
        snapshot = Snapshot(objects, itertools.compress(flat.slots, flat.is_variable))
        if snapshot.is_complete:
            if len(self._entries) >= _MAX_REMEMBERED:
                self._entries.clear()
            # An entry holds the weights, so it must not outlive the user's own reference.
            watchers = [weakref.ref(x, lambda _: self._entries.pop(key, None)) for x in objects]
            self._entries[key] = flat, snapshot, watchers
        return flat
