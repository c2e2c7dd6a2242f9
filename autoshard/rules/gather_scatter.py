"""Indexed reads and writes: embeddings, take_along_axis, segment sums and their gradients.

A dimension of the operand that is indexed one element at a time may be split. A gather then
reads what its device holds and leaves zeros elsewhere, which makes a partial sum; a scatter drops
the updates that belong to other devices.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import GatherScatterMode

from autoshard.ir.graph import Op
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, rule_from_labels

_COMBINES = {"scatter-add": "sum", "scatter-sub": "sum", "scatter-max": "max", "scatter-min": "min"}
SCATTERS = (*_COMBINES, "scatter", "scatter-mul")


@dataclass(frozen=True)
class Indexing:
    """What gather and scatter share. `slices` is the gather's result or the scatter's updates.

    Attributes:
        targets: The operand dimension of each component of an index.
        own_rows: The components that only name the row that they stand in.
        looked_up: The other components that pick single elements.
        extents: How many elements each component covers.
        slice_dims: For each dimension of the indices but the last, its place in `slices`.
    """

    operand: list[Any]
    indices: list[Any]
    slices: list[Any]
    lengths: dict[Hashable, int]
    targets: Sequence[int]
    own_rows: list[int]
    looked_up: list[int]
    extents: list[int]
    slice_dims: list[int]


def read_indexing(op: Op) -> Indexing:
    """Of a gather or a scatter."""
    slices_shape = (op.outputs[0] if op.name == "gather" else op.inputs[2]).shape
    # Both kinds of dimension numbers list the same five things under different names.
    window_dims, collapsed, targets, operand_batch, indices_batch = op.params["dimension_numbers"][
        :5
    ]
    shape, indices_shape = op.inputs[0].shape, op.inputs[1].shape
    operand: list[Any] = [None] * len(shape)
    indices: list[Any] = [("row", dim) for dim in range(len(indices_shape) - 1)]
    slices: list[Any] = [None] * len(slices_shape)
    lengths: dict[Hashable, int] = {}
    own_rows, looked_up = [], []
    for dim, row in zip(operand_batch, indices_batch, strict=True):
        operand[dim] = indices[row]
    sliced = [dim for dim in range(len(shape)) if dim not in (*collapsed, *operand_batch)]
    extents = dict.fromkeys(collapsed, 1)
    # Clipping takes the start of a full-length slice to 0, on a shard too.
    clips = op.params["mode"] == GatherScatterMode.CLIP
    for dim, window in zip(sliced, window_dims, strict=True):
        extents[dim] = slices_shape[window]
        if (clips or dim not in targets) and slices_shape[window] == shape[dim]:
            operand[dim] = slices[window] = ("window", dim)
    known = op.attributes.own_rows or [None] * len(targets)
    for component, (dim, own) in enumerate(zip(targets, known, strict=True)):
        if extents[dim] != 1:
            continue
        if (
            own
            and indices_shape[own.dim] == shape[dim] * own.repeats
            and indices[own.dim] not in operand
        ):
            label = ("own", own.dim)
            operand[dim] = indices[own.dim] = [label]
            lengths[label] = shape[dim]
            own_rows.append(component)
        else:
            operand[dim] = ("table", dim)
            looked_up.append(component)
    slice_dims = [dim for dim in range(len(slices_shape)) if dim not in window_dims]
    for row, dim in enumerate(slice_dims):
        slices[dim] = indices[row]
    covered = [extents[dim] for dim in targets]
    return Indexing(
        operand,
        [*indices, None],
        slices,
        lengths,
        targets,
        own_rows,
        looked_up,
        covered,
        slice_dims,
    )


def as_signed(indices: Any) -> Any:
    """Indices in a type that can hold any position, and -1."""
    if jnp.issubdtype(indices.dtype, jnp.unsignedinteger) and indices.dtype.itemsize >= 4:
        indices = jnp.minimum(indices, np.iinfo(np.int32).max)
    return indices if indices.dtype == np.int64 else indices.astype(np.int32)


def _localise(view: LocalView, how: Indexing, operand: Any, indices: Any) -> tuple[Any, Any]:
    """Indices into the local operand, and which of them this device owns (None for all).

    An index beyond either end belongs to the device at that end, which clips, fills or drops it
    just as one device would.
    """
    split = [c for c in (*how.own_rows, *how.looked_up) if view.operands[0].dims[how.targets[c]]]
    if not split:
        return indices, None
    components = list(jnp.unstack(as_signed(indices), axis=-1))
    owned = None
    for component in split:
        dim = how.targets[component]
        offset = view.operand_offset(0, dim)
        index = jnp.clip(components[component], -1, view.op.inputs[0].shape[dim])
        components[component] = index - offset
        if component in how.looked_up:
            nearest = jnp.clip(index, 0, view.op.inputs[0].shape[dim] - 1) - offset
            mine = (nearest >= 0) & (nearest < operand.shape[dim])
            owned = mine if owned is None else owned & mine
    return jnp.stack(components, axis=-1), owned


@rule_for("gather")
def _gather(op: Op) -> Rule:
    how = read_indexing(op)

    def local(view: LocalView, operand: Any, indices: Any) -> Any:
        params, whole = view.op.params, view.op.inputs[0].shape
        indices, owned = _localise(view, how, operand, indices)
        extents = tuple(
            operand.shape[dim] if extent == whole[dim] else extent
            for dim, extent in enumerate(params["slice_sizes"])
        )
        if owned is None:
            return view.bind(operand, indices, slice_sizes=extents)
        mode = params["mode"]
        if mode == GatherScatterMode.PROMISE_IN_BOUNDS:
            mode = GatherScatterMode.CLIP
        found = view.bind(
            operand,
            indices,
            slice_sizes=extents,
            mode=mode,
            unique_indices=False,
            indices_are_sorted=False,
        )
        owned = lax.broadcast_in_dim(owned, found.shape, how.slice_dims)
        return lax.select(owned, found, jnp.zeros_like(found))

    summable = not jax.dtypes.issubdtype(op.inputs[0].dtype, jax.dtypes.extended)
    summed = {("table", how.targets[c]): "sum" for c in how.looked_up if summable}
    return rule_from_labels(
        op,
        [how.operand, how.indices],
        [how.slices],
        reduce=summed,
        lengths=how.lengths,
        local=local,
    )


@rule_for(*SCATTERS)
def _scatter(op: Op) -> Rule:
    how = read_indexing(op)

    def local(view: LocalView, operand: Any, indices: Any, updates: Any) -> Any:
        indices, owned = _localise(view, how, operand, indices)
        if owned is None:
            return view.bind(operand, indices, updates)
        if view.op.params["mode"] == GatherScatterMode.CLIP:
            last = np.maximum(np.take(operand.shape, how.targets) - how.extents, 0)
            indices = jnp.where(owned[..., None], jnp.clip(indices, 0, last.astype(np.int32)), -1)
        dropping = GatherScatterMode.FILL_OR_DROP
        return view.bind(
            operand, indices, updates, mode=dropping, unique_indices=False, indices_are_sorted=False
        )

    combine = _COMBINES.get(op.name)
    if combine != "sum" and jnp.issubdtype(op.inputs[0].dtype, jnp.complexfloating):
        combine = None
    rows = [label for label in how.indices[:-1] if label not in how.operand]
    return rule_from_labels(
        op,
        [how.operand, how.indices, how.slices],
        [how.operand],
        reduce=dict.fromkeys(rows, combine) if combine else None,
        lengths=how.lengths,
        accumulator=0 if combine == "sum" else None,
        linear=((0, 2),) if combine == "sum" else (),
        local=local,
    )
