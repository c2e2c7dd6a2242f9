"""The order in which XLA is likely to run a program's kernels."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autoshard.ir.collectives import Move
from autoshard.ir.flops import PRODUCTS
from autoshard.ir.graph import Value
from autoshard.ir.origin import Phase

if TYPE_CHECKING:
    from autoshard.planner.kernels import Kernel

_GRADIENT_DELAY = 2
"""How many recomputed blocks begin before a weight's gradient is made."""


def _with_early_collectives(kernels: Sequence[Kernel]) -> list[Kernel]:
    """A collective starts once its operand is made, and a constant is made when first needed."""
    makers: dict[Value, Kernel] = {}
    followers: dict[Kernel, list[Kernel]] = defaultdict(list)
    constants: dict[Value, Kernel] = {}
    barriers: dict[Value, Kernel] = {}
    main = []
    for kernel in kernels:
        if kernel.collective and len(kernel.reads) == 1 and kernel.reads.keys() <= makers.keys():
            (operand,) = kernel.reads
            held_by = barriers.get(operand) if kernel.collective is Move.ALL_GATHER else None
            followers[held_by or makers[operand]].append(kernel)
        elif not kernel.reads and len(kernel.writes) == 1 and kernel.is_elementwise:
            constants[kernel.writes[0]] = kernel
            continue
        else:
            main.append(kernel)
        makers.update(dict.fromkeys(kernel.writes, kernel))
        if kernel.is_barrier:
            barriers.update(dict.fromkeys(kernel.reads, kernel))
    ordered, pending = [], main[::-1]
    while pending:
        kernel = pending.pop()
        ordered += [constants.pop(value) for value in kernel.reads if value in constants]
        ordered.append(kernel)
        pending += reversed(followers.get(kernel, ()))
    return [*ordered, *constants.values()]


def _starts_recomputing(kernel: Kernel) -> bool:
    return kernel.is_barrier and kernel.op.params.get("of_remat", False)


def _with_late_weight_gradients(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Under remat, an accelerator follows the activations' gradients into the next block first."""
    on_chain: set[Value] = set()
    side = set()
    for kernel in reversed(kernels):
        op = kernel.op
        is_heavy = op.origin.phase is Phase.BACKWARD and (op.name in PRODUCTS or bool(op.regions))
        if not on_chain.isdisjoint(kernel.writes):
            on_chain.update(kernel.reads)
        elif is_heavy:
            on_chain.update(kernel.reads)
            side.add(kernel)
    ordered: list[Kernel] = []
    waiting: deque[tuple[int, Kernel]] = deque()
    unmade: set[Value] = set()
    blocks = 0
    for kernel in kernels:
        is_blocked = not unmade.isdisjoint(kernel.reads)
        if (is_blocked and kernel.writes) or (kernel in side and not kernel.regions):
            waiting.append((blocks + _GRADIENT_DELAY, kernel))
            unmade.update(kernel.writes)
            continue
        while waiting and (waiting[0][0] <= blocks or not unmade.isdisjoint(kernel.reads)):
            ordered.append(waiting.popleft()[1])
            unmade.difference_update(ordered[-1].writes)
        ordered.append(kernel)
        blocks += _starts_recomputing(kernel)
    return [*ordered, *(kernel for _, kernel in waiting)]


def in_likely_order(kernels: Sequence[Kernel], platform: str) -> list[Kernel]:
    if platform != "cpu" and any(map(_starts_recomputing, kernels)):
        kernels = _with_late_weight_gradients(kernels)
    return _with_early_collectives(kernels)
