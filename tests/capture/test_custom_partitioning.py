"""`custom_partitioning` splits as its own rule and callback say, also around an opaque kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import DP, assert_same, dp2_tp4, normal

X = np.abs(normal(8, 16))
FEATURES = ash.Place({"batch": P("dp", "tp")})

opaque_p = Primitive("opaque_copy")
opaque_p.def_abstract_eval(lambda x: x)
opaque_p.def_impl(lambda x: x)
mlir.register_lowering(opaque_p, lambda _, x: [x])


def normalised(x):
    return opaque_p.bind(x) / x.sum(-1, keepdims=True)


def partitioned(function, partition, **rule):
    custom = custom_partitioning(function)
    custom.def_partition(partition=partition, **rule)
    return custom


def as_given(mesh, args, result):
    return mesh, normalised, args[0].sharding, (args[0].sharding,)


def by_rows_only(mesh, args, result):
    rows = NamedSharding(mesh, P(args[0].sharding.spec[0]))
    return mesh, normalised, rows, (rows,)


def with_its_own_sum(mesh, args, result):
    axis = args[0].sharding.spec[1]

    def local(x):
        total = x.sum(-1, keepdims=True)
        return opaque_p.bind(x) / (lax.psum(total, axis) if axis else total)

    return mesh, local, args[0].sharding, (args[0].sharding,)


def planned(function, reference, *strategies, **options):
    step = ash.parallelize(dp2_tp4(), DP, *strategies, strict=True, **options)(
        lambda batch: function(batch)
    )
    assert_same(step(X), reference(X))
    return step.plan(X)


@pytest.mark.parametrize(
    ("partition", "rule"),
    [
        (as_given, {"sharding_rule": "b d -> b d", "need_replication_factors": ("d",)}),
        (by_rows_only, {"sharding_rule": "... d -> ... d"}),
        (by_rows_only, {"sharding_rule": lambda mesh, operands, results: "b d -> b d"}),
        (with_its_own_sum, {"sharding_rule": "b d -> b d"}),
    ],
)
def test_rows_split_and_features_stay_whole(partition, rule):
    plan = planned(
        partitioned(normalised, partition, **rule), normalised, FEATURES, ash.Microbatch(2)
    )
    assert {(c.kind, c.axes) for c in plan.collectives} == {("all-gather", ("tp",))}


@pytest.mark.parametrize("lowering", ["shard_map", "jit"])
def test_a_reduction_factor_is_summed(lowering):
    def summed(x):
        return opaque_p.bind(x).sum(0)

    def partition(mesh, args, result):
        rows, features = args[0].sharding.spec

        def local(x):
            return lax.psum(summed(x), rows) if rows else summed(x)

        return mesh, local, NamedSharding(mesh, P(features)), (args[0].sharding,)

    custom = partitioned(summed, partition, sharding_rule="b d -> d", reduction_factors=("b",))
    plan = planned(custom, summed, FEATURES, lowering=lowering)
    assert [(c.kind, c.axes) for c in plan.collectives] == [("all-reduce", ("dp",))]


def test_a_mean_is_not_taken_for_a_sum():
    def mean(x):
        return x.mean(0)

    def partition(mesh, args, result):
        rows, features = args[0].sharding.spec

        def local(x):
            return lax.pmean(mean(x), rows) if rows else mean(x)

        return mesh, local, NamedSharding(mesh, P(features)), (args[0].sharding,)

    custom = partitioned(mean, partition, sharding_rule="b d -> d", reduction_factors=("b",))
    assert [c.kind for c in planned(custom, mean).collectives] == ["all-reduce"]


def test_scaled_matmul_splits_by_rows():
    def product(batch):
        narrow = batch.astype(jnp.float8_e4m3fn)
        scales = jnp.ones((*batch.shape[:2], 1), jnp.float8_e8m0fnu)
        return jax.nn.scaled_matmul(narrow, narrow, scales, scales)

    x = np.ones((8, 4, 32), np.float32)
    step = ash.parallelize(dp2_tp4(), DP, strict=True)(product)
    assert not step.plan(x).collectives
    if jax.__version_info__ >= (0, 12):  # Before, it has no lowering for CPUs.
        assert_same(step(x), jax.jit(product)(x))


def test_a_result_that_the_callback_leaves_unsummed_is_not_summed():
    def both(x, b):
        return x.sum(0), 2 * b

    def partition(mesh, args, results):
        rows = args[0].sharding.spec[0]

        def local(x, b):
            return lax.psum(x.sum(0), rows) if rows else x.sum(0), 2 * b

        return mesh, local, *(tuple(x.sharding for x in side) for side in (results, args))

    custom = partitioned(both, partition, sharding_rule="b d, d -> d, d", reduction_factors=("b",))
    planned(lambda x: custom(x, X[0]), lambda x: both(x, X[0]))


def test_a_callback_that_reads_the_whole_size_gets_it():
    def partition(mesh, args, result):
        return mesh, lambda x: x ** args[0].shape[0], args[0].sharding, (args[0].sharding,)

    planned(
        partitioned(lambda x: x ** len(x), partition, sharding_rule="b d -> b d"), lambda x: x**8
    )
