"""Tells the weights' gradients from those of single examples, like an adversarial attack's."""

from collections.abc import Collection, Mapping, Sequence

from autoshard.ir.graph import Graph, Value
from autoshard.ir.origin import Phase
from autoshard.ir.placement import Placement
from autoshard.ir.time_axis import TIME
from autoshard.passes.analysis.dependence import Gradients, Vertex, ancestors, differentiates
from autoshard.passes.compilation import Compilation


def batch_gradients(
    step: Compilation,
    graph: Graph,
    vertices: Sequence[Vertex],
    per_example: Collection[Vertex],
    placements: Mapping[Value, Placement],
) -> Gradients[Vertex]:
    """What follows from the gradients that an update must wait for.

    Rows that follow from a gradient are activations again, and their sums are statistics. The
    exception is per-example gradients, which go on to a result that is shaped like a weight.

    Args:
        graph: The whole graph or one device's, which `vertices` and `placements` describe.
    """
    shapes = {step.graph.inputs[index].shape for index in step.inputs.weights}
    pairs = zip(graph.outputs, step.graph.outputs, strict=True)
    ends = {value for value, whole in pairs if whole.shape in shapes}
    outside = [v for v in vertices if v.phase is Phase.OUTSIDE and not differentiates(v)]
    last = [vertex for vertex in outside if not ends.isdisjoint(vertex.outputs)]
    ends.update(value for vertex in ancestors(outside, last) for value in vertex.inputs)

    def makes_activations(vertex: Vertex, gradients: set[Value]) -> bool:
        has_rows = any(v in placements and TIME in placements[v].axes for v in vertex.outputs)
        return has_rows and vertex.phase is not Phase.BACKWARD and ends.isdisjoint(vertex.outputs)

    return Gradients(vertices, per_example, unless=makes_activations)
