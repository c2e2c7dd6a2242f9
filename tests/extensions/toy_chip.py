"""A chip from outside the package. Importing this file registers it."""

from autoshard import Hardware
from autoshard.hardware.chips import Gpu, register_chip

register_chip(
    Hardware(
        "toy",
        flops=1e13,
        memory_bytes="12GB",
        memory_bandwidth=5e11,
        link_bandwidth=2e10,
        node_size=4,
        network_bandwidth=5e9,
    ),
    Gpu("Toy Model 1", capability=(8, 6), cores=28, fpus=128, shared_kib=100, l2_mib=3, ghz=1.5),
    "Toy Model 1",
)
