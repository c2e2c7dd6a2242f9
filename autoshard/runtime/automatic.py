"""Runs the planner's trials on real plans, for `Auto` and for `search`."""

import dataclasses
from collections.abc import Callable, Sequence

from jax.sharding import Mesh

from autoshard.capture import compat
from autoshard.ir.graph import Shape
from autoshard.passes.request import Request
from autoshard.planner.auto.choice import Choice, as_code, strategies_for
from autoshard.planner.auto.deciding import nothing_fits, plan_budget, sketch_all, with_node_size
from autoshard.planner.auto.space import Space
from autoshard.planner.auto.strategy import Auto, limit_of
from autoshard.planner.auto.structure import Structure
from autoshard.planner.auto.trials import Trial, Trials
from autoshard.planner.hardware import Hardware, hardware_of
from autoshard.report.wording import size
from autoshard.runtime.building import Builder
from autoshard.runtime.executable import Executable, unchanged_state
from autoshard.strategies import FSDP, ExpertParallel, Pipeline, Strategy, TensorParallel

_PLANS_FOR_THE_BEST = 6


@dataclasses.dataclass
class Contest:
    """The candidates for one call, under one limit."""

    builder: Builder
    space: Space
    hardware: Hardware
    limit: int
    mesh_for: Callable[[Choice], Mesh]

    def strategies(self, choice: Choice) -> tuple[Strategy, ...]:
        request = self.space.request
        experts = self.space.structure.experts[1] if choice.experts else ()
        return strategies_for(choice, request.strategies, request.inherited, experts)

    def run(self, choices: Sequence[Choice], *, keeps_programs: bool) -> Trials:
        """`hardware` must have its `node_size` by now."""
        builder, space = self.builder, self.space

        def attempt(choice: Choice) -> Trial:
            request = dataclasses.replace(space.request, strategies=self.strategies(choice))
            built = builder.build(self.mesh_for(choice), request)
            product = (built.captured, built.partitioned) if keeps_programs else None
            return Trial(choice, built.plan.step_seconds, built.plan.memory, product)

        donated = set(builder.donated(space.structure.captured))
        bypassed = unchanged_state(space.structure.captured, donated)
        donated.difference_update(bypassed.values())
        sketches = sketch_all(space, choices, self.hardware, self.limit, donated, bypassed)
        trials = Trials(sketches, attempt, self.limit)
        trials.seek_fastest(min(plan_budget(space.structure.graph), _PLANS_FOR_THE_BEST))
        return trials

    def nothing_fits(self, leanest: Trial, layout: str) -> Exception:
        captured = self.space.structure.captured
        donated = self.builder.donated(captured)
        remedies = []
        if any(index not in donated for index in captured.carried.values()):
            remedies.append("donate the state with donate_argnums")
        if self.space.is_stored:
            remedies.append("plan this call first (an earlier plan has settled where state lies)")
        return nothing_fits(leanest, layout, self.limit, remedies)


class Decisions:
    """What one step's `Auto` has decided. The first plan for a model settles where it lies."""

    def __init__(self, auto: Auto) -> None:
        self._auto = auto
        self._storing: dict[tuple[str, Shape], Sequence[Strategy]] = {}

    @property
    def storing(self) -> Sequence[Strategy]:
        """The strategies by which the first plan stores its state."""
        return next(iter(self._storing.values()), [])

    def build(
        self, builder: Builder, mesh: Mesh, request_with: Callable[[Sequence[Strategy]], Request]
    ) -> Executable:
        """`request_with` takes the strategies that already store this call's state."""
        request = request_with(())
        may_loop = builder.lowering == "shard_map"
        may_stage = may_loop and not compat.is_tracing()
        structure = Structure(builder.captured(mesh, keeps_losses=may_stage), request)
        shapes = [(structure.leaves[i], structure.graph.inputs[i].shape) for i in structure.weights]
        matrices = [(leaf, shape) for leaf, shape in shapes if len(shape) > 1] or shapes
        keys = [(leaf.name, shape) for leaf, shape in matrices]
        earlier = next((self._storing[key] for key in keys if key in self._storing), None)
        request = request_with(earlier or ())
        is_stored = earlier is not None or any(request.stored(*each) for each in matrices)
        space = Space(structure, request, is_stored, may_loop, may_stage)
        hardware = builder.hardware or hardware_of(mesh.devices.flat[0])
        limit = limit_of(self._auto, hardware)
        contest = Contest(builder, space, with_node_size(hardware, mesh), limit, lambda _: mesh)
        choices = list(dict.fromkeys(space.on_mesh(mesh.shape)))
        trials = contest.run(choices, keeps_programs=True)
        best = trials.fitting[0] if trials.fitting else trials.leanest()
        strategies = contest.strategies(best.choice)
        if not trials.fitting:
            raise contest.nothing_fits(best, as_code(strategies))
        added = [strategy for strategy in strategies if strategy not in request.strategies]
        if not is_stored:
            kinds = FSDP, TensorParallel, ExpertParallel, *([] if request.pipeline else [Pipeline])
            self._storing |= dict.fromkeys(keys, tuple(s for s in added if isinstance(s, kinds)))
        captured, partitioned = best.product
        note = (
            f"Auto chose {as_code(added) if added or not strategies else 'nothing more'}: the "
            f"fastest within {size(limit)} of the {len(trials.planned)} that it planned, out of "
            f"{len(choices)} candidates"
        ) + ". The state stays where an earlier plan put it" * is_stored
        partitioned = dataclasses.replace(partitioned, notes=[note, *partitioned.notes])
        return builder.executable(captured, partitioned, mesh)
