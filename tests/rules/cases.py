"""A function and its arguments for each kind of operation. Add a line to test a new rule."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tests.support import integers, normal

X, Y = normal(8, 4, 12), normal(8, 4, 12, seed=1)
MATRIX, IMAGES = normal(8, 12), normal(4, 6, 6, 8)
SQUARES = normal(4, 2, 3, 3) @ normal(4, 2, 3, 3).mT + 3 * np.eye(3, dtype=np.float32)
IDS, WILD_IDS = integers(8, 4, 6), integers(12, 4, 6, low=-12)
TIES = integers(3, 8, 4, 12).astype(np.float32)
WITH_NAN = np.where(integers(40, 8, 4, 12) == 0, np.nan, X).astype(np.float32)
KEY = np.array([1, 2], np.uint32)
GROUPS = np.array([3, 0, 4], np.int32)


def with_gradient(function):
    def both(*args):
        result, pull = jax.vjp(function, *args)
        return result, [g for g in pull(jnp.cos(result)) if g.dtype != jax.dtypes.float0]

    return both


def convolve(**options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return with_gradient(
        lambda x, w: lax.conv_general_dilated(
            x, w / 8, (2, 1), "SAME", dimension_numbers=numbers, **options
        )
    )


def pool(initial, combine):
    return with_gradient(
        lambda x: lax.reduce_window(x, initial, combine, (1, 2, 3, 1), (1, 2, 1, 1), "SAME")
    )


def scatters(mode):
    def all_kinds(x, ids, updates):
        at = x.at[ids]
        return [f(updates, mode=mode) for f in (at.add, at.subtract, at.max, at.min)]

    return all_kinds


def keyed(function):
    return lambda words, *args: function(jax.random.wrap_key_data(words), *args)


@jax.custom_vjp
def doubled_gradient(x):
    return jnp.sin(x)


doubled_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 4 + x), h.sum(0)), xs[0], xs, reverse=True)[1]


def halve_until_small(x):
    return lax.while_loop(
        lambda c: jnp.abs(c[0]).max() > 0.5, lambda c: (c[0] / 2, c[1] + x.sum(0)), (x, x[0])
    )


def write_at(cache, new, position):
    return lax.dynamic_update_slice(cache, new, (position, 0))


CASES = {
    "elementwise": (
        lambda x, y: (jnp.where(x > y, x * y, jnp.exp(x)) - jnp.clip(y, 0, 1), x[:, :1] / y[:1]),
        X,
        Y,
    ),
    "casts": (
        lambda x: (
            x.astype(jnp.bfloat16),
            lax.bitcast_convert_type(x, jnp.uint8),
            x.astype(int) // 2,
        ),
        X,
    ),
    "dot": (with_gradient(lambda x, w: x @ w.T), X, MATRIX),
    "batched dot": (with_gradient(lambda x, y: jnp.einsum("bij,bkj->kbi", x, y) / 4), X, Y),
    "ragged dot": (with_gradient(lax.ragged_dot), MATRIX, normal(3, 12, 4), GROUPS),
    "convolution": (convolve(), IMAGES, normal(3, 3, 8, 4)),
    "grouped convolution": (convolve(feature_group_count=4), IMAGES, normal(3, 3, 2, 8)),
    "depthwise convolution": (convolve(feature_group_count=8), IMAGES, normal(3, 3, 1, 8)),
    "max pooling": (pool(-np.inf, lax.max), IMAGES),
    "sum pooling": (pool(0.0, lax.add), IMAGES),
    "reductions": (
        lambda x: (x.sum((0, 2)), x.max(1), x.min(), x.prod(1), (x > 2).any(0), (x > -2).all(2)),
        X,
    ),
    "extremes of NaN": (lambda x: (x.max(0), x.min(2), x.argmax(2), x.argmin(0)), WITH_NAN),
    "arg-reductions": (
        lambda x: (x.argmax(0), x.argmin(2), x.astype(int).argmax(1), (x > 1).argmax(2)),
        TIES,
    ),
    "custom reduction": (
        lambda x: lax.reduce(x, np.float32(0), lambda a, b: jnp.hypot(a, b), (1,)),
        X,
    ),
    "cumulative": (
        lambda x: (x.cumsum(1), lax.cummax(x, 0), lax.cumlogsumexp(x, 2, reverse=True)),
        X,
    ),
    "reshape": (
        lambda x: [x.reshape(s) for s in ((32, 12), (2, 4, 48), (12, 4, 8), (6, 1, 64), (-1,))],
        X,
    ),
    "transposing reshape": (lambda x: lax.reshape(x, (24, 16), (2, 0, 1)), X),
    "transpose": (lambda x: (x.transpose(2, 0, 1), x[:, None].squeeze(1), x[::-1]), X),
    "broadcast": (with_gradient(lambda x: jnp.broadcast_to(x[:, :1], (4, 8, 6, 12))), X),
    "slice and pad": (with_gradient(lambda x: jnp.pad(x[:, 1:, ::2], ((0, 0), (1, 2), (0, 0)))), X),
    "shifting pad": (lambda x: lax.pad(x, np.float32(1), ((0, 0, 0), (1, -1, 0), (0, 0, 0))), X),
    "join and split": (
        lambda x, y: (jnp.concatenate([x, y], 1), jnp.split(x, 3, 2), jnp.tile(x, (1, 2, 1))),
        X,
        Y,
    ),
    "stack": (lambda x, y: (jnp.stack([x, y], 1), jnp.unstack(x, axis=1)), X, Y),
    "dynamic slices": (
        with_gradient(lambda x, i: lax.dynamic_slice(x, (i, i, 0), (8, 2, 12))),
        X,
        np.int32(3),
    ),
    "a cache write for each row": (jax.vmap(write_at), X, Y[:, :1], integers(6, 8)),
    "embedding": (with_gradient(lambda table, ids: table[ids]), MATRIX, IDS),
    "lookups out of range": (
        lambda t, ids: [t.at[ids].get(mode=m) for m in ("fill", "clip")],
        MATRIX,
        WILD_IDS,
    ),
    "lookups of other dtypes": (
        lambda t, ids: ((t > 0)[ids], t.astype(int)[ids.astype(jnp.uint8)]),
        MATRIX,
        IDS,
    ),
    "take_along_axis": (
        with_gradient(lambda x, i: jnp.take_along_axis(x, i, 2)),
        X,
        integers(12, 8, 4, 2),
    ),
    "own rows": (with_gradient(lambda x, i: x[jnp.arange(8), i]), X, integers(4, 8)),
    "own rows and columns": (
        lambda x, i: x[np.arange(8)[:, None], jnp.arange(4), i],
        X,
        integers(12, 8, 4),
    ),
    "some rows": (lambda x, i: (x[jnp.arange(4), i], x[jnp.arange(8)[::-1], 0]), X, integers(4, 4)),
    "scatters that drop": (scatters("drop"), MATRIX, WILD_IDS, normal(4, 6, 12)),
    "scatters that clip": (scatters("clip"), MATRIX, WILD_IDS, normal(4, 6, 12)),
    "scatter set": (
        lambda x, u: (x.at[jnp.array([6, 1])].set(u[:2]), x.at[:, 1].multiply(u[:, 0])),
        X,
        Y,
    ),
    "segment sum": (
        with_gradient(lambda x, ids: jax.ops.segment_sum(x, ids, 4)),
        X,
        integers(5, 8),
    ),
    "own segments": (
        lambda x: jax.ops.segment_sum(x.reshape(32, 12), jnp.repeat(jnp.arange(8), 4), 8),
        X,
    ),
    "sort": (
        lambda x: (jnp.sort(x, 1), jnp.argsort(x, 0), lax.top_k(x, 3), lax.approx_max_k(x, 2)),
        X,
    ),
    "factorisations": (
        lambda a: (jnp.linalg.cholesky(a), jnp.linalg.qr(a), jnp.linalg.eigvalsh(a)),
        SQUARES,
    ),
    "solves": (
        lambda a, b: (jnp.linalg.solve(a, b), jnp.linalg.svdvals(a), jnp.linalg.slogdet(a)),
        SQUARES,
        normal(4, 2, 3, 2),
    ),
    "fft": (lambda x: (jnp.fft.rfft(x), jnp.fft.ifft2(x).sum(0)), X),
    "iota": (
        lambda x: x * jnp.arange(12) + jnp.eye(8)[:, :4, None] + jnp.arange(8.0)[:, None, None],
        X,
    ),
    "random bits": (
        keyed(lambda k: [jax.random.bits(k, (8, 4, 6), t) for t in ("uint8", "uint32")]),
        KEY,
    ),
    "a key for each row": (
        keyed(
            lambda k: jax.vmap(lambda k: jax.random.normal(jax.random.fold_in(k, 1), (4,)))(
                jax.random.split(k, 8)
            )
        ),
        KEY,
    ),
    "gamma": (
        keyed(lambda k, a: (jax.random.gamma(k, a), jax.random.beta(k, 0.4, 0.4, (8,)))),
        KEY,
        1 + X[:, 0] ** 2,
    ),
    "searching": (
        lambda x: (
            jnp.searchsorted(jnp.arange(4.0), x),
            jnp.interp(x, jnp.arange(4.0), x[0, :, 0]),
        ),
        X,
    ),
    "scan": (with_gradient(recurrence), normal(12, 12), X),
    "while": (halve_until_small, X),
    "a while for each row": (jax.vmap(halve_until_small), X),
    "cond": (
        with_gradient(lambda x, y: lax.cond(x.sum() > 0, lambda: (x * y).sum(0), lambda: y.sum(0))),
        X,
        Y,
    ),
    "platforms": (lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin), X),
    "remat": (
        with_gradient(jax.checkpoint(lambda x, w: jnp.sin(checkpoint_name(x @ w.T / 4, "h")))),
        X,
        MATRIX,
    ),
    "custom derivatives": (
        with_gradient(lambda x: doubled_gradient(jax.nn.relu(x)) * lax.stop_gradient(x)),
        X,
    ),
    "barrier": (lambda x, y: lax.optimization_barrier((x, y.sum(0))), X, Y),
    "without optional parameters": (
        lambda x: (lax.reduce_max_p.bind(x, axes=(0,)), lax.reduce_sum_p.bind(x, axes=(2,))),
        X,
    ),
    "unsigned indices": (lambda x: (lax.argmin(x, 0, np.uint32), lax.argmax(x, 2, np.uint8)), TIES),
    "composite": (lax.composite(lambda x: jnp.sin(x) * 2, name="test.double_sine"), X),
    "scaled product": (
        lambda x, w, s, t: lax.scaled_dot(
            x.astype(jnp.float8_e4m3fn),
            w.astype(jnp.float8_e4m3fn),
            lhs_scale=s.astype(jnp.float8_e8m0fnu),
            rhs_scale=t.astype(jnp.float8_e8m0fnu),
            preferred_element_type=np.float32,
        ),
        *(integers(4, *shape).astype(np.float32) for shape in ((8, 64), (64, 4))),
        *(2.0 ** integers(2, *shape).astype(np.float32) for shape in ((8, 2), (2, 4))),
    ),
    "empty parts": (
        with_gradient(lambda x: jnp.concatenate(jnp.split(x, [0, 4], 2)[::-1], 2)),
        X,
    ),
    "empty arrays": (
        lambda x: (x[:0].sum(0), jnp.concatenate([x[:, :0], x], 1), x[:0].reshape(4, 0)),
        X,
    ),
}
