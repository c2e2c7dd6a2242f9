"""Marks each operation with the module that ran it, and places modules' outputs.

Linen reports its modules' paths. NNX does not, so while a step is traced its modules carry a tag
and their classes' methods are wrapped. Both are undone when tracing ends.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from flax import linen, nnx

from autoshard.capture.primitives import capturing, constrain, rank_needed
from autoshard.errors import ShardingError
from autoshard.ir.leaves import names, near_matches
from autoshard.ir.origin import Phase
from autoshard.strategies import UserPlacement

_SCOPE_MARK, _CALLER_MARK = "@", "<"
_CONTAINERS = (nnx.Module, nnx.Pytree, nnx.List, nnx.Dict)
_patching = threading.RLock()


class _Tag(int):
    """Stands in for a flag that NNX copies through split, merge and flatten.

    It equals the flag, so that a tagged module has the same tree structure as an untagged one.
    Sibling layers' tags may differ, or `nnx.remat(f)(layer, x)` would reuse the first layer's
    trace for all of them, and its scopes with it.
    """

    path: str
    full_path: str

    def __eq__(self, other: object) -> bool:
        trace = _current.get()
        if trace and isinstance(other, _Tag) and trace.tells_apart(self.path, other.path):
            return False
        return int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


class SiblingsMayNeedToMatch(Exception):
    """Tracing failed after two layers were told apart, as stacking them with tree.map does."""


@dataclass
class _Trace:
    """The state of one step's tracing."""

    outputs: tuple[tuple[str, UserPlacement], ...]
    siblings_match: bool
    told_apart: bool = False
    module: str = ""
    called: dict[str, None] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)
    linen_classes: dict[str, type] = field(default_factory=dict)

    def tells_apart(self, path: str, other: str) -> bool:
        """Inside one of the two, a reused trace is harmless: `read_name_stack` renames it."""
        is_inside = [f"{each}.".startswith(f"{self.module}.") for each in (path, other)]
        if self.siblings_match or path == other or is_inside[0] != is_inside[1]:
            return False
        self.told_apart = True
        return True

    def call(self, path: str, full_path: str, is_call: bool, run: Callable[[], Any]) -> Any:
        caller, self.module = self.module, path
        try:
            with jax.named_scope(f"{_SCOPE_MARK}{path}{_CALLER_MARK}{caller}"):
                result = run()
                return self._place(result, path, full_path) if is_call else result
        finally:
            self.module = caller

    def _place(self, result: Any, path: str, full_path: str) -> Any:
        self.called[path] = None
        for pattern, placement in self.outputs:
            if not (names(pattern, path) or names(pattern, full_path)):
                continue
            self.matched.add(pattern)
            label = f"Place(outputs={pattern!r})"
            leaves, structure = jax.tree.flatten(result)
            arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
            # Scalars beside the main result are passed over; if nothing fits, that is an error.
            fitting = [i for i in arrays if leaves[i].ndim >= rank_needed(placement)]
            for i in fitting or arrays:
                leaves[i] = constrain(leaves[i], placement, label)
            result = jax.tree.unflatten(structure, leaves)
        return result


_current: contextvars.ContextVar[_Trace | None] = contextvars.ContextVar("trace", default=None)


