"""Models as they are published, against twins that an expert has made regular.

Each is planned at full size for H100s, with no weight named. Nothing is compiled or run.

Usage: python -m benchmarks.shapes [gpt2] [qwen] [shifted] [deep]
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

import autoshard as ash
from autoshard.strategies import Strategy
from benchmarks.measure import Scoreboard, run_sections
from benchmarks.workloads import decoder
from benchmarks.workloads.decoder import Config

LIMIT = 1.1
FSDP, TENSOR = ash.FSDP("fsdp"), ash.TensorParallel("tp")


def plan(
    config: Config, mesh: Mapping[str, int], strategies: Sequence[Strategy], batch: tuple[int, int]
) -> ash.Plan:
    optimizer, weights = optax.adamw(1e-4), decoder.weight_shapes(config)
    names = ["tokens"] if config.shifts_logits else ["tokens", "labels"]
    devices = ash.virtual_devices("h100", math.prod(mesh.values()))
    parallel = ash.parallelize(ash.make_mesh(mesh, devices), *strategies, donate_argnums=(0, 1))
    return parallel(decoder.make_step(config, optimizer)).plan(
        weights,
        jax.eval_shape(optimizer.init, weights),
        dict.fromkeys(names, jax.ShapeDtypeStruct(batch, jnp.int32)),
    )


def figures(planned: ash.Plan) -> dict[str, float]:
    """For one device."""
    return {
        "GB sent": planned.sent_bytes / 1e9,
        "TFLOP": planned._evidence.estimate.flops / 1e12,
        "GB at the peak": planned.peak_bytes / 1e9,
    }


def compare(board: Scoreboard, name: str, ours: ash.Plan, twin: ash.Plan) -> None:
    theirs = figures(twin)
    for measure, figure in figures(ours).items():
        board.compare(f"{name}: {measure}", figure, "twin", theirs[measure], LIMIT)


def gpt2(board: Scoreboard) -> None:
    layouts = {"fsdp2 x tp4": ({"fsdp": 2, "tp": 4}, [FSDP, TENSOR]), "tp8": ({"tp": 8}, [TENSOR])}
    for name, (mesh, strategies) in layouts.items():
        heads = 12 if mesh["tp"] == 4 else 16
        twin = replace(decoder.GPT2, vocabulary=50_304, heads=heads, kv_heads=heads, is_fused=False)
        plans = (plan(config, mesh, strategies, (32, 1024)) for config in (decoder.GPT2, twin))
        compare(board, f"GPT-2, {name}", *plans)


def qwen(board: Scoreboard) -> None:
    for attention in ("xla", "cudnn"):
        model = replace(decoder.QWEN_7B, remat=True, attention=attention)
        twin = replace(model, heads=32, kv_heads=8)
        plans = (plan(config, {"tp": 8}, [TENSOR], (4, 4096)) for config in (model, twin))
        compare(board, f"Qwen2.5-7B, tp8, {attention}", *plans)


def shifted(board: Scoreboard) -> None:
    twin, strategies = replace(decoder.LLAMA_8B, remat=True), [ash.ContextParallel("cp")]
    for name, more in {"cp8": [], "cp8 with FSDP": [ash.FSDP("cp")]}.items():
        configs = replace(twin, shifts_logits=True), twin
        plans = (plan(config, {"cp": 8}, [*strategies, *more], (1, 32_768)) for config in configs)
        compare(board, f"Llama 8B at 32k, {name}", *plans)


def deep(board: Scoreboard) -> None:
    twin = replace(decoder.LLAMA_405B, remat=True, attention="cudnn")
    strategies = [ash.Pipeline("pp", split="h", microbatches=32), FSDP, TENSOR]
    ours, unrolled = (
        plan(config, {"pp": 16, "fsdp": 8, "tp": 8}, strategies, (256, 8192))
        for config in (replace(twin, is_scanned=True), twin)
    )
    name, peaks = "Llama 405B, scanned", (ours.peak_bytes / 1e9, unrolled.peak_bytes / 1e9)
    board.compare(f"{name}: s", ours.step_seconds, "unrolled", unrolled.step_seconds, LIMIT)
    board.compare(f"{name}: GB at the peak", peaks[0], "unrolled", peaks[1], LIMIT)


if __name__ == "__main__":
    run_sections({"gpt2": gpt2, "qwen": qwen, "shifted": shifted, "deep": deep})
