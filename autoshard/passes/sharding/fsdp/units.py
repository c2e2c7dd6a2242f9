"""Groups parameters into units, which are gathered and freed together."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, Reading, names, near_matches, prefixes, select
from autoshard.passes.analysis.blocks import find_blocks, find_modules


def _name(leaf: Leaf, depth: int) -> str:
    return ".".join((leaf.argument, *leaf.path[:depth]))


def _matches(unit: str | type, leaves: Mapping[int, Leaf]) -> list[tuple[int, str]]:
    """Each parameter that `unit` covers, with the name of what it names above it."""
    if isinstance(unit, type):
        return [
            (index, _name(leaf, depth))
            for index, leaf in leaves.items()
            for depth, cls in leaf.owners
            if issubclass(cls, unit)
        ]

    def search(read: Reading) -> list[tuple[int, str]]:
        found = []
        for index, leaf in leaves.items():
            starts = {0, len(leaf.argument) + 1, len(_name(leaf, leaf.model_depth)) + 1}
            for above in prefixes(read(leaf.name)):
                if any(above[start:] and names(read(unit), above[start:]) for start in starts):
                    found.append((index, leaf.name[: len(above)]))
        return found

    return select(unit, search)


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
    values: Sequence[Value],
    given: Sequence[str | type] | None,
    stacks: Sequence[Sequence[int]],
    is_experts: Callable[[int], bool],
) -> dict[int, str]:
    """Each parameter's unit, by name. The innermost match wins.

    Args:
        values: The step's inputs.
        given: The user's paths and classes. What they leave forms a unit for each module.
        stacks: For each scan over layers, the parameters that it slices.
    """
    modules = find_modules(leaves, values)
    units = find_blocks(leaves, values) if given is None else dict(modules)
    for stack in stacks if given is None else ():
        columns = zip(*(leaves[index].path for index in stack), strict=False)
        shared = list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))
        units |= {index: _name(leaves[index], len(shared)) for index in stack}
    named: dict[int, str] = {}
    for unit in given or ():
        if not (found := _matches(unit, leaves)):
            raise _no_match(unit, leaves)
        for index, name in found:
            named[index] = max(name, named.get(index, ""), key=len)
    units |= named
    return {i: f"{modules[i]} (experts)" if is_experts(i) else unit for i, unit in units.items()}
