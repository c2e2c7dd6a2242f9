"""Writes a mesh and its strategies as a config that `load_config` reads back."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from jax.sharding import Mesh

from autoshard.config.convert import field_names
from autoshard.config.document import read_document
from autoshard.config.hardware import HardwareSettings
from autoshard.mesh import is_virtual
from autoshard.planner.auto.choice import changed_fields
from autoshard.planner.hardware import CHIPS, Hardware
from autoshard.strategies import Strategy

_REPLACED = "mesh", "strategies", "lowering"


def _hardware(chip: Hardware, count: int) -> dict[str, Any]:
    known = dataclasses.asdict(CHIPS[chip.name]) if chip.name in CHIPS else {}
    figures = {
        "memory" if name == "memory_bytes" else name: figure
        for name, figure in dataclasses.asdict(chip).items()
        if figure != known.get(name)
    }
    settable = {key: figures[key] for key in field_names(HardwareSettings) if key in figures}
    return {"chip": chip.name, "count": count, **settable}


def _layout(mesh: Mesh, strategies: Sequence[Strategy]) -> dict[str, Any]:
    listed = [{type(strategy).__name__: changed_fields(strategy)} for strategy in strategies]
    return {"mesh": dict(mesh.shape), "strategies": listed}


def _dump(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)


def new_config(mesh: Mesh, strategies: Sequence[Strategy]) -> str:
    """It names the hardware too if the mesh's devices are virtual."""
    device = mesh.devices.flat[0]
    hardware = {"hardware": _hardware(device.hardware, device.count)} if is_virtual(device) else {}
    return _dump(hardware | _layout(mesh, strategies))


def revised_config(original: Path, mesh: Mesh, strategies: Sequence[Strategy]) -> str:
    """The other settings stay as they were typed. Comments go, as they may describe the layout."""
    kept = [
        (yaml.ScalarNode("tag:yaml.org,2002:str", key), entry.node)
        for key, entry in read_document(original).members().items()
        if key.casefold() not in _REPLACED
    ]
    layout = yaml.compose(_dump(_layout(mesh, strategies)))
    assert layout is not None
    layout.value += kept
    return str(yaml.serialize(layout, width=100, allow_unicode=True))
