"""Collectives of several operands, and values in another memory."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import autoshard as ash
from autoshard.ir.collectives import Move, ring_traffic
from autoshard.ir.graph import Graph, Op, Value
from autoshard.ir.verifier import verify
from autoshard.lowering.evaluate import Evaluator
from autoshard.passes.compile import run_passes
from autoshard.passes.dump import format_step
from autoshard.passes.sharding.layout import Layout
from benchmarks.workloads import costs
from tests.passes.alone import captured_step
from tests.support import DP, assert_same, normal, shaped


@pytest.mark.parametrize(
    ("move", "params", "rows", "expected"),
    [
        (Move.ALL_GATHER, {"dim": 0}, 4, lambda x: np.tile(x, (2, 1))),
        (Move.ALL_REDUCE, {"reduction": "sum"}, 2, lambda x: np.tile(x[:2] + x[2:], (2, 1))),
        (Move.REDUCE_SCATTER, {"dim": 0}, 1, lambda x: x[:2] + x[2:]),
    ],
)
def test_a_collective_moves_each_of_its_operands(move, params, rows, expected):
    mesh, arrays = ash.make_mesh({"dp": 2}), [normal(4, 3), normal(4, 5)]
    inputs = tuple(Value((2, x.shape[1]), x.dtype) for x in arrays)
    outputs = tuple(value.like((rows, value.shape[1])) for value in inputs)
    graph = Graph(inputs, (Op(move, inputs, outputs, {"axes": ("dp",), **params}),), outputs)
    verify(graph, mesh.shape)
    evaluate = functools.partial(Evaluator("cpu", Layout(mesh.shape, {}, {}, {})), graph)
    mapped = jax.jit(
        jax.shard_map(evaluate, mesh=mesh, in_specs=P("dp"), out_specs=P("dp"), check_vma=False)
    )
    assert_same(mapped(*arrays), [expected(x) for x in arrays])
    sent = sum(
        t.sent for t in costs.collectives(mapped.lower(*arrays).compile().as_text(), 2).values()
    )
    assert sent == ring_traffic(move, sum(value.nbytes for value in outputs), 2)


def test_a_shard_keeps_its_arrays_memory_space():
    def offloading(batch):
        parked = jax.device_put(batch * 2, jax.memory.Space.Host)
        return jax.device_put(parked, jax.memory.Space.Device)

    text = format_step(run_passes(captured_step(offloading, (shaped(4),), {"dp": 2}, [DP])))
    assert "%2: float32[2]@host = device_put(%1)" in text
    assert "%3: float32[2] = device_put(%2)" in text
