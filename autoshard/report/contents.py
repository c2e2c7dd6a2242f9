"""A plan's figures, which each of its formats reads."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from jax.sharding import Mesh, NamedSharding

from autoshard.cost.memory import Memory
from autoshard.hardware.chips import Hardware
from autoshard.report.advice import Advice, ranked
from autoshard.report.evidence import Evidence
from autoshard.report.explain import Explainer
from autoshard.report.memory_advice import advise_on_memory
from autoshard.report.padding import advise_on_padding
from autoshard.report.pipeline import PipelinePlan
from autoshard.report.traffic import Collective, Fallback
from autoshard.report.waste_advice import advise_on_waste
from autoshard.report.work_advice import advise_on_work


@dataclass(frozen=True, eq=False, repr=False)
class PlanContents:
    """What a plan knows.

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
        on_padding = advise_on_padding(self._evidence)
        return ranked([*on_memory, *on_work, *on_waste, *on_padding], self.fits)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._evidence, self.collectives)
