"""What the cost model knows about a chip and its links. A new chip is one entry in `CHIPS`."""

import dataclasses
import math
import numbers
import os
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any

from autoshard.errors import ShardingError, did_you_mean
from autoshard.planner.sizes import parse_bytes

PLATFORMS = ("gpu", "tpu", "cpu")


@dataclass(frozen=True)
class Hardware:
    """One kind of device. Rates are peaks, for one device, in units a second.

    Attributes:
        flops: Of dense bfloat16 products; on a CPU, of float32 ones.
        memory_bytes: A number, or text like "80GB".
        link_bandwidth: One way: inside a node, or over one link of a torus.
        efficiency: The share of `flops` that a large product reaches.
        platform: "gpu", "tpu" or "cpu": whose compiler and runtime to assume.
        node_size: How many devices share the fast links. None means all.
        network_bandwidth: One way, between nodes or slices. None means `link_bandwidth`.
        torus_dims: How many dimensions the links span, if they form a grid and not a switch.
        latency: Seconds for each hop of a collective.
        kernel_seconds: What even the smallest operation takes.
        cores: For CPU devices, how many of a node's can compute at once. None means all.
    """

    name: str
    _: KW_ONLY
    flops: float
    memory_bytes: int
    memory_bandwidth: float
    link_bandwidth: float
    efficiency: float = 0.7
    platform: str = "gpu"
    node_size: int | None = None
    network_bandwidth: float | None = None
    torus_dims: int | None = None
    latency: float = 1e-6
    kernel_seconds: float = 2e-6
    cores: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ShardingError(f"Hardware takes a name first, not {self.name!r}.")
        if self.platform not in PLATFORMS:
            raise ShardingError(
                f"Hardware's platform is {self.platform!r}, but must be one of {PLATFORMS}."
            )
        memory = parse_bytes(self.memory_bytes, "Hardware's memory_bytes")
        object.__setattr__(self, "memory_bytes", memory)
        for field in dataclasses.fields(self):
            number = getattr(self, field.name)
            if field.name in ("name", "platform") or (number is None and field.default is None):
                continue
            is_count = field.name in ("node_size", "torus_dims")
            may_be_zero = field.name in ("latency", "kernel_seconds")
            if (
                isinstance(number, bool)
                or not isinstance(number, numbers.Integral if is_count else numbers.Real)
                or not (0 < float(number) < math.inf or (may_be_zero and number == 0))
            ):
                raise ShardingError(
                    f"Hardware's {field.name} must be a positive {'whole ' * is_count}number, "
                    f"not {number!r}."
                )
        if self.efficiency > 1:
            raise ShardingError(
                f"Hardware's efficiency is a share, at most 1, and not {self.efficiency!r}."
            )

    @classmethod
    def named(cls, chip: str, **changes: Any) -> "Hardware":
        """A known chip, with any figures changed: `Hardware.named("h100", memory_bytes="96GB")`."""
        found = _BY_SPELLING.get(_spelling(chip)) if isinstance(chip, str) else None
        if found is None:
            raise ShardingError(
                f"{chip!r:.80} is not a known chip.{did_you_mean(str(chip)[:80].lower(), CHIPS)} "
                f"Choose from {', '.join(CHIPS)}, or describe yours with autoshard.Hardware."
            )
        fields = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in changes if name not in fields]:
            raise ShardingError(f"Hardware has no {unknown[0]!r}. It has {', '.join(fields)}.")
        return dataclasses.replace(found, **changes) if changes else found


def _gpu(name: str, tflops: int, gb: int, tbs: float, link: int, network: int) -> Hardware:
    return Hardware(
        name,
        flops=tflops * 1e12,
        memory_bytes=gb * 10**9,
        memory_bandwidth=tbs * 1e12,
        link_bandwidth=link * 1e9,
        node_size=8,
        network_bandwidth=network * 1e9,
    )


def _tpu(name: str, tflops: int, gib: int, tbs: float, link: int, dims: int, pod: int) -> Hardware:
    return Hardware(
        name,
        flops=tflops * 1e12,
        memory_bytes=gib * 2**30,
        memory_bandwidth=tbs * 1e12,
        link_bandwidth=link * 1e9,
        platform="tpu",
        node_size=pod,
        network_bandwidth=25e9 / 4,  # Four chips share a host's link.
        torus_dims=dims,
        kernel_seconds=1e-6,
    )


CHIPS = {
    chip.name: chip
    for chip in (
        _gpu("a100", 312, 80, 2.0, 300, 25),
        _gpu("h100", 989, 80, 3.35, 450, 50),
        _gpu("h200", 989, 141, 4.8, 450, 50),
        _gpu("b200", 2250, 192, 8.0, 900, 50),
        _tpu("tpu-v4", 275, 32, 1.23, 45, 3, 4096),
        _tpu("tpu-v5e", 197, 16, 0.82, 45, 2, 256),
        _tpu("tpu-v5p", 459, 96, 2.46, 90, 3, 8960),
        _tpu("tpu-v6e", 918, 32, 1.64, 90, 2, 256),
        Hardware(
            "cpu",
            flops=6e10,
            memory_bytes=16 * 2**30,
            memory_bandwidth=8e9,
            link_bandwidth=2e9,
            efficiency=1.0,
            platform="cpu",
            network_bandwidth=5e8,
            latency=3e-6,
            cores=os.cpu_count(),
        ),
    )
}


def _spelling(name: str) -> str:
    return re.sub(r"^(nvidia|tpu)", "", re.sub(r"[\s_-]", "", name.lower()))


# The last three are how JAX names those TPUs.
_BY_SPELLING = {_spelling(name): chip for name, chip in CHIPS.items()} | {
    "v5lite": CHIPS["tpu-v5e"],
    "v5": CHIPS["tpu-v5p"],
    "v6lite": CHIPS["tpu-v6e"],
}


def as_hardware(given: "Hardware | str") -> Hardware:
    return given if isinstance(given, Hardware) else Hardware.named(given)


def hardware_of(device: Any) -> Hardware:
    """A real or virtual device's figures. An unknown kind borrows those of a common chip."""
    if isinstance(own := getattr(device, "hardware", None), Hardware):
        return own
    kind = device.device_kind
    words = [_spelling(kind), *re.split(r"[\s-]", kind.lower())]
    if known := next((_BY_SPELLING[word] for word in words if word in _BY_SPELLING), None):
        gigabytes = re.search(r"(\d+)GB", kind)
        return Hardware.named(known.name, memory_bytes=gigabytes[0]) if gigabytes else known
    stand_in = {"cpu": "cpu", "tpu": "tpu-v5p"}.get(device.platform, "a100")
    return Hardware.named(stand_in, name=f"{kind} (unknown, so taken as {stand_in})")
