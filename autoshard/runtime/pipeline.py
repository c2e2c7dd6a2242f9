"""Runs a pipelined step: each program on its stage's devices, without waiting for results."""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from autoshard.capture.arguments import ArrayType
from autoshard.errors import ShardingError
from autoshard.ir.graph import Value
from autoshard.ir.placement import Axes, Placement
from autoshard.lowering.stage import compile_stage, stacked_sharding
from autoshard.passes.compile import Partitioned
from autoshard.passes.pipeline.programs import FINISH, StageProgram
from autoshard.passes.pipeline.script import Run, Send, write_script

_RUNS_AHEAD = 8
"""Further ahead, XLA:CPU deadlocks, and elsewhere queued results would fill the memory."""


def stage_meshes(mesh: Mesh, axes: Axes) -> list[Mesh]:
    """Each keeps all the axes' names, with one device along the pipeline's."""
    meshes = []
    for position in np.ndindex(*(mesh.shape[axis] for axis in axes)):
        at = {axis: slice(i, i + 1) for axis, i in zip(axes, position, strict=True)}
        devices = mesh.devices[tuple(at.get(axis, slice(None)) for axis in mesh.axis_names)]
        meshes.append(Mesh(devices, mesh.axis_names, axis_types=(AxisType.Auto,) * devices.ndim))
    return meshes


def _assemble(
    shape: Sequence[int], sharding: NamedSharding, holders: Sequence[jax.Array]
) -> jax.Array:
    """An array made of other arrays' buffers, with no copy."""
    buffers = {shard.device: shard.data for array in holders for shard in array.addressable_shards}
    devices = sharding.addressable_devices_indices_map(tuple(shape))
    return jax.make_array_from_single_device_arrays(
        tuple(shape), sharding, [buffers[d] for d in devices]
    )


