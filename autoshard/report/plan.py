"""What a parallel step will do, before it runs."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from autoshard.errors import ShardingError
from autoshard.planner.hardware import Hardware
from autoshard.planner.memory import Memory
from autoshard.report.advice import Advice, ranked
from autoshard.report.comparison import compare
from autoshard.report.evidence import Evidence
from autoshard.report.explain import Explainer, format_explanations
from autoshard.report.export import export
from autoshard.report.memory_advice import advise_on_memory
from autoshard.report.page import format_fragment, format_page
from autoshard.report.pipeline import PipelinePlan
from autoshard.report.text import format_plan
from autoshard.report.traffic import Collective, Fallback
from autoshard.report.waste_advice import advise_on_waste
from autoshard.report.work_advice import advise_on_work


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The result of `step.plan(...)`. `print` it for a summary.

    Memory and time are estimates, worked out when they are first read.

    Attributes:
        placements: Each input leaf's sharding, by argument name and path. Large arrays that the
            step closes over are listed as `<closure>.0` and so on.
        batch: The names of the leaves that are split as the batch.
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
    _evidence: Evidence = field(kw_only=True)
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

    @property
    def hardware(self) -> Hardware:
        """What the estimates assume."""
        return self._evidence.estimate.hardware

    @property
    def peak_bytes(self) -> int:
        """The most memory that any device holds during a step."""
        return self._evidence.estimate.peak_bytes

    @property
    def memory(self) -> Memory:
        """What `peak_bytes` consists of."""
        return self._evidence.estimate.memory

    @property
    def fits(self) -> bool:
        """Whether `peak_bytes` is within a device's memory."""
        return self._evidence.estimate.fits

    @property
    def step_seconds(self) -> float:
        return self._evidence.estimate.step_seconds

    @property
    def tokens_per_second(self) -> float | None:
        """Over all devices. None unless the batch holds integers of shape (rows, length)."""
        return self._evidence.estimate.tokens_per_second

    @functools.cached_property
    def advice(self) -> tuple[Advice, ...]:
        """The costliest avoidable things, worst first. A good plan has none."""
        on_work = advise_on_work(self._evidence, self.fallbacks, self.pipeline)
        on_memory, whole_weights = advise_on_memory(self._evidence)
        on_waste = advise_on_waste(self._evidence, self.collectives, whole_weights)
        return ranked([*on_memory, *on_work, *on_waste], self.fits)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._evidence, self.collectives)

    def explain(self, subject: str | Collective, /) -> str:
        """Which annotation led to something, through which operations and lines.

        Args:
            subject: A leaf's name, a pattern of leaves, or one of `collectives`.
        """
        if isinstance(subject, str):
            return format_explanations(self._explainer.leaves(subject))
        if isinstance(subject, Collective) and subject in self.collectives:
            return format_explanations([self._explainer.collective(subject)])
        given = "another plan's" if isinstance(subject, Collective) else type(subject).__name__
        raise ShardingError(
            f"explain takes a leaf's name, a pattern or a collective of this plan, not {given}."
        )

    def compare(self, other: "Plan", /) -> str:
        """A table of this plan's figures beside another's, and of the leaves that moved."""
        if not isinstance(other, Plan):
            raise ShardingError(
                f"compare takes another plan, from step.plan(...), not a {type(other).__name__}."
            )
        return compare(self, other)

    def to_dict(self) -> dict[str, Any]:
        """What `to_json` writes."""
        return export(self)

    def to_json(self) -> str:
        """Every figure, leaf and collective, as strict JSON with a `format_version`."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """A whole page, which needs no network and runs no script."""
        return format_page(self)

    def compile(self) -> list[jax.stages.Compiled]:
        """XLA's executables, one for each distinct program. A later call reuses them."""
        return self._compile()

    def __repr__(self) -> str:
        return format_plan(self)

    def _repr_html_(self) -> str:
        return format_fragment(self)
