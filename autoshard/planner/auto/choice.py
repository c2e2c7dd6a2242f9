"""One candidate: a mesh shape, a role for each axis, and the options of those roles."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from autoshard.ir.placement import Axes
from autoshard.strategies import (
    FSDP,
    ContextParallel,
    DataParallel,
    ExpertParallel,
    Microbatch,
    Pipeline,
    Strategy,
    TensorParallel,
)

Kind = TypeVar("Kind", bound=Strategy)


class Choice(NamedTuple):
    """Includes what the user has chosen. An axis with no role holds replicas.

    Attributes:
        rows: The axes that split the batch's rows.
        sharded: FSDP's axes, which may be among those of rows, experts or context.
        annotated: Those of `tensor` that annotations or an earlier plan fill, with no strategy.
    """

    shape: tuple[tuple[str, int], ...]
    rows: Axes = ()
    sharded: Axes = ()
    experts: Axes = ()
    context: Axes = ()
    tensor: Axes = ()
    annotated: Axes = ()
    pipeline: Axes = ()
    stage: int = 0
    reshards: bool = True
    sequence: bool = False
    microbatches: int = 1
    chunks: int = 1

    def devices(self, axes: Axes) -> int:
        return math.prod([size for axis, size in self.shape if axis in axes]) if axes else 1

    @property
    def roles(self) -> "Choice":
        """Itself without the options."""
        return Choice(*self[:8])

    @property
    def traits(self) -> frozenset[str]:
        """The mechanisms that it uses."""
        used = {
            "rows": self.rows,
            "sharded": self.sharded,
            "experts": self.experts,
            "context": self.context,
            "tensor": self.tensor,
            "pipeline": self.pipeline,
            "sequence": self.sequence,
            "microbatches": self.microbatches > 1,
            "chunks": self.chunks > 1,
        }
        return frozenset(name for name, is_used in used.items() if is_used)


def first_of(kind: type[Kind], strategies: Sequence[Strategy]) -> Kind | None:
    return next((strategy for strategy in strategies if isinstance(strategy, kind)), None)


def _axis(axes: Sequence[str]) -> str | Axes:
    return axes[0] if len(axes) == 1 else tuple(axes)


def strategies_for(
    choice: Choice, given: Sequence[Strategy], held: Sequence[Strategy], experts: Sequence[str]
) -> tuple[Strategy, ...]:
    """`given`, completed. The strategies in `held` store the state already, and aren't repeated."""
    known = (*given, *held)
    found = [strategy for strategy in given if not isinstance(strategy, Pipeline)]
    if choice.sharded and not first_of(FSDP, known):
        axis = _axis(choice.sharded)
        found.append(FSDP(axis, stage=choice.stage, reshard_after_forward=choice.reshards))
    if choice.experts and not first_of(ExpertParallel, known):
        found.append(ExpertParallel(_axis(choice.experts), experts))
    splitting = [s.axes for s in found if isinstance(s, DataParallel | FSDP | ExpertParallel)]
    if rows := [axis for axis in choice.rows if not any(axis in axes for axes in splitting)]:
        found.append(DataParallel(_axis(rows)))
    if choice.context and not first_of(ContextParallel, given):
        found.append(ContextParallel(_axis(choice.context)))
    named = [axis for s in known if isinstance(s, TensorParallel) for axis in s.axes]
    if tensor := [axis for axis in choice.tensor if axis not in (*named, *choice.annotated)]:
        found.append(TensorParallel(_axis(tensor), sequence=choice.sequence))
    if (pipeline := first_of(Pipeline, known)) or choice.pipeline:
        pipeline = pipeline or Pipeline(_axis(choice.pipeline))
        if not first_of(Pipeline, given) and not choice.microbatches % choice.devices(
            pipeline.axes
        ):
            pipeline = dataclasses.replace(pipeline, schedule="auto")
        chunks = choice.chunks if choice.chunks > 1 else pipeline.chunks
        found.append(dataclasses.replace(pipeline, microbatches=choice.microbatches, chunks=chunks))
    elif choice.microbatches > 1 and not first_of(Microbatch, given):
        found.append(Microbatch(choice.microbatches))
    return tuple(found)


def changed_fields(strategy: Strategy) -> dict[str, object]:
    """Those that differ from their defaults."""
    fields = dataclasses.fields(strategy)  # type: ignore[arg-type]
    pairs = ((field, getattr(strategy, field.name)) for field in fields)
    return {field.name: value for field, value in pairs if value != field.default}


def as_code(strategies: Sequence[Strategy]) -> str:
    """As one would write them."""

    def call(strategy: Strategy) -> str:
        arguments = (
            repr(value) if name in ("axis", "count") else f"{name}={value!r}"
            for name, value in changed_fields(strategy).items()
        )
        return f"{type(strategy).__name__}({', '.join(arguments)})"

    return ", ".join(map(call, strategies)) or "replicas only"
