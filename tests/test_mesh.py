import dataclasses
import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import autoshard as ash
from autoshard.mesh import arrange


def test_minus_one_takes_the_rest():
    assert dict(ash.make_mesh({"dp": -1, "tp": 2}).shape) == {"dp": 4, "tp": 2}


def test_a_small_mesh_takes_the_first_devices():
    assert list(ash.make_mesh({"dp": 2, "tp": 3}).devices.flat) == jax.devices()[:6]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"dp": 16}, r"needs 16 devices.*only 8.*simulate\(16\)"),
        ({"dp": -1, "tp": -1}, "Only one"),
        ({"dp": -1, "tp": 3}, "do not divide by 3"),
        ({"dp": 0}, "positive"),
        ({"dp": 2.0}, "positive"),
        ((2, 4), "maps axis names"),
    ],
)
def test_impossible_meshes(shape, message):
    with pytest.raises(ash.ShardingError, match=message):
        ash.make_mesh(shape)


def test_simulate_after_jax_has_started():
    jax.devices()
    ash.simulate(8)
    with pytest.raises(ash.ShardingError, match="already started with 8"):
        ash.simulate(4)
    assert jax.device_count() == 8


def test_simulate_in_a_fresh_process():
    script = "import autoshard, jax; autoshard.simulate(3); print(jax.device_count())"
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, timeout=120
    )
    assert done.stdout.strip() == b"3"


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    platform: str
    process_index: int
    slice_index: int = 0
    coords: tuple = ()
    core_on_chip: int = 0
    device_kind: str = "TPU v5p"


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_last_axes_lie_inside_a_host(platform):
    interleaved = [Chip(i, platform, process_index=i % 4) for i in range(16)]
    hosts = np.vectorize(lambda chip: chip.process_index)(arrange(interleaved, [2, 4, 2]))
    assert hosts.reshape(4, 4).tolist() == [[host] * 4 for host in range(4)]


@pytest.mark.parametrize("sizes", [[2, 8], [4, 4], [16], [1, 4, 2, 2]])
def test_only_the_first_axis_crosses_tpu_slices(sizes):
    places = itertools.product(np.ndindex(2, 2, 2), range(2))
    chips = [Chip(i, "tpu", 2 * part + at[2], part, at) for i, (at, part) in enumerate(places)]
    grid = arrange(chips, sizes)
    assert grid.shape == tuple(sizes) and set(grid.flat) == set(chips)
    assert [chip.slice_index for chip in grid.flat] == [0] * 8 + [1] * 8
