"""What a release offered still works. Each JSON file is `surface.py`'s record of one release."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASES = sorted(Path(__file__).parent.glob("*.json"))
POSITIONAL = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"}
KEYWORD = {"KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"}
VARIADIC = {"VAR_POSITIONAL", "VAR_KEYWORD"}


def ways_to_pass(parameters):
    """For each position, keyword, `*args` and `**kwargs`, its parameter's name and default."""
    ways = {}
    for position, (name, kind, default) in enumerate(parameters):
        if kind in POSITIONAL:
            ways[position] = name, default
        if kind in KEYWORD:
            ways[name] = name, default
        if kind in VARIADIC:
            ways[kind, position if kind == "VAR_POSITIONAL" else None] = name, "empty"
    return ways


def accepts_the_same_calls(old, new):
    before, now = ways_to_pass(old), ways_to_pass(new)
    for way, (name, default) in before.items():
        if way not in now or default not in (None, now[way][1]):
            return False
        if before.get(name) and now[way][0] != name:
            return False
    required = {name for name, default in now.values() if default is None}
    return required <= {now[way][0] for way in before}


def still_works(old, new):
    if new is not None and "parameters" in old and "parameters" in new:
        return accepts_the_same_calls(old["parameters"], new["parameters"])
    return new is not None and old.items() <= new.items()


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return surface.describe(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_everything_released_still_works(release, today):
    broken = [
        f"{name}: was {old}, is {today.get(name, 'gone')}"
        for name, old in json.loads(release.read_bytes()).items()
        if not still_works(old, today.get(name))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "accepts"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, c=2, d=3, **more: 0, True),
        (lambda a=0, b=1, *, d=3, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, c=1, b=1: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_additions_keep_a_signature_working(new, accepts):
    old = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert accepts_the_same_calls(old, surface.parameters(new)) == accepts
