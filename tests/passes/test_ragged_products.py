"""Ragged products in tiles, their price, and the exchange of rows that accelerators run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autoshard as ash
from autoshard.ir.graph import Tiling
from autoshard.lowering import rows
from autoshard.passes.partition import tile_products
from tests.passes.small_models import trained
from tests.passes.sorted_mixtures import Mixture
from tests.passes.test_sorted_rows import BATCH, EP, loss_of, make_params
from tests.support import DP, assert_same, check, normal

ROWS = 37
SIZES = [(9, 9, 9, 10), (0, 37, 0, 0), (1, 0, 0, 1), (0, 0, 0, 0), (8, 16, 0, 5), (30, 1, 20, 4)]
METHODS = pytest.mark.parametrize("in_loop", [True, False], ids=["loop", "batch"])


@pytest.fixture
def tiles_of_eight(monkeypatch, in_loop):
    monkeypatch.setattr(
        tile_products, "fastest_tiling", lambda op, _: op.marked(tiling=Tiling(8, in_loop))
    )


def with_gradients(matrices, sizes, batch):
    result, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), batch, matrices)
    return result, *pull_back(jnp.cos(result))


@METHODS
def test_tiles_give_the_product_and_its_gradients_for_any_sizes(tiles_of_eight):
    step = ash.parallelize(ash.make_mesh({"dp": 1}), DP)(with_gradients)
    for sizes in SIZES:
        args = normal(4, 5, 3), np.int32(sizes), normal(ROWS, 5)
        assert_same(step(*args), jax.jit(with_gradients)(*args))


@METHODS
def test_tiles_ignore_what_the_rows_of_no_group_hold(tiles_of_eight):
    step = ash.parallelize(ash.make_mesh({"dp": 1}), DP)(with_gradients)
    matrices, sizes, batch = normal(4, 5, 3), np.int32(SIZES[4]), normal(ROWS, 5)
    spoilt = np.where(np.arange(ROWS)[:, None] < sizes.sum(), batch, np.nan)
    assert_same(step(matrices, sizes, spoilt), with_gradients(matrices, sizes, batch))


@pytest.mark.slow
@METHODS
def test_tiles_on_split_rows_at_the_experts_and_in_a_local_map(tiles_of_eight):
    check(with_gradients, normal(4, 5, 3), np.int32(SIZES[4]), normal(40, 5))
    trained(loss_of(Mixture()), make_params(), BATCH, {"ep": 4}, EP)

    def local(x, keys, matrices):
        order, counts = jnp.argsort(keys.ravel()), jnp.bincount(keys.ravel(), length=4)
        y = lax.ragged_dot(x.reshape(len(order), -1)[order], matrices, counts)[jnp.argsort(order)]
        return y[:, : x.shape[-1]].reshape(x.shape)

    def mapped(params, batch):
        keys = (batch @ params["router"]).argmax(-1)
        return ash.local_map(local, "b t _, b t, _ _ _ -> b t _")(
            batch, keys, params["experts"]["up"]
        )

    trained(loss_of(mapped), make_params(), BATCH, {"dp": 4}, DP)


@pytest.mark.parametrize("extra", [jnp.diagonal, lambda w: jax.debug.print("{}", w[0, 0]) or 1.0])
def test_a_local_map_may_do_anything_beside_its_product(extra):
    def local(x, w):
        return lax.ragged_dot(x, w, jnp.array([len(x), 0])) * extra(w[0])

    check(
        lambda w, batch: ash.local_map(local, "b _, _ _ _ -> b _")(batch, w),
        normal(2, 4, 4),
        normal(8, 4),
    )


def planned_product(chip, groups, width=4096, **options):
    typed = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    mesh = ash.make_mesh({"dp": 1}, ash.virtual_devices(chip, 1))
    step = ash.parallelize(mesh, DP, **options)(lambda w, n, batch: lax.ragged_dot(batch, w, n))
    sizes = jax.ShapeDtypeStruct((groups,), np.int32)
    return step.plan(typed((groups, width, width)), sizes, typed((2**15, width)))


@pytest.mark.parametrize(("groups", "width"), [(8, 4096), (128, 1024)])
def test_xlas_own_product_is_priced_as_dense_on_a_gpu_and_tiles_beat_it(groups, width):
    useful, rows_bytes = 2 * 2**15 * width**2, 2 * 2**15 * width
    dense, tiled = (
        planned_product("h100", groups, width, lowering=x) for x in ("jit", "shard_map")
    )
    assert dense._evidence.estimate.flops == groups * useful
    assert dense.peak_bytes > groups * rows_bytes > tiled.peak_bytes - 2 * groups * width**2
    assert tiled._evidence.estimate.flops < 2.1 * useful
    assert tiled.step_seconds < dense.step_seconds / 4
    assert planned_product("tpu-v5p", groups, width)._evidence.estimate.flops == useful


def documented_ragged_all_to_all(x, room, starts, sizes, landings, received, *, axis_name):
    """What `lax.ragged_all_to_all` is documented to do. It gives NaN if the sizes disagree."""
    me, devices = lax.axis_index(axis_name), lax.axis_size(axis_name)
    everyones = lax.all_gather(x, axis_name)
    starts, sizes, landings = (
        lax.all_gather(table, axis_name).reshape(devices, devices, -1)[:, me]
        for table in (starts, sizes, landings)
    )
    positions = jnp.arange(len(room))
    for sender, piece in np.ndindex(sizes.shape):
        offsets = positions - landings[sender, piece]
        is_written = (offsets >= 0) & (offsets < sizes[sender, piece])
        arriving = everyones[sender][starts[sender, piece] + offsets]
        room = jnp.where(is_written.reshape(-1, *[1] * (x.ndim - 1)), arriving, room)
    return jnp.where((sizes.ravel() == received).all(), room, jnp.nan).astype(x.dtype)


def test_the_ragged_exchange_names_the_right_rows(monkeypatch):
    monkeypatch.setattr(rows, "_in_blocks", rows._ragged)
    monkeypatch.setattr(lax, "ragged_all_to_all", documented_ragged_all_to_all)
    layer = Mixture(choose=lambda choice: 2 * choice - 1, bias="none", activate=jnp.cos)
    step = ash.parallelize(ash.make_mesh({"ep": 2}), EP)(lambda p, batch: layer(p, batch))
    assert_same(step(make_params(), BATCH), jax.jit(layer)(make_params(), BATCH))
    assert "all-to-all" not in step.plan(make_params(), BATCH).compile()[0].as_text()
