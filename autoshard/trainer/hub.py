"""Finds Hugging Face files, in a folder or on the hub, and the packages that read them."""

import importlib
from pathlib import Path
from types import ModuleType

from autoshard.config.convert import beside
from autoshard.errors import ShardingError


def import_extra(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ShardingError(
            f"Hugging Face weights and tokenizers need the package {package}, which cannot be "
            f"imported ({error}). In autoshard's source folder, run: pip install '.[hf]'"
        ) from error


def locate(source: str, config_file: Path, patterns: list[str]) -> Path:
    """`source` if it is a path that exists, else a folder with that hub model's matching files."""
    local = beside(config_file, source)
    if local.exists():
        return local
    huggingface_hub = import_extra("huggingface_hub")
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise ShardingError(
            f"There is no {local}, and {source!r} cannot be fetched from the Hugging Face hub. "
            "Check the path or the name, the network, and for a gated model `hf auth login`. "
            f"The hub's client said: {error}"
        ) from error
