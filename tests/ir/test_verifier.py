"""The verifier refuses each kind of broken program."""

import dataclasses

import jax
import numpy as np
import pytest
from jax import lax

from autoshard.ir.collectives import Move
from autoshard.ir.graph import Attributes, Graph, Op, ShardOf, Value
from autoshard.ir.operations import Intrinsic
from autoshard.ir.placement import Placement
from autoshard.ir.verifier import InvalidProgram, verify
from autoshard.passes.sharding.layout import Layout
from autoshard.passes.verification import check_layout, check_time

SIZES = {"dp": 2, "tp": 4}


def array(*shape, dtype="float32"):
    return Value(shape, np.dtype(dtype))


def one_op(name, operand, result, params=None, **fields):
    op = Op(name, (operand,), (result,), params or {}, **fields)
    return Graph((operand,), (op,), (result,))


def gather(result, axes=("dp",)):
    return one_op(Move.ALL_GATHER, array(4), result, {"axes": axes, "dim": 0})


def loop(name, body, **fields):
    params = {"constants": 0, "carried": 1, "length": 3}
    return one_op(name, array(4), array(4), params, regions=(body,), **fields)


def sine(result):
    return one_op("sin", array(4), result, {"accuracy": None}, primitive=lax.sin_p)


def shard_of_sine(result):
    rows = (Placement((("dp",),)),)
    attributes = Attributes(shard_of=ShardOf(sine(array(4)).ops[0], rows, rows))
    return one_op("sin", array(2), result, attributes=attributes)


ON_HOST = Value((8,), np.dtype("float32"), memory_space=jax.memory.Space.Host)


def test_sound_programs_pass():
    for graph in (
        gather(array(8)),
        sine(array(4)),
        loop("scan", sine(array(4))),
        shard_of_sine(array(2)),
    ):
        assert verify(graph, SIZES) is None


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (gather(array(7, 9, dtype="int32")), r"int32\[7,9\]\), but must be \(float32\[8\]"),
        (gather(array(8), ("pp",)), "axes"),
        (gather(array(16), ("dp", "dp")), "distinct"),
        (one_op(Move.KEEP_SHARD, array(6), array(1), {"axes": ("tp",), "dim": 0}), "cannot share"),
        (sine(array(4, dtype="bfloat16")), "must be"),
        (one_op("not", array(4), array(4), primitive=lax.not_p), "JAX refuses"),
        (loop("scan", gather(array(8))), "carried results"),
        (loop("scan", one_op("print", array(4), array(4), effectful=True)), "holds an effect"),
        (dataclasses.replace(sine(array(4)), inputs=()), "not defined"),
        (gather(ON_HOST), "memory space"),
        (
            one_op(Intrinsic.PACK, array(4, 2), array(2, 3), {"dims": (0,)}),
            r"must be \(float32\[2,4\]",
        ),
        (one_op(Intrinsic.UNPACK, array(1, 8), array(4), {"dims": (None,)}), "its buffers"),
        (one_op(Intrinsic.ACCUMULATE, array(4), array(2)), "its results"),
        (one_op(Intrinsic.FINISH_TOTAL, array(4), array(2)), "its results"),
        (shard_of_sine(array(4)), r"its shards are \(float32\[4\]\), but must be \(float32\[2\]"),
    ],
)
def test_a_broken_graph(graph, message):
    with pytest.raises(InvalidProgram, match=message):
        verify(graph, SIZES)


WHOLE, ROWS, DUE = Placement(((),)), Placement((("dp",),)), Placement(((),), ("dp",))


@pytest.mark.parametrize(
    ("needed", "made", "message"),
    [
        (ROWS, WHOLE, "one factor is split"),
        (DUE, DUE, "not linear"),
        (WHOLE, DUE, "partial over"),
        (Placement((("dp", "tp"),)), WHOLE, "cannot lie"),
        (Placement((("pp",),)), WHOLE, "cannot lie"),
    ],
)
def test_a_broken_layout(needed, made, message):
    graph = sine(array(4))
    (op,) = graph.ops
    lies = {graph.inputs[0]: WHOLE, graph.outputs[0]: made}
    with pytest.raises(InvalidProgram, match=message):
        check_layout(graph, Layout(SIZES, {}, lies, {(op, 0): needed, (graph, 0): WHOLE}))


def test_an_effect_in_the_loop_over_microbatches():
    body = one_op("print", array(4), array(4), effectful=True)
    with pytest.raises(InvalidProgram, match="for each micro-batch"):
        check_time(loop(Intrinsic.MICROBATCHES, body, effectful=True).ops, is_repeated=False)
