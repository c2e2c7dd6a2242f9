"""`AUTOSHARD_DUMP`, and the architecture page's account of the passes."""

import re

import jax.numpy as jnp
import pytest

import autoshard as ash
from autoshard.passes.compile import PASSES
from tests.processes import ROOT
from tests.support import DP, dp8, shaped

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def plan():
    return ash.parallelize(dp8(), DP, batch=0)(jnp.sum).plan(shaped(8))


def test_each_compilation_gets_a_folder_with_a_file_for_each_pass_that_ran(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOSHARD_DUMP", str(tmp_path / "new"))
    plan(), plan()
    first, second = sorted((tmp_path / "new").iterdir())
    assert (first.name[:3], second.name[:3]) == ("000", "001")
    names = sorted(file.name for file in first.iterdir())
    assert (names[0], names[-1][2:]) == ("00-capture.txt", "-partition.txt")
    assert not any("stages" in name for name in names)
    assert re.search(r"all-reduce.*change=.*# outside, ", (first / names[-1]).read_text())


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOSHARD_DUMP", str(tmp_path / "file"))
    with pytest.raises(ash.ShardingError, match=r"AUTOSHARD_DUMP.*Name a folder"):
        plan()


def test_the_page_lists_the_passes_in_the_order_that_runs():
    assert re.findall(r"^\| \[`(\w+)`\]", PAGE, re.MULTILINE) == [each.name for each in PASSES]


def test_the_page_shows_real_dumps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOSHARD_DUMP", "dumps")
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], {})
    shown = re.findall(r"`(\d\d-\w+\.txt)`.*?```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(shown) == 4

    def bare(text):
        """Parameters differ between versions of JAX."""
        return re.sub(r"(?m)  # .*|^#.*\n|(?<=[a-z])\[[a-z_]+=[^\]]*\]", "", text)

    for name, text in shown:
        (file,) = tmp_path.glob(f"dumps/*/{name}")
        assert bare(file.read_text(encoding="utf-8")) == bare(text)
