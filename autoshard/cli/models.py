"""Finds the model that a config names, and checks that it suits the text."""

import dataclasses
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from autoshard.cli import hub
from autoshard.cli.data import Corpus
from autoshard.cli.llama import Llama
from autoshard.cli.pretrained import FILE_PATTERNS, pretrained_llama
from autoshard.config import Config
from autoshard.config.settings import LlamaSettings
from autoshard.errors import ShardingError

Build = Callable[[], nnx.Module]


@dataclasses.dataclass(frozen=True)
class ModelRecipe:
    name: str
    build: Build
    parameter_count: int


def choose_model(config: Config, corpus: Corpus) -> ModelRecipe:
    settings = config.model
    dtype = jnp.dtype(settings.compute_dtype)
    build: Build
    if settings.factory:
        name, build = settings.factory, _from_factory(settings.factory, config)
    elif settings.pretrained:
        folder = hub.locate(settings.pretrained, config.path, FILE_PATTERNS)
        name, build = settings.pretrained, pretrained_llama(folder, dtype)
    else:
        sizes = settings.llama or LlamaSettings()
        sizes = dataclasses.replace(sizes, vocab_size=sizes.vocab_size or corpus.vocab_size)
        name, build = (
            "Llama",
            lambda: Llama(sizes, dtype=dtype, rngs=nnx.Rngs(config.training.seed)),
        )
    return ModelRecipe(name, build, _check_and_count(name, build, config, corpus))


def _from_factory(import_path: str, config: Config) -> Build:
    for folder in (os.getcwd(), str(config.path.absolute().parent)):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    try:
        factory = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ShardingError(
            f"Cannot import model.factory {import_path!r}: {error}. Write it as module:name, for "
            "a module that is beside the config, in the current folder or installed."
        ) from error
    arguments = config.model.arguments
    try:
        inspect.signature(factory).bind(rngs=None, **arguments)
    except TypeError as error:
        raise ShardingError(
            f"Cannot call model.factory {import_path!r}: {error}. It must be a class or function "
            f"that takes the keywords {', '.join(['rngs', *arguments])}; see model.arguments."
        ) from error
    return lambda: factory(rngs=nnx.Rngs(config.training.seed), **arguments)


def _check_and_count(name: str, build: Build, config: Config, corpus: Corpus) -> int:
    """Traces the model once, since a token beyond its vocabulary would fail silently in JAX."""
    rows = (config.training.batch_size, config.training.sequence_length)
    contract = "an nnx.Module that maps tokens (rows, length) to logits (rows, length, vocabulary)"

    def trace(tokens: jax.Array) -> tuple[Any, nnx.State]:
        model = build()
        if not isinstance(model, nnx.Module) or not callable(model):
            raise ShardingError(f"{name} returned {type(model).__name__}; expected {contract}.")
        return model(tokens), nnx.state(model, nnx.Param)

    with jax.set_mesh(config.mesh):  # A model with partitioning metadata can't be made without.
        logits, parameters = jax.eval_shape(trace, jax.ShapeDtypeStruct(rows, jnp.int32))
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if shape[:-1] != rows:
        raise ShardingError(
            f"{name} maps tokens of shape {rows} to {shape or type(logits).__name__}; "
            f"expected {contract}."
        )
    if (largest := int(corpus.tokens.max())) >= shape[-1]:
        raise ShardingError(
            f"The text has the token {largest}, but {name} has a vocabulary of {shape[-1]}. Give "
            f"it {corpus.vocab_size} or more, or set data.tokenizer to the model's own."
        )
    return sum(parameter.size for parameter in jax.tree.leaves(parameters))
