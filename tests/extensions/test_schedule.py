"""One file adds a schedule, which also says where each chunk runs."""

import jax
import jax.numpy as jnp
import pytest

import autoshard as ash
from tests.extensions.toy_schedule import Zigzag
from tests.support import check, normal

ZIGZAG = ash.Pipeline("pp", schedule=Zigzag.name, microbatches=2)


def listed(layers, batch):
    for weight in layers:
        batch = jnp.tanh(batch @ weight)
    return (batch**2).mean()


def scanned(layers, batch):
    return (
        jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), batch, layers)[0] ** 2
    ).mean()


@pytest.mark.parametrize(("loss", "holder"), [(listed, list), (scanned, jnp.asarray)])
def test_it_trains_like_one_device_with_its_own_stages(loss, holder):
    def step(layers, batch):
        value, gradients = jax.value_and_grad(loss)(layers, batch)
        return jax.tree.map(jnp.subtract, layers, gradients), value

    mesh = ash.make_mesh({"pp": 2})
    plan = check(step, holder(normal(4, 8, 8) / 3), normal(4, 8), mesh=mesh, strategies=[ZIGZAG])
    tasks = plan.to_dict()["pipeline"]["timeline"]
    assert {task["chunk"]: task["stage"] for task in tasks} == {0: 0, 1: 1, 2: 1, 3: 0}
    assert "zigzag over 2 micro-batches" in plan.to_html()
    if holder is list:
        assert plan.pipeline.stages[0].parameters == ("layers.0", "layers.3")
        devices = [plan.placements[f"layers.{i}"].mesh.devices.item().id for i in range(4)]
        assert devices == [0, 1, 1, 0]


def test_a_config_names_it(tmp_path):
    text = "mesh: {pp: 2}\nstrategies: [Pipeline: {axis: pp, schedule: ZigZag, microbatches: 2}]"
    (file := tmp_path / "config.yaml").write_text(text)
    assert ash.load_config(file).strategies == (ZIGZAG,)


def test_another_step_on_the_same_state_keeps_its_stages():
    mesh, args = ash.make_mesh({"pp": 2}), (list(normal(4, 8, 8)), normal(4, 8))
    first = ash.parallelize(mesh, ZIGZAG)(listed)
    stages = first.plan(*args).pipeline.stages
    second = ash.parallelize(mesh, like=first)(listed).plan(*args).pipeline
    assert (second.schedule, second.stages[0].parameters) == ("zigzag", stages[0].parameters)
