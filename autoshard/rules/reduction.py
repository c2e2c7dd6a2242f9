"""Reductions, and operations that scan or order a dimension."""

from typing import Any

import jax.numpy as jnp

from autoshard.ir.graph import Op
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, all_but, along, rule_from_labels

_ACROSS_DEVICES = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}
_OF_BOOLEANS = {"reduce_or": "max", "reduce_and": "min"}


@rule_for(*_ACROSS_DEVICES, *_OF_BOOLEANS, "reduce_prod", "reduce_xor")
def _reduce(op: Op) -> Rule:
    """Where no collective does the same reduction, the reduced dimensions stay whole."""
    (operand,), axes = op.inputs, op.params["axes"]
    kind = (_ACROSS_DEVICES | (_OF_BOOLEANS if operand.dtype == bool else {})).get(op.name)
    if kind != "sum" and jnp.issubdtype(operand.dtype, jnp.complexfloating):
        kind = None
    dims = range(len(operand.shape))
    return rule_from_labels(
        op,
        [dims],
        [[dim for dim in dims if dim not in axes]],
        reduce=dict.fromkeys(axes, kind) if kind else None,
        linear=((0,),) if kind == "sum" else (),
    )


@rule_for("reduce")
def _reduce_with_function(op: Op) -> Rule:
    dims = all_but(len(op.inputs[0].shape), op.params["dimensions"])
    count = len(op.outputs)
    kept = [label for label in dims if label is not None]
    return rule_from_labels(op, [dims] * count + [[]] * count, [kept] * count)


@rule_for("argmax", "argmin")
def _arg_reduce(op: Op) -> Rule:
    """Splits the reduced dimension only once `passes.prepare` adds the extreme value as an operand.

    Devices that hold the extreme offer its first index, and the least offer wins.
    """
    (axis,) = op.params["axes"]
    dims = range(len(op.inputs[0].shape))
    kept = [dim for dim in dims if dim != axis]
    if len(op.inputs) == 1:
        return rule_from_labels(op, [all_but(len(dims), [axis])], [kept])

    def local(view: LocalView, x: Any, extreme: Any) -> Any:
        index = view.bind(x)
        if not view.operands[0].dims[axis]:
            return index
        own = x.max(axis) if view.op.name == "argmax" else x.min(axis)
        offer = index + view.operand_offset(0, axis).astype(index.dtype)
        no_offer = index.dtype.type(jnp.iinfo(index.dtype).max)
        return jnp.where((own == extreme) | jnp.isnan(own), offer, no_offer)

    return rule_from_labels(op, [dims, kept], [kept], reduce={axis: "min"}, local=local)


@rule_for("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k")
def _along_axis(op: Op) -> Rule:
    return along(op, [op.params["axis"]])


@rule_for("sort")
def _sort(op: Op) -> Rule:
    return along(op, [op.params["dimension"]])


@rule_for("approx_top_k")
def _approximate_top_k(op: Op) -> Rule:
    return along(op, [op.params["reduction_dimension"] % len(op.inputs[0].shape)])
