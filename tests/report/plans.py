"""Plans of an abstract model, which cost a trace and nothing more."""

import linecache
import math
import re

import jax
import optax
from flax import nnx

import autoshard as ash
from tests.support import Stack, state_maker, train_step

DONATE = {"donate_argnums": (0, 1)}


def h100s(shape):
    return ash.make_mesh(shape, ash.virtual_devices("h100", math.prod(shape.values())))


def plan_of(shape, *strategies, model=Stack, layers=2, dim=8, hidden=32, rows=16, **options):
    make_state = state_maker(model, optax.adam(1e-3), layers=layers, dim=dim, hidden=hidden)
    batch = dict.fromkeys("xy", jax.ShapeDtypeStruct((rows, dim), "float32"))
    step = ash.parallelize(h100s(shape), *strategies, **options)(train_step)
    return step.plan(*nnx.eval_shape(make_state), batch)


def flat(text):
    """Without the line breaks that fit it to a terminal."""
    return " ".join(text.split())


def cited_code(text):
    """The source of each `file:line` in a text."""
    places = re.findall(r"(\S+\.py):(\d+)", text)
    return "".join(linecache.getline(file, int(line)) for file, line in places)
