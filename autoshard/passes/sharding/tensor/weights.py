"""Finds the weights that are large enough to be worth a split."""

import itertools
from collections.abc import Mapping

from autoshard.ir.graph import Value
from autoshard.passes.analysis.dimensions import Visit
from autoshard.passes.compilation import Compilation

# These three are guesses at what an expert would not bother to split.
_NEGLIGIBLE_SHARE = 0.02
_ALWAYS_LARGE = 128 * 128
_NARROW = 16
"""Routers, low-rank adapters and stacked biases are at least this much longer than wide."""


def _is_slight(value: Value) -> bool:
    *_, width, length = sorted(value.shape)
    return value.size < _ALWAYS_LARGE or width * _NARROW <= length


def _negligible(weights: Mapping[int, Value]) -> set[int]:
    """The smallest slight weights, up to a share of all. Those of one size go together."""
    allowance = _NEGLIGIBLE_SHARE * sum(value.nbytes for value in weights.values())
    slight = sorted((value.nbytes, i) for i, value in weights.items() if _is_slight(value))
    found: set[int] = set()
    for size, group in itertools.groupby(slight, key=lambda entry: entry[0]):
        members = [index for _, index in group]
        if (allowance := allowance - size * len(members)) < 0:
            break
        found.update(members)
    return found


def large_weights(step: Compilation, devices: int) -> dict[int, list[Visit]]:
    """The large weights that the forward pass applies to data, each with its way there."""
    values, found = step.graph.inputs, {}
    for index in step.inputs.model:
        value = values[index]
        is_cache = index in step.inputs.buffers and step.flow.nodes[index].is_replaced
        if sum(length > 1 for length in value.shape) > 1 and value.size and not is_cache:
            visits = step.lineage.visits(value, devices)
            if any(map(step.lineage.meets_data, visits)):
                found[index] = visits
    small = _negligible({index: values[index] for index in found})
    return {index: visits for index, visits in found.items() if index not in small}