class PipelineProgram:
    """Stands in for `lowering.program.Program` when the step has stages."""

    def __init__(
        self,
        partitioned: Partitioned,
        mesh: Mesh,
        *,
        input_types: Sequence[ArrayType],
        weak_outputs: Sequence[bool],
        returned: Sequence[int],
        donated: Collection[int] = (),
    ) -> None:
        staged = partitioned.staged
        assert staged is not None
        self._staged, self._returned, self._input_types = staged, returned, input_types
        self._meshes, self.script = stage_meshes(mesh, staged.axes), write_script(staged)
        self.platform: str = mesh.devices.flat[0].platform
        inputs, outputs = staged.stacked.inputs, staged.stacked.outputs
        placements, output_placements = partitioned.input_placements, partitioned.output_placements
        sharding_on = functools.cache(
            lambda stage, placement: NamedSharding(self._meshes[stage], placement.spec)
        )

        def sharding(
            parts: Sequence[int], stages: Sequence[int], placements: Sequence[Placement]
        ) -> NamedSharding:
            placement = placements[parts[0]]
            if len(parts) == 1:
                return sharding_on(stages[parts[0]], placement)
            return NamedSharding(
                mesh, placement.with_dim(0, (*staged.axes, *placement.dims[0])).spec
            )

        self.input_shardings = [
            sharding(parts, staged.input_stages, placements) for parts in inputs
        ]
        self._output_shardings = [
            sharding(parts, staged.output_stages, output_placements) for parts in outputs
        ]
        self._results = {
            part: (sharding_on(staged.output_stages[part], output_placements[part]), weak)
            for parts, weak in zip(outputs, weak_outputs, strict=False)
            for part in parts
        }
        self._given = {
            staged.inputs[part]: (
                partitioned.whole.inputs[part],
                weak,
                functools.partial(sharding_on, placement=placements[part]),
            )
            for parts, (_, _, weak) in zip(inputs, input_types, strict=True)
            for part in parts
        }
        self._donated = {staged.inputs[part] for index in donated for part in inputs[index]}

    def _donations(self, program: StageProgram) -> set[Value]:
        """Accumulators, and donated state in the update that replaces it and reads it last."""
        if program.part != FINISH:
            return set(program.accumulators)
        staged = self._staged
        replaced = {staged.stacked.carried.get(position) for position in program.results}
        (run,) = (s for s in self.script.steps if isinstance(s, Run) and s.program is program)
        return {
            staged.inputs[slot] for slot in replaced.intersection(run.frees) if slot is not None
        } & self._donated

    def _compile(self, program: StageProgram) -> jax.stages.Compiled:
        given = {
            value: jax.ShapeDtypeStruct(
                whole.shape, whole.dtype, weak_type=weak, sharding=sharding_on(program.stage)
            )
            for value in program.graph.inputs
            if value in self._given
            for whole, weak, sharding_on in [self._given[value]]
        }
        results = [self._results[position] for position in program.results]
        return compile_stage(
            program, self._meshes[program.stage], given, results, self._donations(program)
        )

    @functools.cached_property
    def compiled(self) -> dict[StageProgram, jax.stages.Compiled]:
        return {program: self._compile(program) for program in self._staged.programs}

    def executables(self) -> list[jax.stages.Compiled]:
        return list(self.compiled.values())

    @functools.cached_property
    def _calls(self) -> list[tuple[Any, Any, list[int], list[int], list[int]]]:
        """For each step of the script: its program and index, or None and its target shardings."""

        @functools.cache
        def index(stage: int, microbatch: int) -> jax.Array:
            return jax.device_put(
                np.int32(microbatch), NamedSharding(self._meshes[stage], PartitionSpec())
            )

        def call(step: Run | Send) -> tuple[Any, Any]:
            if isinstance(step, Run):
                return self.compiled[step.program], index(step.program.stage, step.microbatch)
            stacked = stacked_sharding(self._meshes[step.target])
            return None, [
                stacked if step.sender else self._given[v][2](step.target) for v in step.values
            ]

        return [(*call(step), step.reads, step.writes, step.frees) for step in self.script.steps]

    def _parts(self, array: Any, parts: Sequence[int]) -> list[Any]:
        if len(parts) == 1:
            return [array]
        given = (self._given[self._staged.inputs[part]] for part in parts)
        return [
            _assemble(whole.shape, on(stage), [array]) for stage, (whole, _, on) in enumerate(given)
        ]

    def run(self, *inputs: Any) -> list[Any]:
        stacked, made = self._staged.stacked, self.script.outputs
        slots = [
            part
            for array, parts in zip(inputs, stacked.inputs, strict=True)
            for part in self._parts(array, parts)
        ]
        slots += [None] * (self.script.slots - len(slots))
        tokens: collections.deque[jax.Array] = collections.deque()
        window = _RUNS_AHEAD * (1 if self.platform == "cpu" else len(self._meshes))
        for compiled, extra, reads, writes, frees in self._calls:
            if compiled is None:
                results = jax.device_put([slots[slot] for slot in reads], extra)
            else:
                if len(tokens) >= window:
                    tokens.popleft().block_until_ready()
                results = compiled(extra, *[slots[slot] for slot in reads])
                tokens.append(results.pop())
            for slot, array in zip(writes, results, strict=True):
                slots[slot] = array
            for slot in frees:
                slots[slot] = None
        outputs = []
        for position in self._returned:
            first, *others = arrays = [slots[made[part]] for part in stacked.outputs[position]]
            shape = (len(arrays) * first.shape[0], *first.shape[1:]) if others else None
            outputs.append(
                _assemble(shape, self._output_shardings[position], arrays) if shape else first
            )
        return outputs

    def traceable(self, *args: Any) -> list[Any]:
        raise ShardingError(
            "A pipelined step runs many programs from the host, so it cannot be inside jit, scan, "
            "grad or vmap. Call it directly, or use Microbatch in place of Pipeline."
        )
