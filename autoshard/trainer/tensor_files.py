"""A model's safetensors files as memory-mapped arrays."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from autoshard.errors import ShardingError
from autoshard.trainer import hub

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
HEADER_SIZE_BYTES = 8


def read_json(file: Path) -> dict[str, Any]:
    remedy = "Name a whole Hugging Face model folder, or download it again."
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise ShardingError(f"Cannot read {file}: {error.strerror}. {remedy}") from error
    except ValueError as error:
        raise ShardingError(f"{file} is not valid JSON: {error}. {remedy}") from error
    if not isinstance(content, dict):
        raise ShardingError(f"{file} does not hold a JSON object. {remedy}")
    return content


def map_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Each tensor by name. Only the parts that are later used are read from the disk."""
    if (folder / SINGLE_FILE).exists():
        return _map_file(folder / SINGLE_FILE)
    if not (folder / INDEX_FILE).exists():
        raise ShardingError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights can "
            "be read; transformers' save_pretrained converts others."
        )
    files = sorted(set(read_json(folder / INDEX_FILE).get("weight_map", {}).values()))
    return {name: tensor for file in files for name, tensor in _map_file(folder / file).items()}


def _map_file(file: Path) -> dict[str, np.ndarray]:
    # The library checks the file, but its get_tensor returns copies, so the views are made here.
    safetensors = hub.import_extra("safetensors")
    try:
        with safetensors.safe_open(file, framework="numpy") as checked:
            names = checked.keys()
    except (OSError, safetensors.SafetensorError) as error:
        raise ShardingError(
            f"Cannot read the weights in {file}: {error}. If the file is missing, cut short or a "
            "Git LFS pointer, download it again."
        ) from error
    content = np.asarray(np.memmap(file, mode="r"))
    data_start = HEADER_SIZE_BYTES + int.from_bytes(content[:HEADER_SIZE_BYTES].data, "little")
    header = json.loads(content[HEADER_SIZE_BYTES:data_start].tobytes())
    tensors = {}
    for name in names:
        dtype, shape, (start, end) = (header[name][k] for k in ("dtype", "shape", "data_offsets"))
        if dtype not in DTYPES:
            raise ShardingError(
                f"{name} in {file} is {dtype}, but only {', '.join(DTYPES)} can be read. Use "
                "weights that are not quantized."
            )
        tensors[name] = content[data_start:][start:end].view(DTYPES[dtype]).reshape(shape)
    return tensors
