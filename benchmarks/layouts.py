"""The few annotations that each workload needs."""

import autoshard as ash

_DECODER = {
    "column": [f"blocks.*.attn.{name}" for name in "qkv"]
    + ["blocks.*.mlp.gate", "blocks.*.mlp.up"],
    "row": ["blocks.*.attn.out", "blocks.*.mlp.down"],
}

TENSOR_SPLITS = {
    "llama": {**_DECODER, "vocab": ["embed"]},
    "gpt": {"column": ["blocks.qkv", "blocks.up"], "row": ["blocks.out", "blocks.down"]},
    "moe": {
        "column": [f"blocks.*.attn.{name}" for name in "qkv"]
        + ["**.experts.gate", "**.experts.up"],
        "row": ["blocks.*.attn.out", "**.experts.down"],
        "vocab": ["embed", "head"],
    },
    "vlm": {
        "column": [*_DECODER["column"], "vision.blocks.*.qkv", "vision.blocks.*.up"],
        "row": [*_DECODER["row"], "vision.blocks.*.out", "vision.blocks.*.down"],
        "vocab": ["embed", "head"],
    },
}


def tensor_parallel(workload: str, axis: str = "tp") -> ash.TensorParallel:
    return ash.TensorParallel(axis, **TENSOR_SPLITS[workload])
