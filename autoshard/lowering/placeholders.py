"""Stands in for cuDNN's attention when compiling for a virtual GPU.

cuDNN builds its kernels through NVIDIA's driver, which a machine with no GPU lacks. An opaque call
with the same operands and results leaves the rest of the program as XLA would compile it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from autoshard.ir.flops import ATTENTION
from autoshard.ir.graph import Op

_is_driverless = contextvars.ContextVar("is_driverless", default=False)


@contextlib.contextmanager
def driverless(is_so: bool) -> Iterator[None]:
    token = _is_driverless.set(is_so)
    try:
        yield
    finally:
        _is_driverless.reset(token)


def needs_placeholder(op: Op) -> bool:
    return op.name in ATTENTION and _is_driverless.get()


def placeholder(op: Op, kernel: Callable[..., Any], args: Sequence[Any]) -> Any:
    """An opaque call with `kernel`'s results, which compiles under `xla_gpu_mock_custom_calls`."""
    results = jax.eval_shape(kernel, *args)
    return jax.ffi.ffi_call(f"placeholder_for_{op.name}", results)(*(x for x in args if x.size))
