"""What is known about a step's inputs, and the patterns that select among them."""

import enum
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from jax.sharding import PartitionSpec

from autoshard.errors import did_you_mean

T = TypeVar("T")
Reading = Callable[[str], str]


class Role(enum.Enum):
    PARAMETER = "parameter"
    STATE = "state"  # Held by Flax, but no parameter: statistics, caches, random streams.
    OPTIMIZER = "optimizer"
    PLAIN = "plain"  # In a pytree that says nothing about it.
    CLOSURE = "closure"


@dataclass(frozen=True)
class Leaf:
    """One input array.

    Attributes:
        argument: The name of the argument that holds it.
        position: That argument's position, or None if it was passed by keyword.
        path: Where it lies in the argument.
        model_depth: How many segments of `path` lead to the model, or to `params`.
        spec: The placement in its Flax metadata.
        owners: The class of each module above it, with the length of that module's path.
    """

    argument: str
    position: int | None
    path: tuple[str, ...]
    role: Role
    model_depth: int = 0
    spec: PartitionSpec | None = None
    owners: tuple[tuple[int, type], ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return ".".join((self.argument, *self.path))

    @functools.cached_property
    def model_path(self) -> str:
        return ".".join(self.path[self.model_depth :])

    @functools.cached_property
    def relative_paths(self) -> tuple[str, ...]:
        return (self.model_path, ".".join(self.path)) if self.model_depth else (self.model_path,)


@functools.cache
def _expression(pattern: str, below: bool) -> re.Pattern[str]:
    wildcards = {"*": r"[^.]+\.", "**": r"(?:[^.]+\.)*"}
    segments = (wildcards.get(part, re.escape(part + ".")) for part in pattern.split("."))
    return re.compile("".join(segments) + (".*" if below else ""))


def names(pattern: str, path: str) -> bool:
    """Whether `pattern` matches all of `path`. `*` is one whole segment and `**` any number."""
    return _expression(pattern, False).fullmatch(path + ".") is not None


def covers(pattern: str, path: str) -> bool:
    """Whether `pattern` names `path` or something above it."""
    return _expression(pattern, True).fullmatch(path + ".") is not None


def prefixes(path: str, at_slashes: bool = False) -> list[str]:
    """The paths of all that lies above `path`, and then itself."""
    ends = re.finditer(r"[./]" if at_slashes else r"\.", path)
    return [*(path[: end.start()] for end in ends), path] if path else []


def select(pattern: str, search: Callable[[Reading], list[T]]) -> list[T]:
    """What `search` finds when segments end at dots, or else when they also end at slashes.

    Haiku joins its modules' names into one key, as in `block_1/mlp/~/linear`.

    Args:
        search: Takes the function that it must read the pattern and each path through.
    """
    return search(str) or search(lambda text: text.replace("/", ".")) if pattern else []


def covered_leaves(pattern: str, leaves: dict[int, Leaf]) -> list[int]:
    """The leaves that a pattern names, or names something above.

    A pattern that starts with an argument's name looks there; any other, in every model.
    """
    argument = pattern.partition(".")[0]

    def search(read: Reading) -> list[int]:
        by_name = [
            i
            for i, leaf in leaves.items()
            if leaf.argument == argument and covers(read(pattern), read(leaf.name))
        ]
        return by_name or [
            i
            for i, leaf in leaves.items()
            if any(covers(read(pattern), read(path)) for path in leaf.relative_paths)
        ]

    return select(pattern, search)


def near_matches(pattern: str, paths: Iterable[str]) -> str:
    """A sentence on what the user may have meant by a pattern that matches nothing."""
    candidates: dict[str, None] = {}
    for path in filter(None, paths):  # A bare array has no path.
        parts = ["*" if "*" in pattern and part.isdigit() else part for part in path.split(".")]
        candidates |= dict.fromkeys(prefixes(".".join(parts), at_slashes=True))
    if deeper := [path for path in candidates if names(f"**.{pattern}", path)]:
        hint = f" Did you mean {' or '.join(map(repr, deeper[:3]))}?"
    else:
        hint = did_you_mean(pattern, candidates)
    if not hint and candidates:
        hint = f" Paths begin like {', '.join(map(repr, list(candidates)[:6]))}."
    if any("*" in part and part not in ("*", "**") for part in pattern.split(".")):
        hint += " A '*' must be a whole segment."
    return hint
