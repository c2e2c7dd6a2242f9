"""Makes a failing pair as small as it can be while it fails alike."""

import dataclasses

from tests.fuzz.layers import LAYERS
from tests.fuzz.programs import Part

_PLAINEST = Part("dense")


def _simpler_parts(parts):
    for i, part in enumerate(parts):
        choices = [()] if len(parts) > 1 else []
        if part.kind not in LAYERS:
            choices.append(part.parts)
            choices += [(dataclasses.replace(part, parts=p),) for p in _simpler_parts(part.parts)]
        elif part != _PLAINEST:
            choices.append((_PLAINEST,))
        for choice in choices:
            yield (*parts[:i], *choice, *parts[i + 1 :])


def _with_defaults(case):
    """Each copy that has one more field at its default."""
    for field in dataclasses.fields(case):
        if field.default not in (dataclasses.MISSING, getattr(case, field.name)):
            yield dataclasses.replace(case, **{field.name: field.default})


def _simpler(program, layout):
    for simpler in _with_defaults(program):
        yield simpler, layout
    for simpler in _with_defaults(layout):
        yield program, simpler
    for name in ("around", "metrics"):
        items = getattr(program, name)
        for i in range(len(items) if len(items) > 1 else 0):
            yield dataclasses.replace(program, **{name: (*items[:i], *items[i + 1 :])}), layout
    for blocks in _simpler_parts(program.blocks):
        yield dataclasses.replace(program, blocks=blocks), layout


def shrink(program, layout, verdict, compare):
    """The smallest pair found, and its verdict. A change that didn't help is tried last."""
    tried = 0
    while True:
        candidates = list(_simpler(program, layout))
        for offset in range(len(candidates)):
            place = (tried + offset) % len(candidates)
            if (found := compare(*candidates[place])).resembles(verdict):
                (program, layout), verdict, tried = candidates[place], found, place
                break
        else:
            return program, layout, verdict
