"""Where a stack is stored if the stages don't divide its layers.

An array's shards must be equal, so the pipeline's axes split another dimension of it. Each step
moves it to the stages by one all-to-all, and moves its new value back by another.
"""

from typing import NamedTuple

import jax

from autoshard.ir.forms import Form
from autoshard.ir.graph import Value
from autoshard.ir.placement import Placement, divides, group_size
from autoshard.passes.compilation import Compilation


class UnevenStack(NamedTuple):
    """One of the step's inputs.

    Attributes:
        rows: The layer in each row of the stages' parts.
        on_stage: How each stage's part lies there.
        dim: The dimension that the pipeline's axes split in storage. With None each has it all.
        shard: What one device has of its stage's part.
        results: The step's outputs that replace it.
    """

    rows: Form
    stored: Placement
    on_stage: Placement
    dim: int | None
    shard: Value
    results: tuple[int, ...]


def uneven_stacks(step: Compilation) -> dict[int, UnevenStack]:
    """By their numbers among the step's own inputs."""
    if (staged := step.staged) is None:
        return {}
    found, stacked, placements = {}, staged.stacked, step.input_placements
    stages = group_size(staged.axes, step.stage_sizes)
    replacing = {
        stacked.carried.get(parts[0]): position
        for position, parts in enumerate(stacked.outputs)
        if position not in step.bypassed
    }
    for index, rows in stacked.rows.items():
        first = stacked.inputs[index][0]
        shard, on_stage = staged.inputs[first], placements[first]
        stored = on_stage.with_dim(0, ())
        dims = [d for d, length in enumerate(shard.shape) if d and divides(length, stages)]
        is_key = jax.dtypes.issubdtype(shard.dtype, jax.dtypes.prng_key)
        dim = dims[0] if dims and not is_key else None
        if dim is not None:
            stored = stored.with_dim(dim, (*stored.dims[dim], *staged.axes))
        results = (replacing[first],) if first in replacing else ()
        found[index] = UnevenStack(rows, stored, on_stage, dim, shard, results)
    return found
