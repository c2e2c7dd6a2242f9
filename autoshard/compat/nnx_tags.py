"""Gives an NNX module a path that its copies keep, and that leaves its tree structure alone.

NNX's transforms hand their function a copy of a module, and tell nothing of where it came from. So
the tag takes the place of `_is_setup`, a private flag that every copy receives, and that Flax only
tests for truth. No sturdier place serves:

- A table by identity loses the copies.
- An attribute, Variable metadata, or a subclass of the module or of its `PytreeState` changes the
  tree structure, so `jax.tree.map` and `lax.cond` refuse the module beside an untagged one.
- A subclass of `_pytree__nodes` is replaced when the module gains an attribute.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flax import nnx


@dataclass(frozen=True)
class Tag:
    """A module's paths. It equals the flag that it stands for, as tree structures are compared.

    Attributes:
        path: From the outermost module that holds this one.
        full_path: From the step's argument.
        tells_apart: Whether the tags with two paths are unequal for now.
    """

    flag: bool
    path: str
    full_path: str
    tells_apart: Callable[[str, str], bool]

    def __bool__(self) -> bool:
        return self.flag

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tag):
            return not self.tells_apart(self.path, other.path) and self.flag == other.flag
        return self.flag == other

    def __hash__(self) -> int:
        return hash(self.flag)


def read(module: nnx.Module) -> Tag | None:
    flag = module._pytree__state.is_setup
    return flag if isinstance(flag, Tag) else None


def add(module: Any, path: str, full_path: str, tells_apart: Callable[[str, str], bool]) -> None:
    state = module._pytree__state
    state._is_setup = Tag(state.is_setup, path, full_path, tells_apart)


def remove(module: nnx.Module) -> None:
    state = module._pytree__state
    state._is_setup = bool(state.is_setup)
