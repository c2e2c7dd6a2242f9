"""The layers that random models are made of. Add one to teach the tester a new operation.

A layer maps activations of shape (rows, TOKENS, WIDTH), and may add to a scalar penalty.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P

from tests.passes.sorted_mixtures import NEAR_MISSES, Mixture

TOKENS, WIDTH, HIDDEN, EXPERTS, HEADS = 12, 12, 24, 12, 12
"""Each divides by 2, 3 and 4. Other axes pad them."""
SQUARE, UP, DOWN = (WIDTH, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)


@dataclass(frozen=True)
class Layer:
    """`apply(weights, x, env)` returns the new `x`, or that and a penalty.

    Attributes:
        weights: Shapes by name. A name that starts with `int8` or `bf16` has that dtype.
        couples: Whether one row's result or gradient depends on other rows.
        needs: Of "whole batch", "host" and "mesh": what rules out some wrappers around it.
    """

    apply: Callable
    weights: dict = field(default_factory=dict)
    couples: bool = False
    needs: str = ""

    @property
    def has_matrix(self):
        return any(len(shape) > 1 for shape in self.weights.values())


LAYERS = {}


def layer(couples=False, needs="", **weights):
    def register(apply):
        LAYERS[apply.__name__] = Layer(apply, weights, couples, needs)
        return apply

    return register


@layer(w=SQUARE, b=(WIDTH,))
def dense(p, x, env):
    return jnp.tanh(x @ p["w"] + p["b"]) + x / 2


@layer(up=UP, down=DOWN)
def mlp(p, x, env):
    return x + jax.nn.gelu(x @ p["up"]) @ p["down"] / 2


@layer(fused=(WIDTH, 2 * HIDDEN), down=DOWN)
def gated(p, x, env):
    _, gate, value = jnp.split(x @ p["fused"], [0, HIDDEN], axis=-1)
    return x + (jax.nn.sigmoid(gate) * jnp.tanh(value)) @ p["down"]


@layer(q=UP, k=UP, v=UP, down=DOWN)
def attention(p, x, env):
    q, k, v = ((jnp.tanh(x) @ p[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return x + mixed.reshape(*x.shape[:2], HIDDEN) @ p["down"]


@layer(qkv=(WIDTH, 54), qkv_bias=(54,), out=(18, WIDTH))
def fused_attention(p, x, env):
    """Three heads, from one kernel."""
    joined = jnp.tanh(x) @ p["qkv"] + p["qkv_bias"] / 4
    q, k, v = (part.reshape(*x.shape[:2], 3, -1) for part in jnp.split(joined, 3, -1))
    return x + jax.nn.dot_product_attention(q, k, v).reshape(*x.shape[:2], -1) @ p["out"]


def _grouped(p, x, attend):
    q, k, v = ((jnp.tanh(x) @ p[name]).reshape(*x.shape[:2], -1, 4) for name in "qkv")
    return x + attend(q, k, v).reshape(*x.shape[:2], -1) @ p["down"]


@layer(q=UP, k=(WIDTH, 8), v=(WIDTH, 8), down=DOWN)
def grouped_attention(p, x, env):
    """Two key-value heads, with three query heads each."""
    return _grouped(p, x, functools.partial(jax.nn.dot_product_attention, is_causal=True))


@layer(q=UP, k=(WIDTH, 8), v=(WIDTH, 8), down=DOWN)
def repeated_attention(p, x, env):
    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, jnp.repeat(k, 3, 2), jnp.repeat(v, 3, 2))

    return _grouped(p, x, attend)


@layer(up=(WIDTH, 19), down=(19, WIDTH))
def odd_mlp(p, x, env):
    return x + jax.nn.softmax(x @ p["up"]) @ p["down"]


@layer(needs="whole batch", w=SQUARE)
def two_views(p, x, env):
    """Two versions of each row go through one product."""
    first, second = jnp.split(jnp.tanh(jnp.concatenate([x, jnp.sin(x)]) @ p["w"]), 2)
    return x + first * second


@layer(needs="whole batch", w=SQUARE)
def time_major(p, x, env):
    flat = x.swapaxes(0, 1).reshape(-1, WIDTH)
    return x + jnp.tanh(flat @ p["w"]).reshape(TOKENS, -1, WIDTH).swapaxes(0, 1)


@layer(router=(WIDTH, EXPERTS), experts=(EXPERTS, WIDTH, WIDTH))
def mixture(p, x, env):
    gates = jax.nn.softmax(x @ p["router"])
    return x + jnp.einsum(
        "bte,bted->btd", gates, jnp.tanh(jnp.einsum("btd,edf->btef", x, p["experts"]))
    )


def _add_sorted_mixture(name, mix, couples=False):
    """Inside a user's shard_map a sort stays as it is, and micro-batches can't pass it."""

    def apply(p, x, env):
        experts = {key: p[f"experts.{key}"] for key in ("up", "bias", "down")}
        return (x + mix({**p, "experts": experts}, x)) / 2

    stacks = {"up": (EXPERTS, WIDTH, 20), "bias": (EXPERTS, 20), "down": (EXPERTS, 20, WIDTH)}
    shapes = {f"experts.{key}": shape for key, shape in stacks.items()}
    shapes |= {"router": (WIDTH, EXPERTS), "shared": SQUARE}
    LAYERS[name] = Layer(apply, shapes, couples, "whole batch")


SORTED_MIXTURES = {
    "sorted": Mixture(),
    "sorted_with_values": Mixture("values", "token ids", "one_hot", "repeated", "segment_sum"),
    "sorted_twice_over": Mixture("two sorts", "repeated", "of sorted", "none", "set"),
    "sorted_by_hand": Mixture("argsort", "custom", "scatter", "none", "custom"),
    "sorted_past_the_ends": Mixture(undo="inverse", choose=lambda choice: choice + choice // 6 - 1),
}
for name, mix in SORTED_MIXTURES.items():
    _add_sorted_mixture(name, mix)
for name in ("capacity", "padding", "unsorted gates", "running sum"):
    _add_sorted_mixture(f"sorted_with_{name.replace(' ', '_')}", NEAR_MISSES[name], couples=True)


def _fused(p, x):
    q, k, v = ((jnp.tanh(x) @ p[name]).reshape(*x.shape[:2], -1, 8) for name in "qkv")
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return x + mixed.reshape(*x.shape[:2], -1) @ p["out"]


@layer(needs="whole batch", q=(WIDTH, 40), k=(WIDTH, 8), v=(WIDTH, 8), out=(40, WIDTH))
def five_fused_heads(p, x, env):
    """They share one key-value head, and on two or three devices take a ring."""
    return _fused(p, x)


@layer(needs="whole batch", q=(WIDTH, 96), k=(WIDTH, 16), v=(WIDTH, 16), out=(96, WIDTH))
def twelve_fused_heads(p, x, env):
    """On three or four devices, their two key-value heads are repeated."""
    return _fused(p, x)


@layer(branches=(4, WIDTH, WIDTH))
def indexed(p, x, env):
    return sum(jnp.tanh(x @ p["branches"][i]) for i in range(4)) / 2


@layer(kernel=(3, WIDTH, WIDTH))
def convolution(p, x, env):
    numbers = ("NWC", "WIO", "NWC")
    return x + jnp.tanh(lax.conv_general_dilated(x, p["kernel"], (1,), "SAME", None, None, numbers))


@layer(w=SQUARE)
def recurrent(p, x, env):
    def cell(state, token):
        state = jnp.tanh(state @ p["w"] / 2 + token)
        return state, state

    return lax.scan(cell, 0 * x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)


@layer(w=SQUARE)
def state_space(p, x, env):
    def combine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    decay = jax.nn.sigmoid(x[:, :4] @ p["w"])
    start = lax.associative_scan(combine, (decay, x[:, :4] / 2), axis=1)[1]
    return jnp.concatenate([start, x[:, 4:]], 1)


@layer(int8_base=SQUARE, a=(WIDTH, 2), b=(2, WIDTH))
def adapter(p, x, env):
    return jnp.tanh(x @ (p["int8_base"].astype(np.float32) / 256) + x @ p["a"] @ p["b"])


@layer(bf16_w=SQUARE, bf16_scale=(WIDTH,))
def stored_narrow(p, x, env):
    return x + jnp.tanh(x @ p["bf16_w"].astype(np.float32)) * p["bf16_scale"].astype(np.float32)


@layer(w=SQUARE)
def weight_normed(p, x, env):
    return jnp.tanh(x @ (p["w"] / jnp.linalg.norm(p["w"], axis=0)))


@layer(w=SQUARE)
def penalised(p, x, env):
    y = jnp.tanh(x @ p["w"])
    return x + y, (y**2).mean()


@layer(w=SQUARE)
def frozen_branch(p, x, env):
    return x + lax.stop_gradient(jnp.tanh(x @ p["w"]))


@layer()
def tied(p, x, env):
    return x + jnp.tanh(x @ env.shared["tied"])


@layer(scale=(WIDTH,))
def norm(p, x, env):
    return jax.nn.standardize(x, epsilon=0.1) * (1 + p["scale"] / 4)


@layer()
def shifted(p, x, env):
    return (x + jnp.roll(x, 1, 1) + jnp.cumsum(x, 1) / TOKENS) / 2


@layer()
def diagonal(p, x, env):
    return x + jax.vmap(jnp.diag)(x)[:, None] / 4


@layer()
def picked(p, x, env):
    rows = jnp.arange(len(x))
    return x + x[rows, jnp.full_like(rows, 3)][:, None] / 4 + jax.nn.logsumexp(x, -1)[..., None] / 8


@layer(positions=(TOKENS + 4, WIDTH))
def windowed(p, x, env):
    """The window's start is computed, and often lies past the end."""
    start = jnp.argmax(p["positions"][:, 0])
    return x + lax.dynamic_slice_in_dim(p["positions"], start, TOKENS) / 2


