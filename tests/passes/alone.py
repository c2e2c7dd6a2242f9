"""Brings a small step up to one pass, so that a test can run that pass alone."""

import autoshard as ash
from autoshard.capture.arguments import Arguments, Parameters, Selection
from autoshard.capture.nnx_objects import FlatteningCache
from autoshard.capture.step import capture
from autoshard.passes.compile import PASSES, begin_compilation
from autoshard.passes.request import Request, Target


def captured_step(function, args, shape, strategies, hardware=None):
    mesh, parameters = ash.make_mesh(shape), Parameters(function)
    captured = capture(
        function, Arguments.of(args, {}, Selection(), FlatteningCache()), parameters, mesh
    )
    request = Request(strategies, parameters.names_in_call(len(args), ()), None)
    return begin_compilation(captured, Target.of(mesh, hardware=hardware), request)


def up_to(name, step):
    """Runs the passes before the one called `name`, and returns that one."""
    for each in PASSES:
        if each.applies(step):
            if each.name == name:
                return each
            assert not each.run(step), f"{each.name} asks to go back"
    raise AssertionError(f"{name} does not apply to this step")
