"""Describes all of autoshard that a user's code or config can depend on.

Run it from a copy of a release, outside this tree, to record that release:

    python /path/to/tests/released/surface.py > /path/to/tests/released/VERSION.json

Objects are reached as a user reaches them, so their classes may move or be renamed.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import json
import pkgutil
import sys
import tempfile
import types
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import yaml
from jax.extend.core import Primitive

if __name__ == "__main__":
    sys.path.insert(0, "")

import autoshard as ash
from autoshard.cli.main import main

# What the manual imports, or tells the author of a rule to use.
MANUAL_IMPORTS = [
    "autoshard.rules.registry:rule_for",
    "autoshard.rules.rule:along",
    "autoshard.rules.rule:over_leading",
    "autoshard.rules.rule:rule_from_labels",
]
# Users are handed these, and never call their constructors.
ONLY_RETURNED = {"ParallelStep", "Plan"}


def parameters(function):
    """Each parameter's name, kind and default, without its annotation."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(name, holder):
    """An entry for each public attribute of a class or an object, but for Python's own."""
    cls = holder if isinstance(holder, type) else type(holder)
    standard = [base for base in cls.__mro__ if not base.__module__.startswith("autoshard")]
    fields = getattr(cls, "__dataclass_fields__", ())
    for member in sorted({*dir(holder), *fields}):
        if member.startswith("_") or any(member in vars(base) for base in standard):
            continue
        declared = inspect.getattr_static(cls, member, None)
        is_method = isinstance(declared, types.FunctionType | classmethod | staticmethod)
        entry = {"parameters": parameters(getattr(holder, member))} if is_method else {}
        yield f"{name}.{member}", entry
    for base in standard:
        if base is not object:
            yield f"{name} is a {base.__name__}", {}
    for position, field in enumerate(getattr(cls, "_fields", ())):
        yield f"{name}[{position}] is {field}", {}


def public_names():
    for name in ash.__all__:
        value = getattr(ash, name)
        is_class = isinstance(value, type)
        is_constructed = not (is_class and issubclass(value, Exception | enum.Enum))
        has_signature = is_constructed and name not in ONLY_RETURNED
        yield name, {"parameters": parameters(value)} if has_signature else {}
        if is_class:
            yield from members(name, value)
            for other in ash.__all__:
                if other != name and getattr(ash, other) in value.__mro__:
                    yield f"{name} is a {other}", {}
    if hasattr(ash, "__version__"):
        yield "__version__", {}
    for path in MANUAL_IMPORTS:
        yield path, {"parameters": parameters(pkgutil.resolve_name(path))}


def _wasteful(params, batch):
    """Its plan has a collective, a fallback and advice."""
    unknown = Primitive("without_a_rule")
    unknown.def_abstract_eval(lambda x: x)
    return unknown.bind(batch @ params["layers"][0])


def _training(params, batch):
    def loss(params):
        return jnp.tanh(jnp.tanh(batch @ params["layers"][0]) @ params["layers"][1]).sum()

    return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params))


def returned_objects(folder):
    devices = ash.virtual_devices("h100", 2)
    weight = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    arguments = {"layers": [weight, weight]}, jax.ShapeDtypeStruct((65536, 1024), jnp.float32)
    mesh = ash.make_mesh({"x": 2}, devices)
    step = ash.parallelize(mesh, ash.DataParallel("x"))(_wasteful)
    plan = step.plan(*arguments)
    staged = ash.parallelize(mesh, ash.Pipeline("x", split="layers"))(_training)
    pipeline = staged.plan(*arguments).pipeline
    ranking = ash.search(_training, *arguments, devices=devices[:1])
    objects = {
        "step": step,
        "plan": plan,
        "plan.collectives[0]": plan.collectives[0],
        "plan.fallbacks[0]": plan.fallbacks[0],
        "plan.advice[0]": plan.advice[0],
        "plan.memory": plan.memory,
        "plan.hardware": plan.hardware,
        "plan.pipeline": pipeline,
        "plan.pipeline.stages[0]": pipeline.stages[0],
        "plan.pipeline.timeline[0]": pipeline.timeline[0],
        "plan.pipeline.timeline[0].task": pipeline.timeline[0].task,
        "search()": ranking,
        "search()[0]": ranking[0],
        "save()": ash.save(folder / "checkpoint", 0),
    }
    for name, value in objects.items():
        yield from members(name, value)


def flags():
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse,
        contextlib.suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        main([])
    (commands,) = (action.choices for action in parse.call_args[0][0]._actions if action.choices)
    for command, parser in commands.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            default = action.default.name if isinstance(action.default, Path) else action.default
            usage = {"values": action.nargs, "required": action.required, "default": default}
            for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
                yield f"autoshard {command} {flag}", usage


def _settings(name, value, folder):
    """What a config was read as: each section's members, and each setting's value."""
    if dataclasses.is_dataclass(value):
        yield from members(name, value)
        for field in dataclasses.fields(value):
            yield from _settings(f"{name}.{field.name}", getattr(value, field.name), folder)
    elif isinstance(value, Mapping) or type(value) is tuple:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _settings(f"{name}[{key}]", item, folder)
    else:
        yield name, {"value": str(value).replace(str(folder), ".")}


def configs(folder):
    documents = yaml.safe_load(Path(__file__).with_name("configs.yaml").read_bytes())
    for name, document in documents.items():
        file = folder / f"{name}.yaml"
        file.write_text(yaml.safe_dump(document, sort_keys=False), encoding="utf-8")
        yield from _settings(f"config({name})", ash.load_config(file), folder)


def describe(folder):
    """An entry for each thing, by name. `folder` is for scratch files."""
    return dict([*public_names(), *returned_objects(folder), *flags(), *configs(folder)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        entries = describe(Path(scratch).resolve())
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    print("{\n" + ",\n".join(lines) + "\n}")
