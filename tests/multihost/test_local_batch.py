"""What needs no second process: checks of `local_batch`, and who loads which rows."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import autoshard as ash
from autoshard.multihost.padding import Brought, Padding
from autoshard.runtime.data_shards import DataShards
from tests.support import DP, dp8, integers


def test_in_one_process_the_rows_are_the_batch():
    step = ash.parallelize(dp8(), DP)(lambda batch: batch["ids"].sum() * batch["scale"])
    batch = {"ids": integers(9, 8, 3), "scale": 2}
    assert step.data_shard() == (0, 1)
    assert step(ash.local_batch(batch, pad=0)) == 2 * batch["ids"].sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"image": 0}}, "pad names 'image'.*'images'"),
        ({"pad": -100}, "fills images with -100.*uint8"),
        ({"pad": {"ids": 0.5}}, "fills ids with 0.5"),
        ({"pad": "zero"}, "no value of its dtype"),
        ({"pad": 0, "buckets": [8, 0]}, "buckets must be sizes"),
    ],
)
def test_bad_padding_is_refused_on_a_laptop_too(options, message):
    batch = {"ids": integers(9, 4), "images": np.zeros((4, 2), np.uint8)}
    with pytest.raises(ash.ShardingError, match=message):
        ash.local_batch(batch, **options)


def test_text_and_tracers_are_refused():
    with pytest.raises(ash.ShardingError, match="names holds <U1"):
        ash.local_batch({"names": np.array(["a", "b"])})
    with pytest.raises(ash.ShardingError, match="outside jit"):
        jax.jit(ash.local_batch)(np.ones(2))


@pytest.mark.parametrize(
    ("shape", "each", "expected"),
    [
        ({"dp": 8}, 2, [0, 1, 2, 3]),
        ({"dp": 2, "tp": 4}, 2, [0, 0, 1, 1]),
        ({"pp": 2, "dp": 2, "tp": 2}, 2, [0, 1, 0, 1]),
        ({"pp": 2, "dp": 2, "tp": 2}, 4, [0, 0]),
        ({"dp": 4, "tp": 3}, 2, [0, 0, 0, 1, 1, 1]),
        ({"pp": 2, "dp": 3}, 2, [0, 0, 0]),
    ],
)
def test_processes_with_common_rows_share_a_shard(shape, each, expected):
    devices = [SimpleNamespace(process_index=i // each) for i in range(len(expected) * each)]
    grid = np.reshape(devices, list(shape.values()))
    shards = DataShards(SimpleNamespace(devices=grid, axis_names=[*shape], shape=shape), ("dp",))
    assert [shards.of_process[process] for process in range(len(expected))] == expected
    assert shards.count == max(expected) + 1


@pytest.mark.parametrize(("buckets", "length"), [(None, 96), ((50, 77), 77), ((50,), 70)])
def test_only_dimensions_that_differ_are_padded(buckets, length):
    shapes = {0: (5, 70, 2, 33), 1: (3, 41, 5, 33)}
    brought = {p: [Brought("x", "int32", shape, True, buckets)] for p, shape in shapes.items()}
    bucketed, *_, tight = Padding(row_multiple=4).common_shapes(brought)
    assert bucketed == [(8, length, buckets[0] if buckets else 6, 33)]
    assert tight == [(8, 70, 5, 33)]
