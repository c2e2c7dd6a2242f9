"""Mixtures that sort their tokens, against what an expert would write.

`estimates` and `search` plan at full size for H100s, and `cpu` runs on simulated devices.
`benchmarks.compiled_kernels` has the figures that need XLA's GPU compiler.

Usage: python -m benchmarks.experts [estimates] [search] [cpu]
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autoshard as ash
from benchmarks.measure import Scoreboard, interleaved, run_sections, seconds
from benchmarks.shapes import plan
from benchmarks.workloads import decoder, mixture

MODELS = {
    name: replace(config, remat=True, is_scanned=True, attention="cudnn")
    for name, config in {"Mixtral": decoder.MIXTRAL, "128 experts": decoder.QWEN3_30B}.items()
}
BATCH = 64, 4096
EXPERTS, CHOSEN = 8, 2
STACKS = "gate", "up", "down"
Tree = dict[str, Any]


def _on_each_device(function: Callable[..., Any]) -> Callable[..., Any]:
    return ash.local_map(function, "b t _, b t _, _ _ _, _ _ _, _ _ _ -> b t _ _")


@functools.cache
def _wrapped(name: str) -> ash.Plan:
    config = replace(MODELS[name], wrap_mixture=_on_each_device)
    return plan(config, {"dp": 64}, [ash.FSDP("dp")], BATCH)


def estimates(board: Scoreboard) -> None:
    for name, config in MODELS.items():
        ours, theirs = plan(config, {"dp": 64}, [ash.FSDP("dp")], BATCH), _wrapped(name)
        board.compare(
            f"{name}, fsdp64: s", ours.step_seconds, "local_map", theirs.step_seconds, 1.05
        )
        peaks = ours.peak_bytes / 1e9, theirs.peak_bytes / 1e9
        board.compare(f"{name}, fsdp64: GB at the peak", peaks[0], "local_map", peaks[1], 1.05)


def search(board: Scoreboard) -> None:
    optimizer, tokens = optax.adamw(1e-4), jax.ShapeDtypeStruct(BATCH, jnp.int32)
    strategies = [ash.FSDP(("dp", "ep")), ash.ExpertParallel("ep", "h.mlp.experts")]
    for name, config in MODELS.items():
        weights = decoder.weight_shapes(config)
        best, *_ = ash.search(
            decoder.make_step(config, optimizer),
            weights,
            jax.eval_shape(optimizer.init, weights),
            {"tokens": tokens, "labels": tokens},
            devices=ash.virtual_devices("h100", 64),
            donate_argnums=(0, 1),
        )
        print(f"{name}: {dict(best.mesh.shape)} {best.strategies}")
        by_hand = plan(config, {"dp": 8, "ep": 8}, strategies, BATCH)
        for other, theirs in {"local_map": _wrapped(name), "ep8 x fsdp8": by_hand}.items():
            board.compare(f"{name}, search: s", best.step_seconds, other, theirs.step_seconds, 1.0)


def small_shapes(dim: int, tokens: int, dtype: Any) -> tuple[Tree, jax.ShapeDtypeStruct]:
    """The weights of two layers, and a batch of eight rows."""
    typed = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    wide, narrow = typed((EXPERTS, dim, 2 * dim)), typed((EXPERTS, 2 * dim, dim))
    layer = {"router": typed((dim, EXPERTS)), "experts": {"gate": wide, "up": wide, "down": narrow}}
    return {"layers": [layer, layer]}, typed((8, tokens, dim))


def small_loss(mlps: Callable[..., Any], weights: Tree, batch: Any) -> Any:
    for layer in weights["layers"]:
        scores, choices = lax.top_k(batch @ layer["router"], CHOSEN)
        results = mlps(batch, choices, *(layer["experts"][name] for name in STACKS))
        batch += (jax.nn.softmax(scores)[..., None] * results).sum(-2)
    return (batch**2).mean()


def _updated(weights: Tree, gradients: Tree) -> Tree:
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, weights, gradients)  # type: ignore[no-any-return]


def small_step(weights: Tree, batch: Any, mlps: Callable[..., Any] = mixture.sorted_mlps) -> Tree:
    return _updated(weights, jax.grad(functools.partial(small_loss, mlps))(weights, batch))


def small_specs(axis: str) -> tuple[Tree, P]:
    layer = {"router": P(), "experts": dict.fromkeys(STACKS, P("ep") if axis == "ep" else P())}
    return {"layers": [layer, layer]}, P(axis)


def shardings(mesh: Mesh) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), small_specs(mesh.axis_names[0]))


def by_hand(mesh: Mesh, mlps: Callable[..., Any]) -> Any:
    """The small step as one shard_map."""
    (axis,) = mesh.axis_names
    specs = small_specs(axis)

    def local(weights: Tree, batch: Any) -> Tree:
        gradients = jax.grad(lambda w: small_loss(mlps, w, batch) / mesh.size)(weights)
        summed = jax.tree.map(lambda g, spec: g if spec else lax.psum(g, axis), gradients, specs[0])
        return _updated(weights, summed)

    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return jax.jit(mapped)


def small_parallel(mesh: Mesh) -> ash.ParallelStep:
    is_apart = mesh.axis_names == ("ep",)
    strategy = ash.ExpertParallel("ep", "layers.*.experts") if is_apart else ash.DataParallel("dp")
    return ash.parallelize(mesh, strategy)(lambda weights, batch: small_step(weights, batch))


def _constrained(mesh: Mesh) -> Any:
    weights, rows = shardings(mesh)

    def mlps(*args: Any) -> Any:
        return lax.with_sharding_constraint(mixture.sorted_mlps(*args), rows)

    step = functools.partial(small_step, mlps=mlps)
    return jax.jit(step, in_shardings=(weights, rows), out_shardings=weights)


def cpu(board: Scoreboard) -> None:
    rng = np.random.default_rng(0)
    arguments = jax.tree.map(
        lambda typed: (rng.normal(size=typed.shape) * typed.shape[-2] ** -0.5).astype(typed.dtype),
        small_shapes(128, 256, np.float32),
    )
    expected = jax.jit(small_step)(*arguments)
    for axis, mlps in {"dp": mixture.sorted_mlps, "ep": mixture.padded_exchange}.items():
        mesh = ash.make_mesh({axis: 8})
        placed = jax.device_put(arguments, shardings(mesh))
        steps = {"ours": small_parallel(mesh), "shard_map": by_hand(mesh, mlps)}
        steps["jit"] = _constrained(mesh)
        timers = {}
        for name, step in steps.items():
            check = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
            jax.tree.map(check, step(*placed), expected)
            run = functools.partial(
                lambda step, args: jax.block_until_ready(step(*args)), step, placed
            )
            timers[name] = functools.partial(seconds, run)
        times = {name: 1e3 * time for name, time in interleaved(timers, 9).items()}
        for other, limit in {"shard_map": 1.05, "jit": 1.0}.items():
            board.compare(f"small, {axis}8: ms", times["ours"], other, times[other], limit)


if __name__ == "__main__":
    run_sections({"estimates": estimates, "search": search, "cpu": cpu})
