"""Replays operations that hold a traced body, such as Pallas kernels, inside a shard_map.

Their bodies are typed for the mesh that the step was traced under, and JAX refuses to mix those
types with a shard_map's. So they are staged as a primitive that lowers in their own context.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_replay_p = Primitive("autoshard_replay")
_replay_p.multiple_results = True


def _bind(equation: Any, *args: Any) -> list[Any]:
    primitive = equation.primitive
    return jax.tree.leaves(primitive.bind(*args, **primitive.get_bind_params(equation.params)))


def _untyped(avals: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]


def _result_types(*avals: Any, equation: Any) -> list[Any]:
    with equation.ctx.manager:
        results = jax.make_jaxpr(lambda *args: _bind(equation, *args))(*_untyped(avals)).out_avals
    return _untyped(results)


def _lower(context: Any, *args: Any, equation: Any) -> Any:
    with equation.ctx.manager:
        context = context.replace(avals_in=_untyped(context.avals_in))
        return mlir.lower_fun(lambda *args: _bind(equation, *args))(context, *args)


_replay_p.def_abstract_eval(_result_types)
mlir.register_lowering(_replay_p, _lower)


def replay(equation: Any, *args: Any) -> list[Any]:
    return _replay_p.bind(*args, equation=equation)
