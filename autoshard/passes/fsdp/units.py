"""Groups parameters into units, which are gathered and freed together."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from autoshard.errors import ShardingError
from autoshard.ir.leaves import Leaf, names, near_matches

_NUMBERED = re.compile(r"(.*_)?\d+")


def _name(leaf: Leaf, depth: int) -> str:
    return ".".join((leaf.argument, *leaf.path[:depth]))


def _module_depth(leaf: Leaf) -> int:
    """A leaf that lies directly in its model or argument is a unit by itself."""
    return len(leaf.path) - (len(leaf.path) - 1 > leaf.model_depth)


def _block_depth(leaf: Leaf) -> int:
    depths = range(leaf.model_depth, len(leaf.path))
    return next((d + 1 for d in depths if _NUMBERED.fullmatch(leaf.path[d])), _module_depth(leaf))


def _depths_named(unit: str | type, leaf: Leaf) -> list[int]:
    if isinstance(unit, type):
        return [depth for depth, cls in leaf.owners if issubclass(cls, unit)]
    return [
        depth
        for depth in range(len(leaf.path) + 1)
        if names(unit, _name(leaf, depth))
        or any(
            depth > start and names(unit, ".".join(leaf.path[start:depth]))
            for start in {0, leaf.model_depth}
        )
    ]


def _no_match(unit: str | type, leaves: Mapping[int, Leaf]) -> ShardingError:
    if isinstance(unit, str):
        hint = near_matches(unit, (leaf.model_path for leaf in leaves.values()))
        return ShardingError(f"FSDP's unit {unit!r} matches no parameter.{hint}")
    classes = sorted({cls.__name__ for leaf in leaves.values() for _, cls in leaf.owners})
    return ShardingError(
        f"FSDP's unit {unit.__name__} matches no module with parameters. The model has: "
        f"{', '.join(classes) or 'no modules, so name paths'}."
    )


def find_units(
    leaves: Mapping[int, Leaf],
    given: Sequence[str | type] | None,
    stacks: Sequence[Sequence[int]],
    is_experts: Callable[[int], bool],
) -> dict[int, str]:
    """Each parameter's unit, by name. The innermost match wins.

    Args:
        given: The user's paths and classes. What they leave forms a unit for each module.
        stacks: For each scan over layers, the parameters that it slices.
    """
    depths = {
        i: _block_depth(leaf) if given is None else _module_depth(leaf)
        for i, leaf in leaves.items()
    }
    if given is None:
        for stack in stacks:
            columns = zip(*(leaves[i].path for i in stack), strict=False)
            shared = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
            depths |= dict.fromkeys(stack, len(list(shared)))
    named: dict[int, int] = {}
    for unit in given or ():
        found = {i: max(at) for i, leaf in leaves.items() if (at := _depths_named(unit, leaf))}
        if not found:
            raise _no_match(unit, leaves)
        named |= {i: max(depth, named.get(i, 0)) for i, depth in found.items()}
    return {
        i: f"{_name(leaves[i], _module_depth(leaves[i]))} (experts)"
        if is_experts(i)
        else _name(leaves[i], depth)
        for i, depth in (depths | named).items()
    }
