"""Operations that treat each element on its own."""

from typing import Any

import jax.numpy as jnp

from autoshard.ir.graph import Op
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import LocalView, Rule, along, jointly, over_leading

_NONLINEAR = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj cos cosh cospi device_put
    digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mulhi ne nextafter not one_minus_square or philox2x32 philox4x32 polygamma
    polynomial population_count pow real reciprocal reduce_precision regularized_incomplete_beta
    rem round rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square tan tanh tanpi threefry2x32 threefry4x32 xor zeta
""".split()  # noqa: SIM905
_ADDITIVE = ("add", "add_any", "sub", "neg", "copy")
ELEMENTWISE = frozenset({*_NONLINEAR, *_ADDITIVE, "select_n", "mul", "div", "convert_element_type"})


@rule_for(*_NONLINEAR)
def _nonlinear(op: Op) -> Rule:
    return along(op)


@rule_for(*_ADDITIVE)
def _additive(op: Op) -> Rule:
    return along(op, linear=jointly(op))


@rule_for("select_n")
def _select(op: Op) -> Rule:
    return along(op, linear=jointly(op, start=1))


@rule_for("mul")
def _product(op: Op) -> Rule:
    return along(op, linear=((0,), (1,)))


@rule_for("div")
def _quotient(op: Op) -> Rule:
    rounds = not jnp.issubdtype(op.outputs[0].dtype, jnp.inexact)
    return along(op, linear=() if rounds else ((0,),))


@rule_for("convert_element_type")
def _convert(op: Op) -> Rule:
    """A conversion that rounds nothing is linear."""
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    are_floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (before, after))
    is_exact = before == after or (are_floats and after.itemsize >= max(4, before.itemsize))
    return along(op, linear=((0,),) if is_exact else ())


@rule_for("bitcast_convert_type")
def _bitcast(op: Op) -> Rule:
    """A change of width adds or removes a last dimension."""
    return over_leading(op, min(len(op.inputs[0].shape), len(op.outputs[0].shape)))


@rule_for("empty")
def _uninitialised(op: Op) -> Rule:
    def local(view: LocalView) -> Any:
        return view.bind(shape=view.result_shape())

    return along(op, local=local)