@layer()
def own_beams(p, x, env):
    rows = (jnp.arange(len(x) * TOKENS) // TOKENS).reshape(-1, TOKENS)
    return (x + x[rows, (5 * jnp.arange(TOKENS) + 0 * rows) % TOKENS]) / 2


@layer()
def spectral(p, x, env):
    return (x + jnp.fft.fft(x).real / WIDTH) / 2


@layer(needs="whole batch")
def dropout(p, x, env):
    return x * jax.random.bernoulli(env.shared["key"], 0.8, x.shape)


@layer(needs="mesh")
def annotated(p, x, env):
    if env.mesh is None:
        # JAX hoists a callback out of a scan whose carry comes back untouched.
        return jnp.copy(x)
    return lax.with_sharding_constraint(x, P(env.batch_axes or None, P.UNCONSTRAINED, "absent"))


@layer(needs="mesh", up=UP, down=DOWN)
def hand_split(p, x, env):
    """Megatron's MLP, written with the user's own collective."""

    def local(x, up, down):
        return jnp.tanh(x @ up) @ down

    if env.mesh is None or HIDDEN % env.mesh.shape.get("tp", HIDDEN + 1):
        return x + local(x, p["up"], p["down"])
    summed = jax.shard_map(
        lambda *args: lax.psum(local(*args), "tp"),
        in_specs=(P(), P(None, "tp"), P("tp")),
        out_specs=P(),
        axis_names={"tp"},
    )
    return x + summed(x, p["up"], p["down"])


@layer(needs="whole batch", w=SQUARE)
def logged(p, x, env):
    jax.debug.callback(env.record("weight"), jnp.linalg.norm(lax.stop_gradient(p["w"])))
    return jnp.tanh(x @ p["w"])


@layer(needs="whole batch")
def logged_in_order(p, x, env):
    jax.debug.callback(env.record("in order"), lax.stop_gradient(x * x).mean(), ordered=True)
    return x


@layer(needs="host", couples=True)
def asks_host(p, x, env):
    """It counts as a coupling, since its order ties it to sums that earlier effects take."""
    return x + io_callback(env.tick, jax.ShapeDtypeStruct((), np.float32), ordered=True) / 100


@layer(couples=True, needs="whole batch", w=SQUARE)
def balanced(p, x, env):
    shares = jax.nn.softmax(x @ p["w"])
    return x + shares, (shares.mean((0, 1)) ** 2).sum()


@layer(couples=True, needs="whole batch")
def batch_norm(p, x, env):
    return jax.nn.standardize(x, (0, 1), epsilon=0.1)


@layer(couples=True, needs="whole batch")
def neighbours(p, x, env):
    return (x + jnp.roll(x, 1, 0)) / 2
