"""`search`: the best mesh and strategies for a step on some devices."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from autoshard.api import ParallelStep
from autoshard.config.writing import new_config
from autoshard.errors import ShardingError
from autoshard.mesh import is_virtual, make_mesh
from autoshard.passes.request import Request
from autoshard.planner.auto.choice import Choice, as_code
from autoshard.planner.auto.deciding import plan_budget, with_node_size
from autoshard.planner.auto.space import ROLES, Space
from autoshard.planner.auto.strategy import Auto, limit_of
from autoshard.planner.auto.structure import Structure
from autoshard.planner.auto.trials import Trial, Trials
from autoshard.planner.hardware import Hardware, as_hardware, hardware_of
from autoshard.planner.virtual import VirtualDevice
from autoshard.report.ranking import Ranking, Row, mesh_in_words
from autoshard.report.wording import size
from autoshard.runtime.automatic import Contest
from autoshard.runtime.buffers import process_count
from autoshard.runtime.building import Builder, Numbers, Source, as_selectors
from autoshard.strategies import Strategy

_ROWS_SHOWN = 12


@dataclass(frozen=True)
class Candidate:
    """A layout, with the estimates that `parallelize(mesh, *strategies)` gives in its plan."""

    mesh: Mesh
    strategies: tuple[Strategy, ...]
    step_seconds: float
    peak_bytes: int

    def to_yaml(self) -> str:
        """The text of a config that `load_config` reads back to this mesh and these strategies."""
        return new_config(self.mesh, self.strategies)


def _as_devices(given: object) -> list[Any]:
    if isinstance(given, Mesh | np.ndarray):
        given = list((given.devices if isinstance(given, Mesh) else given).flat)
    devices = list(given) if isinstance(given, Iterable) else []
    if not devices or not all(isinstance(d, jax.Device) or is_virtual(d) for d in devices):
        raise ShardingError(
            "search takes a list of devices, as in devices=jax.devices() or "
            f"devices=virtual_devices('h100', 64), not {given!r:.80}."
        )
    if len(set(devices)) < len(devices):
        raise ShardingError("search was given a device twice. List each once.")
    if len({device.hardware if is_virtual(device) else None for device in devices}) > 1:
        raise ShardingError(
            "search was given virtual devices together with others. Pass real ones, or those of "
            "one call of virtual_devices."
        )
    return devices


def _trace(builder: Builder, request: Request, mesh: Mesh) -> Structure:
    """Under a mesh that has every axis that the model's annotations name."""
    captured = builder.captured(mesh, keeps_losses=True)
    if named := captured.context.absent_axes:
        count, hardware = 2 ** len(named), hardware_of(mesh.devices.flat[0])
        stand_ins = [VirtualDevice(hardware, index, count) for index in range(count)]
        captured = builder.captured(make_mesh(dict.fromkeys(named, 2), stand_ins), True)
    return Structure(captured, request)


def _axis_names(structure: Structure) -> dict[str, str]:
    """By role. Of the axes that annotations name, one takes the rows and one the tensor splits."""
    on_rows, elsewhere = structure.annotated
    names = dict.fromkeys(("dp", "fsdp"), on_rows[-1]) if on_rows else {}
    if "tp" not in elsewhere and (foreign := [axis for axis in elsewhere if axis not in ROLES]):
        names["tp"] = foreign[-1]
    return names


def _rank(title: str, trials: Trials, contest: Contest) -> Ranking[Candidate]:
    """Of the plans that give the axes the same roles, only the fastest is listed."""
    best: dict[Choice, Trial] = {}
    for trial in trials.fitting:
        best.setdefault(trial.choice.roles, trial)
    figures = [(trial.choice, trial.seconds, trial.memory.total) for trial in best.values()]
    found = [Candidate(contest.mesh_for(c), contest.strategies(c), s, b) for c, s, b in figures]
    others = itertools.islice(trials.only_sketched().items(), max(_ROWS_SHOWN - len(found), 0))
    rows = [Row(c.shape, contest.strategies(c), s, b) for c, s, b in figures]
    rows += [Row(choice.shape, contest.strategies(choice), *sketch) for choice, sketch in others]
    return Ranking(title, found, rows)


def search(
    fn: Callable[..., Any],
    /,
    *args: Any,
    devices: Sequence[Any],
    memory_limit: int | str | None = None,
    hardware: Hardware | str | None = None,
    static_argnums: Numbers = None,
    donate_argnums: Numbers = None,
    batch: int | str | Sequence[int | str] | None = None,
    axis_name: str | Sequence[str] | None = None,
) -> Ranking[Candidate]:
    """Ranks meshes and strategies for the call `fn(*args)`. Nothing is compiled or run.

    Args:
        args: Real or abstract.
        devices: Real or virtual. Every mesh uses them all.
        memory_limit: As for `Auto`, like `hardware`.
        static_argnums: As for `parallelize`, like the next three.

    Returns:
        Layouts that fit, fastest first. Each has a `mesh` and `strategies` for `parallelize`.
    """
    if isinstance(fn, ParallelStep) or not callable(fn):
        raise ShardingError(
            f"search takes the one-device function, not a {type(fn).__name__}. That of a parallel "
            "step is its __wrapped__."
        )
    auto, devices = Auto(memory_limit=memory_limit, hardware=hardware), _as_devices(devices)
    chip = hardware_of(devices[0]) if hardware is None else as_hardware(hardware)
    source = Source(fn, (static_argnums, None), (donate_argnums, None), axis_name)
    flat = make_mesh({"<all>": len(devices)}, devices)
    names, spans_processes = source.parameters.names_in_call(len(args), ()), process_count(flat) > 1
    request = Request((), names, as_selectors(batch), spans_processes=spans_processes)

    def trace() -> tuple[Builder, Structure]:
        builder = Builder(source, source.flatten(args, {}), hardware=chip)
        return builder, _trace(builder, request, flat)

    builder, structure = source.attempt(trace, args)
    space = Space(structure, request)
    mesh_of = functools.cache(lambda shape: make_mesh(dict(shape), devices))
    nodes, limit = with_node_size(chip, flat), limit_of(auto, chip)
    contest = Contest(builder, space, nodes, limit, lambda choice: mesh_of(choice.shape))
    choices = space.on_devices(len(devices), nodes.node_size or 1, _axis_names(structure))
    trials = contest.run(list(dict.fromkeys(choices)), keeps_programs=False)
    if not trials.fitting:
        lean = trials.leanest()
        layout = f"{as_code(contest.strategies(lean.choice))} on {mesh_in_words(lean.choice.shape)}"
        raise contest.nothing_fits(lean, layout)
    trials.seek_variety(plan_budget(structure.graph))
    title = f"Layouts for {len(devices)} x {chip.name}, within {size(limit)} a device"
    return _rank(title, trials, contest)