def _scoped(name: str, method: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(self, type(self))
        trace, tag = _current.get(), self._pytree__state.is_setup
        if trace is None or not isinstance(tag, _Tag):
            return bound(*args, **kwargs)
        run = functools.partial(bound, *args, **kwargs)
        return trace.call(tag.path, tag.full_path, name == "__call__", run)

    return scoped


def _intercept_linen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    trace, run = _current.get(), functools.partial(method, *args, **kwargs)
    if trace is None or context.module.scope is None or context.method_name == "setup":
        return run()
    path = ".".join(context.module.path)
    trace.linen_classes[path] = type(context.module)
    return trace.call(path, path, context.method_name == "__call__", run)


def _public_methods(classes: set[type]) -> list[tuple[type, str, Any]]:
    return [
        (cls, name, member)
        for cls in {base for leaf_class in classes for base in leaf_class.__mro__}
        if issubclass(cls, nnx.Module) and cls not in _CONTAINERS
        for name, member in vars(cls).items()
        if (inspect.isfunction(member) and not name.startswith("_"))
        or (
            name == "__call__"
            and hasattr(member, "__get__")
            and not isinstance(member, staticmethod)
        )
    ]


@contextlib.contextmanager
def _methods_wrapped(classes: set[type]) -> Iterator[None]:
    with _patching:
        originals = _public_methods(classes)  # Outside the lock, they could be another's wrappers.
        try:
            for cls, name, member in originals:
                setattr(cls, name, _scoped(name, member))
            yield
        finally:
            for cls, name, member in originals:
                setattr(cls, name, member)


def remove_tags(nodes: Any) -> None:
    for _, node in nnx.iter_graph(nodes, graph=True):
        if isinstance(node, nnx.Module) and isinstance(node._pytree__state.is_setup, _Tag):
            node._pytree__state._is_setup = bool(node._pytree__state.is_setup)


@contextlib.contextmanager
def module_scopes(
    roots: Mapping[str, Any], outputs: tuple[tuple[str, UserPlacement], ...], siblings_match: bool
) -> Iterator[dict[str, type]]:
    """Scopes the modules called inside, and yields the class of each Linen one by path.

    Args:
        roots: The NNX objects among the arguments, by name.
        siblings_match: Whether like layers keep equal tree structures, at the cost of their paths.
    """
    classes: set[type] = set()
    for name, root in roots.items():
        modules = {
            path: m for path, m in nnx.iter_graph(root, graph=True) if isinstance(m, nnx.Module)
        }
        for path, module in modules.items():
            state: Any = module._pytree__state
            if isinstance(state.is_setup, _Tag):
                continue
            depth = next(end for end in range(len(path) + 1) if path[:end] in modules)
            tag = state._is_setup = _Tag(state.is_setup)
            tag.path = ".".join(map(str, path[depth:]))
            tag.full_path = ".".join(map(str, (name, *path)))
            classes.add(type(module))
    trace = _Trace(outputs, siblings_match)
    token = _current.set(trace)
    # Placing outputs needs every module to run, so then no earlier trace may be reused.
    cache_key = object() if outputs else True
    try:
        with (
            capturing(cache_key),
            _methods_wrapped(classes),
            linen.intercept_methods(_intercept_linen),
        ):
            yield trace.linen_classes
    except Exception as error:
        if trace.told_apart:
            raise SiblingsMayNeedToMatch from error
        raise
    finally:
        _current.reset(token)
    for pattern, _ in outputs:
        if pattern not in trace.matched:
            raise ShardingError(
                f"Place(outputs={pattern!r}) matches no module that the step calls."
                f"{near_matches(pattern, filter(None, trace.called))} An NNX module must be "
                "reached from an argument; elsewhere, use autoshard.reshard."
            )


def read_name_stack(name_stack: Any, module: str, phase: Phase) -> tuple[str, Phase]:
    """An equation's module and phase, given those of the equation that contains it."""
    scopes = []
    for entry in name_stack.stack:
        if entry.name.startswith(_SCOPE_MARK):
            scopes.append(entry.name[1:].partition(_CALLER_MARK))
        elif type(entry).__name__ == "Transform":
            if entry.name == "transpose":
                phase = Phase.BACKWARD
            elif entry.name == "jvp" and phase is Phase.OUTSIDE:
                phase = Phase.FORWARD
    for path, _, traced_in in scopes:
        # JAX reuses one trace of a jitted or rematerialised layer for its like-shaped siblings.
        # Autodiff inlines it, so the sibling's own scope may be in this very stack.
        is_reused = module and traced_in and module.count(".") == traced_in.count(".")
        if is_reused and path.startswith(f"{traced_in}."):
            path = module + path[len(traced_in) :]
        module = path
    return module, phase
