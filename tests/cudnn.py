"""Runs cuDNN's attention on a CPU, by replacing its kernels with the arithmetic that they do."""

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from autoshard.compat import cudnn_attention as cudnn


def plain_attention(
    q, k, v, bias, q_lengths, kv_lengths, *, scale, mask_type, layout, sliding_window_length, **_
):
    """The result, and each query's log of its softmax's denominator. Rounds nowhere."""
    to_btnh = (lambda x: x.swapaxes(1, 2)) if layout else (lambda x: x)
    q, k, v = map(to_btnh, (q, k, v))
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) * scale + (bias if bias.size else 0)
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e9)
    if sliding_window_length:
        scores = jnp.where(jnp.tri(q.shape[1], k=-sliding_window_length, dtype=bool), -1e9, scores)
    if "PADDING" in mask_type.name:
        scores = jnp.where(jnp.arange(k.shape[1]) < kv_lengths[:, None, None, None], scores, -1e9)
        q_mask = jnp.arange(q.shape[1])[:, None] < q_lengths[:, None, None, None]
    else:
        q_mask = 1
    mixed = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores) * q_mask, v)
    return to_btnh(mixed), jax.nn.logsumexp(scores, -1)


def plain_forward(*operands, is_training, **params):
    return plain_attention(*operands[:6], **params)[: 1 + is_training]


def plain_backward(*operands, variadic_args, **params):
    """As the kernel does, it takes the softmax's denominator and result from the forward pass."""
    statistics, out, cotangent = operands[10:13]

    def surrogate(*differentiated):
        own, own_statistics = plain_attention(*differentiated, *operands[4:6], **params)
        terms = ((own - out) * cotangent).sum(-1)
        terms = terms if params["layout"] else terms.swapaxes(1, 2)
        return (jnp.exp(own_statistics - statistics) * terms).sum()

    return jax.grad(surrogate, (0, 1, 2, 3))(*operands[:4])[: 3 + variadic_args[1]]


def replace_kernels(monkeypatch):
    """In float32, which the real kernel refuses, so that the usual tolerance holds."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(cudnn, "check_layout", lambda *_: None)
    monkeypatch.setattr(cudnn, "get_large_negative_number", lambda _: jnp.float32(-1e9))
    for primitive, plain in (
        (cudnn._dot_product_attention_fwd_p, plain_forward),
        (cudnn._dot_product_attention_bwd_p, plain_backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(plain), platform="cpu")
