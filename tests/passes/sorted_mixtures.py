"""Ways to write a mixture that sorts its tokens, and near misses in which the order matters."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

TOP = 2


def by_argsort(keys, gates):
    order = jnp.argsort(keys)
    return order, keys[order], gates[order]


def with_values(keys, gates):
    keys, order, gates = lax.sort((keys, jnp.arange(len(keys)), gates), num_keys=1)
    return order, keys, gates


def in_two_sorts(keys, gates):
    return jnp.argsort(keys), jnp.sort(keys), lax.sort_key_val(keys, gates)[1]


@jax.custom_vjp
def permuted(x, order):
    """As MaxText has it: the gradient is a gather too."""
    return x[order]


permuted.defvjp(lambda x, order: (x[order], order), lambda order, g: (g[jnp.argsort(order)], None))

SORTS = {"argsort": by_argsort, "values": with_values, "two sorts": in_two_sorts}
TAKES = {
    "divided": lambda x, order: x[order // TOP],
    "repeated": lambda x, order: jnp.take(jnp.repeat(x, TOP, 0), order, axis=0),
    "token ids": lambda x, order: x[jnp.repeat(jnp.arange(len(x)), TOP)[order]],
    "custom": lambda x, order: permuted(jnp.repeat(x, TOP, 0), order),
}
COUNTS = {
    "bincount": lambda choice, ordered, n: jnp.bincount(choice.ravel(), length=n),
    "of sorted": lambda choice, ordered, n: jnp.bincount(ordered, length=n),
    "one_hot": lambda choice, ordered, n: jax.nn.one_hot(choice, n).sum(1).sum(0).astype(int),
    "compared": lambda choice, ordered, n: (ordered[:, None] == jnp.arange(n)).sum(0),
    "scatter": lambda choice, ordered, n: jnp.zeros(n, int).at[choice].add(1),
    "segments": lambda choice, ordered, n: jax.ops.segment_sum(jnp.ones_like(ordered), ordered, n),
}
BIASES = {
    "looked up": lambda bias, ordered, counts: bias[ordered],
    "repeated": lambda bias, ordered, counts: jnp.repeat(
        bias, counts, 0, total_repeat_length=len(ordered)
    ),
    "none": lambda bias, ordered, counts: 0.0,
}


def _summed(y):
    return y.reshape(-1, TOP, y.shape[-1]).sum(1)


def _inverse(order):
    return jnp.empty_like(order).at[order].set(jnp.arange(len(order)))


UNDOINGS = {
    "argsort": lambda y, order: _summed(y[jnp.argsort(order)]),
    "inverse": lambda y, order: y[_inverse(order).reshape(-1, TOP)].sum(1),
    "set": lambda y, order: _summed(jnp.zeros_like(y).at[order].set(y)),
    "unique": lambda y, order: _summed(jnp.ones_like(y).at[order].add(y, unique_indices=True)),
    "segment_sum": lambda y, order: jax.ops.segment_sum(y, order // TOP, len(y) // TOP),
    "custom": lambda y, order: _summed(permuted(y, jnp.argsort(order))),
}
PARTS = {"sort": SORTS, "take": TAKES, "count": COUNTS, "bias": BIASES, "undo": UNDOINGS}


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Takes `router`, `shared`, and `experts` with `up`, `bias` and `down`. Parts go by name."""

    sort: str | Callable = "argsort"
    take: str | Callable = "divided"
    count: str | Callable = "bincount"
    bias: str | Callable = "looked up"
    undo: str | Callable = "argsort"
    choose: Callable = lambda choice: choice
    activate: Callable = jnp.tanh

    def _part(self, name):
        part = getattr(self, name)
        return PARTS[name].get(part, part)

    def __call__(self, params, batch):
        x, w = batch.reshape(-1, batch.shape[-1]), params["experts"]
        gates, choice = lax.top_k(jax.nn.softmax(x @ params["router"]), TOP)
        choice = self.choose(choice)
        order, ordered, gates = self._part("sort")(choice.ravel(), gates.ravel())
        counts = self._part("count")(choice, ordered, len(w["up"]))
        hidden = lax.ragged_dot(self._part("take")(x, order), w["up"], counts)
        hidden = checkpoint_name(hidden + self._part("bias")(w["bias"], ordered, counts), "hidden")
        y = lax.ragged_dot(self.activate(hidden), w["down"], counts) * gates[:, None]
        return (self._part("undo")(y, order) + jnp.sin(x @ params["shared"])).reshape(batch.shape)


def _positions(x):
    return jnp.arange(len(x))[:, None]


def _padded(choice):
    return jnp.where(choice == 1, -1, choice)


def _descending(keys, gates):
    order = jnp.argsort(keys, descending=True)
    return order, keys[order], gates[order]


def _unsorted_gates(keys, gates):
    return *by_argsort(keys, gates)[:2], gates


def _where_unmoved(keys, gates):
    order, ordered, gates = by_argsort(keys, gates)
    return order, ordered, jnp.where(ordered == keys, gates, 2 * gates)


def _other_counts(choice, ordered, n):
    return jnp.bincount((choice.ravel() + 1) % n, length=n)


NEAR_MISSES = {
    "capacity": Mixture(activate=lambda h: jnp.where(_positions(h) < len(h) // 2, h, 0)),
    "clipped counts": Mixture(count=lambda *args: jnp.minimum(COUNTS["bincount"](*args), 5)),
    "other counts": Mixture(count=_other_counts),
    "padding": Mixture(choose=_padded, count="one_hot"),
    "wrapped padding": Mixture(choose=_padded, count="scatter"),
    "descending": Mixture(sort=_descending),
    "unsorted gates": Mixture(sort=_unsorted_gates),
    "unmoved rows": Mixture(sort=_where_unmoved),
    "dropout": Mixture(
        activate=lambda h: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape)
    ),
    "running sum": Mixture(activate=lambda h: jnp.tanh(jnp.cumsum(h, 0) / len(h))),
    "neighbours": Mixture(activate=functools.partial(jnp.roll, shift=1, axis=0)),
    "never undone": Mixture(undo=lambda y, order: _summed(y)),
    "sorted twice": Mixture(undo=lambda y, order: _summed(y[order])),
    "unsorted rows": Mixture(take=lambda x, order: jnp.repeat(x, TOP, 0)),
    "regrouped rows": Mixture(activate=lambda h: h.reshape(h.shape[::-1]).T),
}
