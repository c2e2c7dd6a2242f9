"""Writes a mesh and its strategies as a config that `load_config` reads back."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import yaml
from jax.sharding import Mesh

from autoshard.config.convert import field_names
from autoshard.config.document import read_document
from autoshard.config.hardware import HardwareSettings
from autoshard.hardware.chips import CHIPS, Hardware
from autoshard.mesh import is_virtual
from autoshard.strategies import Strategy, changed_fields

_REPLACED = "mesh", "strategies", "lowering"


def _hardware(chip: Hardware, count: int) -> dict[str, object]:
    """A config's `hardware`: the chip's name, and the figures that the name does not imply."""
    known = dataclasses.asdict(CHIPS[chip.name].hardware) if chip.name in CHIPS else {}
    figures = {
        "memory" if name == "memory_bytes" else name: figure
        for name, figure in dataclasses.asdict(chip).items()
        if figure != known.get(name)
    }
    settable = {key: figures[key] for key in field_names(HardwareSettings) if key in figures}
    return {"chip": chip.name, "count": count, **settable}


def _layout(mesh: Mesh, strategies: Sequence[Strategy]) -> dict[str, object]:
    listed = [{type(strategy).__name__: changed_fields(strategy)} for strategy in strategies]
    return {"mesh": dict(mesh.shape), "strategies": listed}


def _dump(document: dict[str, object]) -> str:
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=100)


def new_config(mesh: Mesh, strategies: Sequence[Strategy]) -> str:
    """The text of a config for this layout, with the hardware if the devices are virtual."""
    device = mesh.devices.flat[0]
    hardware = {"hardware": _hardware(device.hardware, device.count)} if is_virtual(device) else {}
    return _dump(hardware | _layout(mesh, strategies))


def revised_config(original: Path, mesh: Mesh, strategies: Sequence[Strategy]) -> str:
    """The text of `original` with this layout in place of its own.

    The other settings stay as they were typed. Comments go, as they may describe the old layout.
    """
    kept = [
        (yaml.ScalarNode("tag:yaml.org,2002:str", key), entry.node)
        for key, entry in read_document(original).members().items()
        if key.casefold() not in _REPLACED
    ]
    layout = yaml.compose(_dump(_layout(mesh, strategies)))
    assert layout is not None
    layout.value += kept
    return str(yaml.serialize(layout, width=100, allow_unicode=True))
