"""Sizes that don't divide and splits that aren't contiguous, with NaN in all padding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import autoshard as ash
from tests.support import (
    DP,
    assert_plan_is_true,
    assert_same,
    check_on,
    compiled_traffic,
    integers,
    normal,
    plan_on,
    sgd,
    shaped,
)

FSDP, TP, CP = ash.FSDP("dp"), ash.TensorParallel("tp"), ash.ContextParallel("cp")
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def matrices(**shapes):
    return {
        name: normal(*shape, seed=seed) / shape[-2] ** 0.5
        for seed, (name, shape) in enumerate(shapes.items())
    }


def kinds(plan):
    return set(compiled_traffic(plan))


def takes_one_pass(plan):
    return not any("whole batch" in note for note in plan.notes)


def two_layers(weights, x):
    return jnp.tanh(jnp.tanh(x @ weights["a"]) @ weights["b"])


LAYERS = matrices(a=(8, 8), b=(8, 8))
LAYOUTS = {
    "dp": ({"dp": 8}, [DP]),
    "fsdp": ({"dp": 4}, [FSDP]),
    "micro-batches": ({"dp": 2}, [DP, ash.Microbatch(3)]),
    "pipeline": ({"pp": 2, "dp": 2}, [FSDP, ash.Pipeline("pp")]),
}


def with_rows_returned(weights, key, batch):
    def loss(weights):
        kept = jax.random.bernoulli(key, 0.8, batch.shape)
        rows = two_layers(weights, kept * batch / jnp.linalg.norm(batch, axis=1, keepdims=True))
        return jnp.log1p(rows**2).mean(), rows

    (value, rows), gradients = jax.value_and_grad(loss, has_aux=True)(weights)
    return jax.tree.map(jnp.subtract, weights, gradients), value, rows.max(), rows[:, :3]


@pytest.mark.parametrize("rows", [13, slow(3), slow(2), slow(1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_number_of_rows_is_exact(layout, rows):
    shape, strategies = LAYOUTS[layout]
    if layout == "pipeline" and rows == 1:
        pytest.skip("a pipeline needs two rows")
    step = ash.parallelize(ash.make_mesh(shape), *strategies)(with_rows_returned)
    args = LAYERS, jax.random.key(0), normal(rows, 8)
    results = step(*args)
    assert_same(results, jax.jit(with_rows_returned)(*args))
    assert results[-1].is_fully_replicated or rows == 2
    assert takes_one_pass(step.plan(*args))


def test_a_padded_batch_is_split_and_the_plan_says_what_it_wastes():
    step = sgd(lambda weights, batch: two_layers(weights, batch).mean())
    plan = check_on({"dp": 8}, [DP], step, LAYERS, normal(12, 8))
    assert kinds(plan) == {"all-reduce"}
    assert "f32[2,8]" in plan.compile()[0].as_text().partition("ENTRY")[2].partition("\n")[0]
    assert plan.notes == (
        "The step pads the rows of batch from 12 to 16, for dp, which takes 25.0% of its FLOPs",
    )
    assert jax.device_put(normal(12, 8), plan.shardings[1]).shape == (12, 8)
    large = plan_on({"dp": 8}, [DP], step, {k: shaped(999, 999) for k in "ab"}, shaped(9, 999, 999))
    (advice,) = (each for each in large.advice if each.kind == "padding")
    assert "test_forms.py" in advice.problem and "16 rows" in advice.remedy


@pytest.mark.parametrize("how", ["on one device", "split", "inside jit", "inside grad", "donated"])
def test_a_short_batch_may_arrive_in_any_way(how):
    def total(weights, batch):
        return two_layers(weights, batch).sum(), batch

    mesh, batch = ash.make_mesh({"dp": 4, "tp": 2}), normal(6, 8)
    step = ash.parallelize(mesh, DP, donate_argnums=1 if how == "donated" else None)(total)
    given = jax.device_put(batch, jax.NamedSharding(mesh, P("tp")) if how == "split" else None)
    wrap = {"inside jit": jax.jit, "inside grad": functools.partial(jax.grad, has_aux=True)}
    wrap = wrap.get(how, lambda function: function)
    assert_same(wrap(step)(LAYERS, given), wrap(total)(LAYERS, batch))


def test_the_arrays_of_a_batch_may_differ_in_length():
    def loss(weights, batch):
        messages = batch["nodes"][batch["senders"]] @ weights["a"] * batch["edges"]
        nodes = jax.ops.segment_sum(messages, batch["receivers"], 10) + batch["nodes"]
        return (two_layers(weights, nodes) * batch["scale"]).mean()

    batch = {"nodes": normal(10, 8), "edges": normal(21, 8), "scale": normal(1, 8)}
    batch |= {"senders": integers(10, 21), "receivers": integers(9, 21)}
    check_on({"dp": 4}, [DP], sgd(loss), LAYERS, batch)


JOINS = {
    "concatenate": (lambda a, b: jnp.concatenate([a, b]), lambda y: jnp.split(y, 2)),
    "stack": (lambda a, b: jnp.stack([a, b]).reshape(-1, 8), lambda y: y.reshape(2, -1)),
    "slices": (lambda a, b: jnp.vstack([a, b]), lambda y: (y[: len(y) // 2], y[len(y) // 2 :])),
}


@pytest.mark.parametrize(
    ("join", "rows"), [("concatenate", 5), ("stack", 8), slow("slices", 8), slow("stack", 5)]
)
def test_joined_rows_stay_on_their_device_and_in_their_micro_batch(join, rows):
    def loss(weights, batch):
        joined = JOINS[join][0](batch["good"], batch["bad"])
        scores = two_layers(weights, joined).sum(1) * jnp.cos(jnp.arange(2 * rows))
        good, bad = JOINS[join][1](scores)
        return jax.nn.log_sigmoid(good - bad).mean()

    batch = {"good": normal(rows, 8), "bad": normal(rows, 8, seed=1)}
    plan = check_on({"dp": 2}, [DP, ash.Microbatch(2)], sgd(loss), LAYERS, batch)
    assert takes_one_pass(plan) and kinds(plan) == {"all-reduce"}


def _picked(hidden, head, labels):
    return -jax.nn.log_softmax(hidden @ head)[jnp.arange(len(labels)), labels]


def _entropies(hidden, head, labels):
    return cross_entropy(hidden @ head, labels)


def _scanned(losses, head, *tiles):
    def add(total, tile):
        return total + losses(tile[0], head, tile[1]).sum(), None

    return lax.scan(jax.checkpoint(add), 0.0, tiles)[0]


TILED = {
    "scan": functools.partial(_scanned, _entropies),
    "own rows": functools.partial(_scanned, _picked),
    "each token": lambda head, *tiles: lax.map(lambda t: _entropies(t[0], head, t[1]), tiles).sum(),
    "means": lambda head, *tiles: lax.map(
        lambda t: _entropies(t[0], head, t[1]).mean(), tiles
    ).sum(),
    "python": lambda head, *tiles: sum(
        _entropies(x, head, labels).sum() for x, labels in zip(*tiles, strict=True)
    ),
    "root of a tile": lambda head, *tiles: lax.map(
        lambda t: jnp.sqrt(_entropies(t[0], head, t[1]).sum()), tiles
    ).sum(),
    "pairs": functools.partial(_scanned, lambda x, head, labels: jnp.exp(x @ head @ x.T / 8)),
    "table of places": functools.partial(
        _scanned, lambda x, head, labels: jnp.tanh(x + jnp.tile(head, (4, 1))[jnp.arange(len(x))])
    ),
    "column by place": functools.partial(
        _scanned, lambda x, head, labels: (x @ head)[jnp.arange(24), jnp.arange(24) * 5 % 8]
    ),
    "two loops": lambda head, hidden, labels: (
        lax.map(jnp.sin, lax.map(lambda x: (x @ head).T, hidden)) * labels[:, None]
    ).sum(),
    "saved rows": lambda head, *tiles: lax.map(lambda t: _picked(t[0], head, t[1]), tiles).sum(),
    "by place": functools.partial(
        _scanned, lambda *args: _entropies(*args) * jnp.cos(jnp.arange(len(args[0])))
    ),
    "by tile": lambda head, *tiles: (
        jnp.cos(jnp.arange(len(tiles[0])))
        @ lax.map(lambda t: _entropies(t[0], head, t[1]).sum(), tiles)
    ),
    "decaying": lambda head, *tiles: lax.scan(
        lambda total, t: (total / 2 + _entropies(t[0], head, t[1]).sum(), None), 0.0, tiles
    )[0],
}


def check_tiled(name, rows, tiles, strategies):
    def loss(weights, batch):
        hidden = jnp.tanh(batch["x"] @ weights["a"]).reshape(-1, 8)
        parts = hidden.reshape(tiles, -1, 8), batch["labels"].reshape(tiles, -1)
        return TILED[name](weights["b"], *parts) / len(hidden)

    batch = {"x": normal(rows, 12, 8), "labels": integers(8, rows, 12)}
    return check_on({"dp": 2}, strategies, sgd(loss), LAYERS, batch)


@pytest.mark.parametrize(
    ("name", "rows", "tiles"),
    [
        ("scan", 8, 4),
        ("each token", 7, 3),
        slow("by place", 8, 2),
        slow("own rows", 8, 24),
        slow("means", 8, 8),
        slow("python", 8, 2),
    ],
)
def test_a_loss_in_tiles_couples_no_rows(name, rows, tiles):
    plan = check_tiled(name, rows, tiles, [DP, ash.Microbatch(2)])
    assert takes_one_pass(plan)
    assert max(collective.bytes for collective in plan.collectives) < rows * 12 * 8 * 4 / 2


@pytest.mark.parametrize(
    "name",
    [
        *("root of a tile", "pairs", "column by place", "two loops"),
        *map(slow, ("by place", "by tile", "saved rows", "decaying", "table of places")),
    ],
)
def test_tokens_keep_their_tile_where_it_matters(name):
    check_tiled(name, 8, 4, [DP])


def language_model(weights, batch):
    hidden = jnp.tanh(weights["table"][batch[:, :-1]])
    return cross_entropy(hidden @ weights["table"].T + weights["bias"], batch[:, 1:]).mean()


@pytest.mark.parametrize(
    ("strategies", "lowering"),
    [
        ([FSDP, TP], "shard_map"),
        ([DP, ash.TensorParallel("tp", vocab="table")], "jit"),
        slow([DP, ash.TensorParallel("tp", vocab="table")], "shard_map"),
        slow([FSDP, TP, ash.Microbatch(2)], "shard_map"),
    ],
)
def test_an_odd_vocabulary_is_split(strategies, lowering):
    weights, batch = {"table": normal(101, 16), "bias": normal(101)}, integers(101, 8, 33)
    step = sgd(language_model)
    plan = check_on({"dp": 2, "tp": 4}, strategies, step, weights, batch, lowering=lowering)
    assert plan.placements["params.table"].shard_shape((101, 16))[1] <= 4
    assert max(collective.bytes for collective in plan.collectives) < 4 * 32 * 101 * 4 / 4
    if lowering == "shard_map":
        assert_plan_is_true(plan)


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_an_index_past_the_end_never_reaches_the_padding(mode):
    def lookup(weights, batch):
        rows = jnp.take(weights["table"], batch, axis=0, mode=mode, fill_value=2)
        return (rows @ weights["table"].T).sum()

    strategy, weights = ash.TensorParallel("tp", vocab="table"), {"table": normal(13, 4) / 4}
    check_on({"tp": 4}, [strategy], sgd(lookup), weights, integers(17, 64, low=-15))


def test_sampling_and_top_k_gather_no_logits():
    def sample(weights, key, batch):
        logits = jnp.round(batch @ weights["head"], 1)  # So that there are ties.
        best, indices = lax.top_k(logits, 3)
        allowed = jnp.where(logits < best[:, -1:], -jnp.inf, logits)
        return indices, jax.random.categorical(key, allowed), logits.argmin(1)

    args = {"head": normal(8, 1001)}, jax.random.key(1), normal(64, 8)
    plan = check_on({"tp": 4}, [ash.TensorParallel("tp", column="head")], sample, *args)
    assert plan.sent_bytes < 64 * 1001 * 4 / 8
    assert_plan_is_true(plan)


def _repeating(q, k, v):
    return jax.nn.dot_product_attention(
        q, *(jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    )


def _by_einsum(q, k, v):
    groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jax.nn.softmax(jnp.einsum("btkgd,bskd->bkgts", groups, k))
    return jnp.einsum("bkgts,bskd->btkgd", scores, v)


CAUSAL = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def attention_flops(plan):
    return plan.compile()[0].cost_analysis()["flops"]


@pytest.mark.parametrize(
    ("attend", "heads", "kv_heads", "is_fused", "each"),
    [
        (CAUSAL, 14, 2, False, 2),
        (CAUSAL, 12, 12, True, 2),
        slow(_repeating, 8, 4, True, 1),
        slow(_by_einsum, 28, 4, False, 4),
        slow(_by_einsum, 8, 2, True, 1),
        slow(_repeating, 6, 3, False, 2),
        slow(CAUSAL, 6, 1, True, 1),
    ],
)
def test_any_number_of_heads_is_split(attend, heads, kv_heads, is_fused, each):
    widths = {"q": 4 * heads, "k": 4 * kv_heads, "v": 4 * kv_heads}

    def loss(weights, batch):
        if is_fused:
            parts = jnp.split(batch @ weights["qkv"], np.cumsum([*widths.values()])[:2], -1)
        else:
            parts = [batch @ weights[name] for name in widths]
        mixed = attend(*(part.reshape(2, 64, -1, 4) for part in parts))
        return ((mixed.reshape(2, 64, -1) @ weights["out"]) ** 2).mean()

    shapes = {"qkv": sum(widths.values())} if is_fused else widths
    weights = matrices(out=(widths["q"], 16), **{name: (16, n) for name, n in shapes.items()})
    plan = check_on({"tp": 8}, [TP], sgd(loss), weights, normal(2, 64, 16))
    alone = jax.jit(sgd(loss)).lower(weights, normal(2, 64, 16)).compile().cost_analysis()["flops"]
    assert attention_flops(plan) < 1.3 * alone * each / heads
    assert_plan_is_true(plan)


@pytest.mark.parametrize(("rows", "moved"), [(1, "float32[1,96]"), (256, "float32[32,96]")])
def test_the_smaller_of_a_fused_kernel_and_its_result_moves(rows, moved):
    def gated(weights, batch):
        first, second, third = jnp.split(batch @ weights["in"], 3, -1)
        return (jnp.tanh(first) * second + third) @ weights["out"]

    weights = matrices(**{"in": (32, 96), "out": (32, 32)})
    strategy = ash.TensorParallel("tp", column="in", row="out")
    plan = check_on({"tp": 4}, [strategy], gated, weights, normal(rows, 32))
    exchanges = [c for c in plan.collectives if c.kind != "all-reduce"]
    assert exchanges and all(moved in collective.reason for collective in exchanges)


def _convolved(x, kernel, **options):
    options = {"window_strides": (1,), "padding": [(2, 0)], **options}
    return lax.conv_general_dilated(x, kernel, dimension_numbers=("NWC", "WIO", "NWC"), **options)


ALONG_TOKENS = {
    "shift": lambda x, kernel: x[:, 1:] * x[:, :-1],
    "roll": lambda x, kernel: x * jnp.roll(x, 2, 1),
    "cumsum": lambda x, kernel: jnp.cumsum(x, 1) / 8 + lax.cummax(lax.stop_gradient(x), 1, True),
    "convolution": _convolved,
    "strided": functools.partial(_convolved, window_strides=(2,), padding="SAME"),
    "patches": functools.partial(_convolved, window_strides=(3,), padding="VALID"),
    "dilated": functools.partial(_convolved, rhs_dilation=(2,), padding="VALID"),
    "pad": lambda x, kernel: jnp.pad(x, [(0, 0), (1, 0), (0, 0)], constant_values=1)[:, :-1] * x,
    "last": lambda x, kernel: x * x[:, -1:],
    "attention": lambda x, kernel: CAUSAL(x[:, :, None], x[:, :, None], x[:, :, None])[:, :2, 0],
}
QUICK_ALONG = {("shift", 64), ("roll", 61), ("cumsum", 61), ("convolution", 61), ("strided", 64)}


@pytest.mark.parametrize(
    ("name", "length"),
    [
        (name, length) if (name, length) in QUICK_ALONG else slow(name, length)
        for name in ALONG_TOKENS
        for length in (64, 61)
    ],
)
def test_neighbours_exchange_only_their_edges(name, length):
    def loss(weights, batch):
        mixed = ALONG_TOKENS[name](batch @ weights["a"], weights["kernel"])
        return (jnp.sin(mixed) * jnp.cos(jnp.arange(mixed.shape[1]))[:, None]).mean()

    weights = matrices(a=(4, 4), kernel=(3, 4, 4))
    plan = check_on({"cp": 4}, [CP], sgd(loss), weights, normal(4, length, 4))
    assert_plan_is_true(plan)
    if name != "attention":
        # Six patches take 18 tokens where a device has 16, so the third reaches six past its end.
        edge = 6 if name == "patches" else 4
        assert max(collective.bytes for collective in plan.collectives) <= edge * 4 * 4 * 4


def test_a_constraint_need_not_divide():
    def loss(weights, batch):
        hidden = ash.reshard(batch @ weights["a"], P(None, "tp"))
        return jax.nn.logsumexp(hidden, 1).mean()

    plan = check_on({"tp": 4}, [], sgd(loss), matrices(a=(8, 7)), normal(64, 8))
    assert "f32[64,2]" in plan.compile()[0].as_text()


def test_fsdp_shares_a_dimension_with_the_tensor_axis():
    step = sgd(lambda weights, batch: jnp.tanh(batch @ weights["w"]).mean())
    strategies = [FSDP, ash.TensorParallel("tp", column="w")]
    plan = check_on({"dp": 2, "tp": 4}, strategies, step, matrices(w=(7, 16)), normal(8, 7))
    assert plan.placements["params.w"].spec == P(None, ("tp", "dp"))
    assert kinds(plan) == {"all-gather", "reduce-scatter", "all-reduce"}


def _beams(rows):
    return jnp.arange(rows * 4)


OWN_ROWS = {
    "floor division": lambda n: (_beams(n) // 4).reshape(n, 4),
    "reshape first": lambda n: _beams(n).reshape(n, 4) // 4,
    "repeat": lambda n: jnp.repeat(jnp.arange(n), 4).reshape(n, 4),
    "numpy": lambda n: np.arange(n * 4).reshape(n, 4) // 4,
}


@pytest.mark.parametrize("spelling", OWN_ROWS)
def test_indices_that_stay_in_their_row_are_local(spelling):
    def reorder(batch):
        cache, beams = batch
        return cache[OWN_ROWS[spelling](len(cache)), beams].sum(0)

    plan = check_on({"dp": 4}, [DP], reorder, (normal(7, 4, 8), integers(4, 7, 4)))
    assert [collective.bytes for collective in plan.collectives] == [4 * 8 * 4]


@pytest.mark.parametrize(("other", "is_local"), [(7, True), (6, False), (-1, False)])
def test_indices_that_are_sent_out_of_range_are_local(other, is_local):
    def write(batch):
        cache, places = batch
        rows = jnp.where(places > 0, jnp.arange(7), other)
        return cache.at[rows, places].add(1.0, mode="drop").sum(0)

    plan = check_on({"dp": 4}, [DP], write, (normal(7, 4), integers(4, 7)))
    assert (len(plan.collectives) == 1) == is_local


@pytest.mark.parametrize(("layers", "stages", "chunks"), [(5, 2, 1), slow(7, 4, 1), slow(5, 2, 2)])
def test_scanned_layers_need_not_divide_by_the_stages(layers, stages, chunks):
    optimizer = optax.lamb(0.01, eps=1e-2)

    def step(weights, state, keys, batch):
        def layer(x, own):
            kept = jax.random.bernoulli(own[1], 0.9, x.shape)
            return jnp.tanh(x @ own[0]["w"]) * kept * own[0]["scale"], x.mean()

        def loss(weights):
            x, means = lax.scan(layer, batch, (weights, keys))
            return (x**2).mean(), means

        gradients, means = jax.grad(loss, has_aux=True)(weights)
        updates, state = optimizer.update(gradients, state, weights)
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 1)
        return optax.apply_updates(weights, updates), state, keys, means

    weights = {**matrices(w=(layers, 8, 8)), "scale": 1 + normal(layers) / 8}
    pipeline = ash.Pipeline("pp", chunks=chunks, microbatches=stages)
    mesh = ash.make_mesh({"pp": stages, "dp": 2})
    parallel = ash.parallelize(mesh, FSDP, pipeline, donate_argnums=(0, 1))(step)
    state = expected = weights, optimizer.init(weights), jax.random.split(jax.random.key(0), layers)
    expected = jax.tree.map(jnp.copy, expected)
    for seed in range(2):
        *state, means = parallel(*state, normal(8, 8, seed=seed))
        *expected, wanted = jax.jit(step)(*expected, normal(8, 8, seed=seed))
        assert_same((state, means), (expected, wanted))
    assert state[0]["w"].addressable_shards[0].data.size == layers * 64 // mesh.size


def test_padded_rows_pass_through_a_shard_map_over_another_axis():
    def layers(weights, x):
        return jnp.tanh(x @ weights["a"]) @ weights["b"]

    def by_hand(weights, x):
        specs = {"a": P(None, "tp"), "b": P("tp")}, P()
        summed = jax.shard_map(
            lambda *args: lax.psum(layers(*args), "tp"),
            in_specs=specs,
            out_specs=P(),
            axis_names={"tp"},
        )
        return summed(weights, x)

    steps = [sgd(lambda w, x, f=f: jnp.sin(f(w, x)).mean()) for f in (by_hand, layers)]
    mesh, args = ash.make_mesh({"dp": 2, "tp": 2}), (LAYERS, normal(7, 8))
    parallel = ash.parallelize(mesh, DP, ash.Microbatch(2))(steps[0])
    assert_same(parallel(*args), steps[1](*args))
    assert takes_one_pass(parallel.plan(*args))


def test_a_step_that_reads_the_same_weights_splits_them_alike():
    mesh, weights = ash.make_mesh({"tp": 4}), {"table": shaped(101, 16), "bias": shaped(101)}
    training = ash.parallelize(mesh, ash.TensorParallel("tp", vocab="table"))(sgd(language_model))
    batch = shaped(8, 65, dtype="int32")
    sent = training.plan(weights, batch).sent_bytes
    assert (
        ash.parallelize(mesh, like=training)(language_model).plan(weights, batch).sent_bytes < sent
    )


def test_auto_pads_rather_than_leave_devices_idle():
    mesh = ash.make_mesh({"all": 8}, ash.virtual_devices("h100", 8))
    step = sgd(lambda weights, batch: two_layers(weights, batch).mean())
    args = {name: shaped(512, 512) for name in "ab"}, shaped(61, 4099, 512)
    notes = ash.parallelize(mesh, ash.Auto())(step).plan(*args).notes
    assert any(note.startswith("The step pads the") and "of batch" in note for note in notes)


def test_local_statistics_need_equal_micro_batches():
    strategies = [DP, ash.Microbatch(2, coupling="local")]
    with pytest.raises(ash.ShardingError, match=r"equal size.*Give the batch 8 rows"):
        plan_on({"dp": 2}, strategies, lambda batch: batch - batch.mean(), normal(7, 2))


def test_an_index_that_only_padding_makes_as_long_as_the_rows_is_still_a_lookup():
    def stretched(batch):
        return jnp.tanh(batch)[jnp.arange(16) // 2]

    check_on({"dp": 4}, [DP], stretched, normal(5, 4))


def test_query_heads_that_meet_each_other_are_not_shared_out():
    def loss(weights, batch):
        q, k, v = ((batch @ weights[name]).reshape(2, 32, -1, 4) for name in "qkv")
        mixed = _by_einsum(q, k, v)
        pairs = jnp.einsum("btkgd,btkhd->btkgh", mixed, mixed)
        return (mixed.reshape(2, 32, -1) @ weights["out"]).std() + (pairs**2).mean()

    weights = matrices(q=(8, 32), k=(8, 8), v=(8, 8), out=(32, 8))
    strategy = ash.TensorParallel("tp", column=["q", "k", "v"], row="out")
    check_on({"tp": 4}, [strategy], loss, weights, normal(2, 32, 8))
