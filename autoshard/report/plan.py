"""What a parallel step will do, before it runs."""

import html
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from autoshard.report.pipeline import PipelinePlan
from autoshard.report.text import format_plan
from autoshard.report.traffic import Collective, Fallback


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The result of `step.plan(...)`. `print` it for a summary.

    Attributes:
        placements: Each input leaf's sharding, by argument name and path. Large arrays that the
            step closes over are listed as `<closure>.0` and so on.
        batch: The names of the leaves whose leading dimension is the batch.
        collectives: In program order.
        notes: What autoshard decided or could not do, such as a leaf that FSDP left whole.
    """

    mesh: Mesh
    lowering: str
    placements: Mapping[str, NamedSharding]
    batch: tuple[str, ...]
    collectives: list[Collective]
    fallbacks: list[Fallback]
    notes: tuple[str, ...]
    pipeline: PipelinePlan | None
    _types: Mapping[str, jax.ShapeDtypeStruct] = field(kw_only=True)
    _shardings: Callable[[], tuple[Any, ...]] = field(kw_only=True)
    _compile: Callable[[], list[jax.stages.Compiled]] = field(kw_only=True)

    @property
    def shardings(self) -> tuple[Any, ...]:
        """The placements as pytrees shaped like the arguments, with None for static ones."""
        return self._shardings()

    @property
    def sent_bytes(self) -> int:
        """What the busiest device sends in one step, by the ring model."""
        by_stage: Counter[int | None] = Counter()
        for collective in self.collectives:
            by_stage[collective.stage] += collective.sent_bytes
        return max(by_stage.values(), default=0)

    def compile(self) -> list[jax.stages.Compiled]:
        """XLA's executables, one for each distinct program. A later call reuses them."""
        return self._compile()

    def __repr__(self) -> str:
        return format_plan(self, self._types)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
