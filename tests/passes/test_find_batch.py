import jax
import numpy as np
import optax
import pytest

import autoshard as ash
from tests.support import DP, dp8, normal

ROWS, PARAMS = normal(16, 4), {"w": normal(16, 4)}


def batch_of(function, *args, batch=None, **kwargs):
    return ash.parallelize(dp8(), DP, batch=batch)(function).plan(*args, **kwargs).batch


def four(a, b, c=None, d=None):
    return None


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ((PARAMS, ROWS, ROWS[:, 0]), ("b", "c")),
        ((ROWS, ROWS), ("b",)),
        ((PARAMS, PARAMS, ROWS), ("c",)),
        ((PARAMS, normal(4, 4), ROWS), ("c",)),
        ((PARAMS, {"x": ROWS, "scale": 2.0}), ("b.x",)),
        ((PARAMS, ROWS, np.zeros(2, np.uint32), 0.1), ("b",)),
        ((PARAMS, ROWS, jax.eval_shape(jax.random.key, 0)), ("b",)),
        ((PARAMS, ROWS, {"params": PARAMS}, jax.eval_shape(optax.adam(1).init, PARAMS)), ("b",)),
    ],
)
def test_the_default_choice(args, expected):
    assert batch_of(four, *args) == expected


def test_names_keywords_and_varargs():
    assert batch_of(lambda batch, w: None, ROWS, ROWS) == ("batch",)
    assert batch_of(four, PARAMS, c=ROWS, b=ROWS) == ("b", "c")
    assert batch_of(lambda *args: None, ROWS, ROWS, ROWS) == ("args.1", "args.2")


@pytest.mark.parametrize(
    ("batch", "expected"), [(0, ("a",)), (("a", -1), ("a", "b.x", "b.y")), ("b.y", ("b.y",))]
)
def test_an_explicit_choice(batch, expected):
    assert batch_of(four, ROWS, {"x": ROWS, "y": ROWS}, batch=batch) == expected


def test_no_batch():
    with pytest.raises(ash.ShardingError, match="batch="):
        batch_of(four, ROWS, 1.0)
