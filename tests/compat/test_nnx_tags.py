"""A module's tag reaches its copies, and nothing of the tracing stays behind."""

import copy

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from autoshard.capture.scopes import module_scopes, remove_tags
from autoshard.compat import nnx_tags


class Layer(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.ones(2))

    def __call__(self):
        return self.weight[...].sum()


TRANSFORMS = {
    "split": lambda f: lambda layer: f(nnx.merge(*nnx.split(layer))),
    "deepcopy": lambda f: lambda layer: f(copy.deepcopy(layer)),
    "grad": nnx.grad,
    "remat": nnx.remat,
    "scan": nnx.scan(in_axes=0, out_axes=0),
    "vmap": nnx.vmap,
    "jax.checkpoint": jax.checkpoint,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_path_reaches_the_copy_under_a_transform(name):
    paths = []

    def record(layer):
        paths.append(nnx_tags.read(layer).full_path)
        return layer()

    def step():
        model = nnx.List([Layer(), Layer()])
        with module_scopes({"model": model}, (), siblings_match=False):
            model[1].added = 1
            TRANSFORMS[name](record)(model[1])

    jax.eval_shape(step)
    assert set(paths) == {"model.1"}


@pytest.mark.parametrize("fails", [False, True])
def test_tracing_leaves_classes_and_modules_as_they_were(fails):
    layer, before = Layer(), dict(vars(Layer))
    try:
        with module_scopes({"layer": layer}, (), siblings_match=False):
            assert vars(Layer)["__call__"] is not before["__call__"]
            assert jax.tree.structure(layer) == jax.tree.structure(Layer())
            if fails:
                raise KeyError
    except KeyError:
        assert fails
    remove_tags(layer)
    assert vars(Layer) == before
    assert nnx_tags.read(layer) is None
