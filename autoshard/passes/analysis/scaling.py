"""Whether scaling each term of a sum gives what scaling the sum would.

It doesn't if the factor is infinite, as after a division by a count of zero: terms of both signs,
or zeros, then add up to NaN where the finished sum gives an infinity that a clip would catch.
"""

import jax.numpy as jnp
import numpy as np

from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Value
from autoshard.ir.operations import CAST, RESHAPES
from autoshard.passes.analysis.flow import Flow, Node, NodeKind

_POLES = frozenset({"rsqrt", "reciprocal", "log", "log1p", "pow"})
_BOUNDED = frozenset({"tanh", "logistic", "sin", "cos", "erf", "sign", "clamp"})
_KEEP_OFF_ZERO = RESHAPES | {CAST, "sqrt"}
_NORMALISERS = frozenset({"reduce_sum", "broadcast_in_dim", "reshape", "add"})


def _constant(flow: Flow, value: Value) -> np.ndarray | None:
    """The number that fills `value`, if it is one."""
    while value.literal is None:
        node = flow.producers[value]
        is_copy = node.name in ("broadcast_in_dim", "convert_element_type")
        if not (is_copy or node.kind is NodeKind.INVARIANT):
            return None
        value = node.inputs[0]
    return value.literal


def _is_safe_divisor(flow: Flow, value: Value) -> bool:
    """Whether it is a constant other than zero, or has been kept off zero by a positive one."""
    if (number := _constant(flow, value)) is not None:
        return bool(abs(number) > 0)
    node = flow.producers[value]
    name = node.name
    if name in _KEEP_OFF_ZERO or node.kind is NodeKind.INVARIANT:
        return _is_safe_divisor(flow, node.inputs[0])
    guards = {"max": node.inputs, "add": node.inputs, "clamp": node.inputs[:1]}.get(name, ())
    return any((number := _constant(flow, v)) is not None and number > 0 for v in guards)


def _is_share(flow: Flow, quotient: Node) -> bool:
    """Whether it divides by the sum of its own numerator, as a softmax does."""
    part, total = quotient.inputs
    while total is not part:
        node = flow.producers.get(total)
        if node is None or node.name not in _NORMALISERS:
            return False
        total = node.inputs[0]
    return True


def _may_be_infinite(flow: Flow, factor: Value) -> bool:
    """Whether finite inputs can make it so, through an operation with a pole."""
    pending, seen = [factor], {factor}
    while pending:
        value = pending.pop()
        if value.literal is not None:
            if not np.isfinite(value.literal):
                return True
            continue
        node = flow.producers[value]
        name = node.name
        is_finite = name in _BOUNDED or not jnp.issubdtype(value.dtype, jnp.inexact)
        if is_finite or node.kind is NodeKind.INPUT or name in PRODUCTS:
            continue
        if name == "div" and _is_share(flow, node):
            continue
        if name == "div":
            if not _is_safe_divisor(flow, node.inputs[1]):
                return True
        elif name in _POLES or (node.op and name == "integer_pow" and node.op.params["y"] < 0):
            return True
        pending += [operand for operand in node.inputs if operand not in seen]
        seen.update(node.inputs)
    return False


def scales_each_term_alike(flow: Flow, node: Node, index: int) -> bool:
    """Whether a linear node may take its operand `index` as the terms of a sum."""
    if node.name not in ("mul", "div"):
        return True
    dtype, other = node.outputs[0].dtype, node.inputs[1 - index]
    if not jnp.issubdtype(dtype, jnp.inexact):
        return True
    if jnp.finfo(dtype).maxexp < np.finfo(np.float32).maxexp:
        return False  # In float16, a scaled term can overflow or vanish where the sum would not.
    if node.name == "div":
        return _is_safe_divisor(flow, other)
    return not _may_be_infinite(flow, other)
