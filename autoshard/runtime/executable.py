"""One signature of a step, planned and ready to run."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh

from autoshard.capture.arguments import Arguments, ArrayType, Template
from autoshard.capture.step import Captured
from autoshard.hardware.links import process_count
from autoshard.lowering.program import Program
from autoshard.passes.compilation import Compilation
from autoshard.report.plan import Plan
from autoshard.report.reading import read_plan
from autoshard.runtime.pacing import note_call
from autoshard.runtime.pipeline import PipelineProgram
from autoshard.runtime.placing import put_inputs


def unchanged_state(captured: Captured, donated: Collection[int]) -> dict[int, int]:
    """The outputs that are NNX or donated inputs as they came. They bypass the program uncopied."""
    return {
        position: index
        for position, index in captured.carried.items()
        if captured.returns_input(position, index)
        and (captured.result.leaves[position].argument or index in donated)
    }


class Executable:
    def __init__(
        self,
        captured: Captured,
        compilation: Compilation,
        arguments: Arguments,
        mesh: Mesh,
        donated: Collection[int] = (),
    ) -> None:
        lowering = compilation.target.lowering
        self.captured, self.compilation = captured, compilation
        self.mesh, self.lowering, self._template = mesh, lowering, Template.of(arguments)
        donated = frozenset(donated)
        self._unchanged = unchanged_state(captured, donated)
        self._returned = [i for i in range(len(captured.graph.outputs)) if i not in self._unchanged]
        self._donated = donated.difference(self._unchanged.values())
        self._names = [leaf.name for leaf in captured.leaves]
        constants: list[ArrayType] = [
            (a.shape, a.dtype, a.weak_type) for a in map(jax.typeof, captured.constants)
        ]
        signature: dict[str, Any] = {
            "input_types": [*arguments.types, *constants],
            "weak_outputs": captured.weak_outputs,
            "returned": self._returned,
            "donated": sorted(self._donated),
        }
        self.program = (
            PipelineProgram(compilation, mesh, **signature)
            if compilation.staged
            else Program(compilation, mesh, lowering, **signature)
        )
        self._constants, self._spans_processes = captured.constants, process_count(mesh) > 1

    @functools.cached_property
    def plan(self) -> Plan:
        shardings = self.program.input_shardings
        given = shardings[: len(shardings) - len(self._constants)]
        return read_plan(
            self.captured,
            self.compilation,
            self.mesh,
            donated=self._donated,
            input_shardings=shardings,
            shaped_shardings=functools.partial(self._template.shaped_like_arguments, given),
            compile_programs=self.program.executables,
        )

    def _all_outputs(self, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
        if not self._unchanged:
            return results
        outputs: list[Any] = [None] * (len(results) + len(self._unchanged))
        for position, result in zip(self._returned, results, strict=True):
            outputs[position] = result
        for position, index in self._unchanged.items():
            outputs[position] = inputs[index]
        return outputs

    def compile(self) -> None:
        program = self.program
        _ = program.calls if isinstance(program, PipelineProgram) else program.compiled

    def run(self, leaves: Sequence[Any]) -> list[Any]:
        self.compile()  # What cannot compile must fail before anything is moved.
        arrays, shardings = [*leaves, *self._constants], self.program.input_shardings
        inputs = put_inputs(arrays, shardings, self._names, self._spans_processes, self._donated)
        self._constants = inputs[len(leaves) :]
        with jax.disable_jit(False):
            results = self.program.run(*inputs)
        if self.program.platform == "cpu" and not self.compilation.staged:
            note_call(results)
        return self._all_outputs(inputs, results)

    def inline(self, leaves: Sequence[Any]) -> list[Any]:
        """Runs the program inside the caller's trace.

        Its derivative is that of the step as written, since the per-device program has lost the
        step's custom derivatives and stop_gradients. XLA partitions that derivative.
        """
        inputs = [*leaves, *self.captured.constants]
        shardings = self.program.input_shardings

        def as_written(*inputs: Any) -> list[Any]:
            outputs = self.captured.replay(inputs)
            return [outputs[position] for position in self._returned]

        def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            moved = [
                i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)
            ]

            def of_moved(*changed: Any) -> list[Any]:
                current = dict(enumerate(primals)) | dict(zip(moved, changed, strict=True))
                if self.mesh.explicit_axes:
                    return as_written(*current.values())
                return as_written(
                    *jax.lax.with_sharding_constraint(list(current.values()), shardings)
                )

            return jax.jvp(of_moved, [primals[i] for i in moved], [tangents[i] for i in moved])

        call = jax.custom_jvp(jax.jit(self.program.traceable))
        call.defjvp(derivative, symbolic_zeros=True)
        return self._all_outputs(inputs, call(*inputs))
