"""The reference Llama's training step on virtual devices, under a choice of layouts."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import autoshard as ash
from autoshard.config.settings import LlamaSettings
from autoshard.trainer.job import train_step
from autoshard.trainer.llama import Llama
from benchmarks.layouts import TENSOR_SPLITS


def llama(layers: int, dim: int, mlp_dim: int, vocab_size: int = 128_256) -> LlamaSettings:
    return LlamaSettings(layers, dim, mlp_dim, dim // 128, 8, vocab_size=vocab_size)


SMALL = llama(2, 2048, 5632, 16_384)
TENSOR = ash.TensorParallel("tp", **TENSOR_SPLITS["llama"] | {"vocab": ["embed", "head"]})


@dataclass(frozen=True)
class Job:
    """Float32 weights and AdamW. `options` go to the model, whose activations are bfloat16."""

    mesh: Mapping[str, int]
    strategies: Sequence[Any]
    rows: int = 16
    length: int = 1024
    settings: LlamaSettings = SMALL
    options: Mapping[str, Any] = field(default_factory=dict)
    donates: bool = True
    lowering: str = "shard_map"

    def with_layers(self, layers: int) -> "Job":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, layers=layers))

    def arguments(self) -> tuple[Any, ...]:
        def make_state() -> tuple[nnx.Module, nnx.Optimizer]:
            options = {"dtype": jnp.bfloat16, **self.options}
            model = Llama(self.settings, **options, rngs=nnx.Rngs(0))
            chain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
            return model, nnx.Optimizer(model, chain, wrt=nnx.Param)

        text = jax.ShapeDtypeStruct((self.rows, self.length), jnp.int32)
        return *nnx.eval_shape(make_state), {"tokens": text, "labels": text}

    def step(self, chip: Any, hardware: Any = None) -> ash.ParallelStep:
        return ash.parallelize(
            ash.make_mesh(self.mesh, ash.virtual_devices(chip, math.prod(self.mesh.values()))),
            *self.strategies,
            donate_argnums=(0, 1) if self.donates else (),
            lowering=self.lowering,
            hardware=hardware,
        )(train_step)

    def plan(self, chip: Any) -> ash.Plan:
        return self.step(chip).plan(*self.arguments())


DATA, SHARDED = ash.DataParallel("dp"), ash.FSDP("dp")
LAYOUTS = {
    "dp": Job({"dp": 8}, [DATA]),
    "tp": Job({"tp": 8}, [TENSOR], rows=8),
    "fsdp": Job({"dp": 8}, [SHARDED]),
    "fsdp, short rows": Job({"dp": 8}, [SHARDED], rows=8, length=512),
    "pipeline": Job({"pp": 2, "dp": 4}, [DATA, ash.Pipeline("pp", split="blocks", microbatches=4)]),
    "fsdp x tp, scan, remat": Job(
        {"dp": 4, "tp": 2}, [SHARDED, TENSOR], options={"scan_layers": True, "remat": "full"}
    ).with_layers(8),
    "fsdp, remat": Job({"dp": 8}, [SHARDED], rows=32, options={"remat": "full"}),
    "zero-1, micro-batches": Job({"dp": 8}, [ash.FSDP("dp", stage=1), ash.Microbatch(2)]),
    "dp x tp, float32, no donation": Job(
        {"dp": 2, "tp": 4}, [DATA, TENSOR], rows=8, options={"dtype": jnp.float32}, donates=False
    ),
}
