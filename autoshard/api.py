"""`parallelize`, and the parallel step that it returns."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from autoshard.capture import compat
from autoshard.capture.arguments import Arguments, Parameters
from autoshard.capture.nnx_objects import FlatteningCache
from autoshard.capture.step import capture
from autoshard.errors import ShardingError
from autoshard.ir.graph import Shape
from autoshard.ir.leaves import Leaf
from autoshard.ir.placement import Placement, group_size
from autoshard.lowering.program import LOWERINGS
from autoshard.mesh import is_virtual, refuse_virtual
from autoshard.passes.check_strategies import check_strategies
from autoshard.passes.compile import partition_step
from autoshard.passes.pipeline.options import chunks_for_each_stage
from autoshard.passes.readable import without_carried_batch
from autoshard.passes.request import Request, Target
from autoshard.planner.hardware import Hardware, as_hardware
from autoshard.report.plan import Plan
from autoshard.runtime.agreement import Agreement
from autoshard.runtime.buffers import process_count
from autoshard.runtime.executable import Executable, unchanged_state
from autoshard.runtime.initialise import initialise
from autoshard.runtime.storage import Storage
from autoshard.strategies import FSDP, Pipeline, Place, Schedule, Strategy

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


@dataclass(frozen=True)
class _Settings:
    mesh: Mesh
    strategies: tuple[Strategy, ...]
    static: tuple[Numbers, Names]
    donate: tuple[Numbers, Names]
    batch: Sequence[int | str] | None
    like: "ParallelStep | None"
    lowering: str
    strict: bool
    hardware: Hardware | None


class ParallelStep:
    """A one-device step that runs on a mesh. Call it as you would the step itself."""

    def __init__(self, function: Callable[..., Any], settings: _Settings) -> None:
        if not callable(function):
            raise ShardingError(
                f"parallelize decorates a function, not a {type(function).__name__}."
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._settings = function, settings
        self._parameters = Parameters(function)
        static = (
            compat.static_arguments(function)
            if settings.static == (None, None)
            else settings.static
        )
        self._static = self._parameters.select(*static, "static")
        self._donate = self._parameters.select(*settings.donate, "donate")
        if both := (self._static.keywords & self._donate.keywords):
            raise ShardingError(f"{sorted(both)} cannot be both static and donated. Choose one.")
        self._flattened = FlatteningCache()
        self._executables: dict[Hashable, Executable] = {}
        self._storage = Storage()
        self._agreement = functools.cache(self._make_agreement)
        self._bound: tuple[Any, ...] = ()

    def __get__(self, instance: Any, owner: type | None = None) -> "ParallelStep":
        """As a method it shares its programs among instances, and `plan` takes no `self`."""
        if instance is None:
            return self
        method = object.__new__(ParallelStep)
        vars(method).update(vars(self), _bound=(instance,))
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_virtual(self._settings.mesh)
        is_tracing = compat.is_tracing()
        prepare = self._prepare if is_tracing else self._prepare_together
        arguments, executable = prepare(args, kwargs)
        outputs = (executable.inline if is_tracing else executable.run)(arguments.leaves)
        return executable.captured.result.deliver(outputs, arguments, is_tracing)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these real or abstract arguments will do. Nothing is compiled or run."""
        return self._prepare(args, kwargs)[1].plan

    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: this process loads part `index` of `count` for `local_batch`.

        Processes that work on the same rows, as a pipeline's stages do, get the same index.
        """
        if (agreement := self._agreement()) is None:
            return 0, 1
        return agreement.shards.of_process[jax.process_index()], agreement.shards.count

    def init(
        self, make_state: Callable[[], Sequence[Any]], /, *rest: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Builds the step's leading arguments directly in their shards.

        Args:
            make_state: Returns them as a tuple. Host arrays that it closes over, such as
                pretrained weights, go straight to their shards.
            rest: The step's other arguments, real or abstract.
        """
        refuse_virtual(self._settings.mesh)
        if compat.is_tracing():
            raise ShardingError(
                "step.init compiles and runs by itself. Call it outside jit and grad."
            )

        def plan_step(state: tuple[Any, ...]) -> tuple[Arguments, Executable]:
            return self._prepare_together((*state, *rest), kwargs, will_run=False)

        def static_among(count: int) -> set[int]:
            skipped = len(self._bound)
            return {
                position - skipped for position in self._static.among(skipped + count + len(rest))
            }

        agree_on = agreement.on_state if (agreement := self._agreement()) else None
        return initialise(make_state, plan_step, static_among, self._settings.mesh, agree_on)

    def _make_agreement(self) -> Agreement | None:
        mesh = self._settings.mesh
        if is_virtual(mesh.devices.flat[0]) or jax.process_count() == 1:
            return None
        request = self._request(())
        count = request.microbatch.count if request.microbatch else None
        count = request.pipeline.microbatches if request.pipeline else count
        return Agreement(mesh, request.batch_axes, count or 1)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        return Arguments.of((*self._bound, *args), kwargs, self._static, self._flattened)

    def _prepare(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Arguments, Executable]:
        arguments = self._flatten(args, kwargs)
        if agreement := self._agreement():
            return agreement.assume(arguments, self._executable)
        return arguments, self._executable(arguments)

    def _prepare_together(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], will_run: bool = True
    ) -> tuple[Arguments, Executable]:
        if agreement := self._agreement():
            flatten = functools.partial(self._flatten, args, kwargs)
            return agreement.reach(flatten, self._executable, will_run=will_run)
        return self._prepare(args, kwargs)

    def _executable(self, arguments: Arguments) -> Executable:
        like = self._settings.like
        key = arguments.signature(), len(like._storage) if like else 0
        executable = self._executables.get(key)
        if executable is None:
            executable = self._build(arguments)
            self._storage.record(executable)
            if not any(
                isinstance(constant, jax.core.Tracer) for constant in executable.captured.constants
            ):
                self._executables[key] = executable
        return executable

    def _stored(self, leaf: Leaf, shape: Shape) -> Placement | None:
        like = self._settings.like
        theirs = like._storage.by_name_or_path(leaf, shape) if like else None
        return theirs or self._storage.by_name(leaf, shape)

    def _stage_of(self, leaf: Leaf) -> int | None:
        like = self._settings.like
        theirs = like._storage.stage_of(leaf) if like else None
        return self._storage.stage_of(leaf) if theirs is None else theirs

    def _strategies(self) -> list[Strategy]:
        """A pipeline that was left to find its own cuts keeps those of an earlier plan."""
        like = self._settings.like
        staged = (like._storage.staged if like else None) or self._storage.staged
        return [
            dataclasses.replace(s, split=staged.split, chunks=s.chunks or staged.shape.chunks)
            if staged and isinstance(s, Pipeline) and s.split is None
            else s
            for s in self._settings.strategies
        ]

    def _inherited(self) -> Sequence[Strategy]:
        """How the other step stores its state and, until it has a plan, its annotations too."""
        if (like := self._settings.like) is None:
            return ()
        inherited: list[Strategy] = []
        for strategy in (*like._strategies(), *like._inherited()):
            if isinstance(strategy, FSDP):  # Its units may name modules that this step lacks.
                inherited.append(dataclasses.replace(strategy, units=None))
            elif isinstance(strategy, Pipeline):  # This step's batch may divide otherwise.
                chunks = chunks_for_each_stage(
                    strategy, group_size(strategy.axes, like._settings.mesh.shape)
                )
                schedule: Schedule = "gpipe" if chunks > 1 else "auto"
                inherited.append(
                    dataclasses.replace(
                        strategy, microbatches=None, chunks=chunks, schedule=schedule
                    )
                )
            elif not like._storage:
                inherited.append(strategy)
        return inherited

    def _request(self, names: Sequence[str]) -> Request:
        return Request(
            self._strategies(),
            names,
            self._settings.batch,
            self._stored,
            self._stage_of,
            self._inherited(),
            spans_processes=process_count(self._settings.mesh) > 1,
        )

    def _build(self, arguments: Arguments) -> Executable:
        settings = self._settings
        places = [strategy for strategy in settings.strategies if isinstance(strategy, Place)]
        outputs = tuple(item for place in places for item in (place.outputs or {}).items())
        args, kwargs = arguments.dynamic
        names = self._parameters.names_in_call(len(args), kwargs)
        request = self._request(names)
        if settings.lowering == "jit" and (request.pipeline or request.microbatch):
            raise ShardingError(
                "Microbatch and Pipeline cut up the per-device program, so they need "
                "lowering='shard_map'. Remove lowering='jit'."
            )
        captured = capture(
            self._function,
            arguments,
            self._parameters,
            settings.mesh,
            module_outputs=outputs,
            keeps_losses=request.pipeline is not None,
        )
        captured = without_carried_batch(captured, request)
        positions = self._donate.among(len(args))
        donated = [
            index
            for index, leaf in enumerate(captured.leaves)
            if (
                leaf.argument in self._donate.keywords
                if leaf.position is None
                else leaf.position in positions
            )
        ]
        target = Target.of(settings.mesh, settings.lowering)
        partitioned = partition_step(
            captured, target, request, unchanged_state(captured, set(donated))
        )
        executable = Executable(
            captured,
            partitioned,
            arguments,
            settings.mesh,
            settings.lowering,
            donated,
            settings.hardware,
        )
        if settings.strict and (fallbacks := executable.plan.fallbacks):
            listed = "".join(f"\n  {f.source}: {f.operation}: {f.reason}" for f in fallbacks[:10])
            raise ShardingError(
                f"strict=True forbids running operations whole on every device:{listed}"
            )
        return executable


