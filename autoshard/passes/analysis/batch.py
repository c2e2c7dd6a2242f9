"""Finds the inputs that are the batch, and the dimension of their rows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from autoshard.capture.primitives import rank_needed, to_constraint
from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.leaves import Leaf, Role, covered_leaves, near_matches
from autoshard.passes.analysis.inputs import Inputs, with_weights
from autoshard.passes.compilation import Compilation
from autoshard.passes.request import Request
from autoshard.strategies import Place

_ADVICE = "Say where it is, as in batch='inputs', batch=(1, 2) or batch='data.tokens'."


def _is_key(value: Value) -> bool:
    is_raw_key = value.shape == (2,) and value.dtype == np.uint32
    return is_raw_key or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _position(leaf: Leaf, order: Sequence[str]) -> int:
    return order.index(leaf.argument) if leaf.position is None else leaf.position


def _select(selector: int | str, leaves: dict[int, Leaf], names: Sequence[str]) -> list[int]:
    if isinstance(selector, str):
        found = covered_leaves(selector, leaves)
        hint = near_matches(selector, (leaf.name for leaf in leaves.values())) if not found else ""
    else:
        in_range = -len(names) <= selector < len(names)
        found = [
            i
            for i, leaf in leaves.items()
            if in_range and _position(leaf, names) == selector % len(names)
        ]
        hint = ""
    if not found:
        raise ShardingError(
            f"batch={selector!r} matches no array with a leading dimension.{hint} {_ADVICE}"
        )
    return found


def _guess(leaves: Sequence[Leaf], values: Sequence[Value], order: Sequence[str]) -> list[int]:
    arguments: dict[int, list[int]] = defaultdict(list)
    for i, leaf in enumerate(leaves):
        if leaf.role is not Role.CLOSURE:
            arguments[_position(leaf, order)].append(i)

    def rows(indices: Sequence[int]) -> list[int]:
        return [
            i
            for i in indices
            if values[i].shape and not (values[i].shape == (2,) and _is_key(values[i]))
        ]

    if named := [i for i, leaf in enumerate(leaves) if leaf.argument == "batch"]:
        return rows(named)
    chosen: list[int] = []
    for position in reversed(range(len(order) > 1, len(order))):
        held = arguments.get(position, [])
        is_data = all(leaves[i].role is Role.PLAIN for i in held) and not all(
            _is_key(values[i]) for i in held
        )
        found = rows(held) if is_data else []
        if not chosen:
            chosen = found
            continue
        is_bare = len(held) == 1 and leaves[held[0]].name == order[position]
        if not (found and is_bare and values[found[0]].shape[0] == values[chosen[0]].shape[0]):
            break
        chosen = found + chosen
    return chosen


def _likely_data(
    leaves: Sequence[Leaf], values: Sequence[Value], order: Sequence[str]
) -> list[int]:
    """What the model is applied to, where no strategy needs a batch and so none may be refused."""
    guessed = _guess(leaves, values, order)
    if len({values[i].shape[0] for i in guessed}) == 1:
        return guessed
    plain = [i for i, leaf in enumerate(leaves) if leaf.role is Role.PLAIN]
    counts = Counter(leaves[i].argument for i in plain)
    is_labelled = any(leaf.role in (Role.PARAMETER, Role.CLOSURE) for leaf in leaves)
    return [i for i in plain if is_labelled or counts[leaves[i].argument] < max(counts.values())]


def _placed_rows(
    leaves: Sequence[Leaf], values: Sequence[Value], batch: Sequence[int], request: Request
) -> dict[int, int]:
    """The dimension on which a `Place` puts a batch axis, for the inputs that it does so for."""
    rows: dict[int, int] = {}
    for place in (strategy for strategy in request.strategies if isinstance(strategy, Place)):
        for pattern, placement in place.placements.items():
            covered = covered_leaves(pattern, dict(enumerate(leaves)))
            for index in covered if set(covered) <= set(batch) else ():
                if (rank := len(values[index].shape)) >= rank_needed(placement):
                    dims = enumerate(to_constraint(placement, rank, "Place").dims)
                    split = [dim for dim, axes in dims if set(axes) & set(request.batch_axes)]
                    rows |= {index: split[0]} if split else {}
    return rows


def find_batch(leaves: Sequence[Leaf], values: Sequence[Value], request: Request) -> dict[int, int]:
    """The batch's inputs, each with the dimension of its rows."""
    order, selectors = request.arguments, request.batch
    if selectors is None:
        chosen = _guess(leaves, values, order)
    else:
        with_rows = {
            i: leaf
            for i, leaf in enumerate(leaves)
            if values[i].shape and leaf.role is not Role.CLOSURE
        }
        chosen = sorted({i for selector in selectors for i in _select(selector, with_rows, order)})
        chosen = [i for i in chosen if values[i].shape != (2,) or not _is_key(values[i])]
    if not chosen:
        raise ShardingError(f"Found no batch to split among the arguments {list(order)}. {_ADVICE}")
    return dict.fromkeys(chosen, 0) | _placed_rows(leaves, values, chosen, request)


def classify_inputs(step: Compilation) -> None:
    """Finds the batch and the weights among the inputs.

    Input: the leaves' roles, and `batch=` if it was given.
    Output: `step.inputs`, which the later passes ask.
    Example: of `step(params, moments, batch)`, `params` are weights because the model applies them,
    and `moments` are buffers because only the update reads them.
    """
    leaves, values, request = step.inputs.leaves, step.graph.inputs, step.request
    batch = find_batch(leaves, values, request) if request.has_batch else {}
    data = list(batch) or _likely_data(leaves, values, request.arguments)
    step.inputs = with_weights(step.graph, Inputs(leaves, step.inputs.carried, batch, data))
    if batch and count_rows(values, batch) == 1:
        step.microbatches = None


def count_rows(values: Sequence[Value], batch: Mapping[int, int]) -> int:
    """The length that most of the batch's arrays have, and of several such the greatest."""
    lengths = Counter(values[index].shape[dim] for index, dim in batch.items())
    return max(lengths, key=lambda length: (length > 1, lengths[length], length))
