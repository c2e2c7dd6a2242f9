"""Hashable snapshots of static values that can change, such as a list or a config."""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any

import numpy as np


class _Identity:
    """Stands for a value whose contents can't be read. It keeps the value's id from reuse."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _contents(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | Set | bytearray):
        return value
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return vars(value).items() if getattr(value, "__dict__", None) else [_Identity(value)]


def freeze(value: Any, seen: dict[int, tuple[Any, Any]] | None = None) -> Any:
    """A key that is equal for values with equal contents, and that their changes don't affect.

    Args:
        seen: The snapshots so far, by id. Layers often share one config.
    """
    if is_hashable(value):
        return type(value), value
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = value, len(seen)  # What a cycle back to this value finds.
        parts = tuple([freeze(part, seen) for part in _contents(value)])
        seen[id(value)] = value, (type(value), parts)
    return seen[id(value)][1]