def parallelize(
    mesh: Mesh,
    *strategies: Strategy,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    batch: int | str | Sequence[int | str] | None = None,
    like: ParallelStep | None = None,
    lowering: str = "shard_map",
    strict: bool = False,
    hardware: Hardware | str | None = None,
) -> Callable[[Callable[..., Any]], ParallelStep]:
    """A decorator that runs a one-device step on `mesh`, with the same results.

    Args:
        strategies: In any order. A mesh axis that nothing names holds replicas.
        static_argnums: As in `jax.jit`, like the next three.
        batch: Names, positions or leaf paths of what has the batch as its leading dimension. By
            default the argument named `batch`, or else the last ones that hold plain arrays.
        like: Another parallel step whose state this one reads where it lies.
        lowering: "shard_map" emits each collective itself. "jit" hands the placements to XLA.
        strict: Whether a fallback is an error.
        hardware: What the plan's estimates assume, if not the mesh's own kind of device.
    """
    if not isinstance(mesh, Mesh):
        raise ShardingError(
            f"parallelize takes a mesh first, not a {type(mesh).__name__}: write "
            "@parallelize(make_mesh({'dp': -1}), DataParallel('dp'))."
        )
    check_strategies(mesh, strategies, lowering)
    if lowering not in LOWERINGS:
        raise ShardingError(f"lowering is {lowering!r}, but must be one of {LOWERINGS}.")
    if like is not None and not isinstance(like, ParallelStep):
        raise ShardingError(f"like= takes a step made by parallelize, not a {type(like).__name__}.")
    if like is not None and like._settings.mesh != mesh:
        raise ShardingError(
            f"like= names a step on the mesh {dict(like._settings.mesh.shape)}, and this one is "
            f"on another, {dict(mesh.shape)}. Steps that share weights must share a mesh."
        )
    selectors = [batch] if isinstance(batch, int | str) else batch
    if selectors is not None and not (
        isinstance(selectors, Sequence) and all(isinstance(s, int | str) for s in selectors)
    ):
        raise ShardingError(
            f"batch= takes argument names, positions or leaf paths, not a {type(batch).__name__}."
        )
    hardware = None if hardware is None else as_hardware(hardware)
    static, donate = (static_argnums, static_argnames), (donate_argnums, donate_argnames)
    settings = _Settings(
        mesh, strategies, static, donate, selectors, like, lowering, strict, hardware
    )
    return lambda function: ParallelStep(function, settings)
