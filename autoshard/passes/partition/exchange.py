"""What devices send each other for a `take` along a split dimension."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autoshard.ir.collectives import Move
from autoshard.ir.forms import FILLED, PADDING, Table
from autoshard.ir.graph import Op, Value
from autoshard.ir.operations import Intrinsic
from autoshard.ir.placement import AxisSizes, Placement, group_size
from autoshard.passes.verification import is_verifying


class Round(NamedTuple):
    """One collective-permute.

    Attributes:
        pairs: Each sender and its receiver.
        sent: For each device, the positions that it sends, among those of its own operands.
    """

    pairs: tuple[tuple[int, int], ...]
    sent: Table


class Exchange(NamedTuple):
    """`kept` has each device's result, as positions in its operands and then in what arrived."""

    rounds: tuple[Round, ...]
    kept: Table


def _owners(
    wanted: np.ndarray, lengths: tuple[int, ...], is_split: tuple[bool, ...]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The device that has each wanted position, its position there, and a device's total length.

    `wanted` has a row for each device, which itself has the operands that are whole.
    """
    devices = len(wanted)
    owner = np.broadcast_to(np.arange(devices)[:, None], wanted.shape).copy()
    position, start, local_start = wanted.copy(), 0, 0
    for length, splits in zip(lengths, is_split, strict=True):
        block = length // devices if splits else length
        inside = (wanted >= start) & (wanted < start + length)
        position[inside] = local_start + (wanted[inside] - start) % block
        if splits:
            owner[inside] = (wanted[inside] - start) // block
        start, local_start = start + length, local_start + block
    return owner, position, local_start


def _in_rounds(messages: dict[tuple[int, int], np.ndarray]) -> list[dict[int, int]]:
    """Rounds in which a device sends and receives at most once. Long messages go together."""
    rounds: list[dict[int, int]] = []
    receiving: list[set[int]] = []
    for sender, receiver in sorted(messages, key=lambda pair: -len(messages[pair])):
        for pairs, receivers in zip(rounds, receiving, strict=True):
            if sender not in pairs and receiver not in receivers:
                pairs[sender] = receiver
                receivers.add(receiver)
                break
        else:
            rounds.append({sender: receiver})
            receiving.append({receiver})
    return rounds


@functools.lru_cache(maxsize=256)
def plan_exchange(
    table: Table, lengths: tuple[int, ...], is_split: tuple[bool, ...], devices: int
) -> Exchange:
    """For a result that is split over `devices`, from operands of these whole lengths."""
    owner, position, end = _owners(table.array.reshape(devices, -1), lengths, is_split)
    messages = {
        (int(sender), receiver): np.unique(position[receiver, owner[receiver] == sender])
        for receiver in range(devices)
        for sender in np.unique(owner[receiver])
        if sender != receiver
    }
    rounds = []
    for pairs in _in_rounds(messages):
        longest = max(len(messages[pair]) for pair in pairs.items())
        sent = np.full((devices, longest), PADDING)
        for sender, receiver in pairs.items():
            message, arriving = messages[sender, receiver], owner[receiver] == sender
            sent[sender, : len(message)] = message
            position[receiver, arriving] = end + message.searchsorted(position[receiver, arriving])
        rounds.append(Round(tuple(sorted(pairs.items())), Table(sent)))
        end += longest
    return Exchange(tuple(rounds), Table(position))


def _plan_terms(table: Table, lengths: tuple[int, ...], devices: int) -> Table:
    """For a whole result from split operands: each device's own elements, and else the fill."""
    wanted = np.repeat(table.array, devices, axis=0)
    owner, position, _ = _owners(wanted, lengths, (True,) * len(lengths))
    return Table(np.where(owner == np.arange(devices)[:, None], position, FILLED))


def write_take(
    op: Op,
    inputs: Sequence[Value],
    lying: Sequence[Placement],
    made: Placement,
    sizes: AxisSizes,
    emit: Callable[[Op], Value],
) -> Value:
    """One device's part of a `take`, from its `inputs`. `emit` adds an operation to the program."""
    dim, table = op.params["dim"], op.params["table"]
    lengths = tuple(value.shape[dim] for value in op.inputs if value.shape)
    own, fill = inputs[: len(lengths)], inputs[len(lengths) :]
    axes = made.dims[dim] or lying[0].dims[dim]

    def take(operands: Sequence[Value], table: Table) -> Value:
        first, rows = operands[0], table.array
        stays = (rows == PADDING) | (rows == np.arange(rows.shape[1]))
        if first.shape[dim] == rows.shape[1] and stays.all() and not is_verifying():
            return first
        result = first.like((*first.shape[:dim], rows.shape[1], *first.shape[dim + 1 :]))
        params = {"dim": dim, "table": table, "axes": axes}
        return emit(Op(Intrinsic.TAKE, tuple(operands), (result,), params, op.origin))

    arrived = []
    if made.dims[dim]:
        is_split = tuple(bool(placement.dims[dim]) for placement in lying[: len(lengths)])
        rounds, table = plan_exchange(table, lengths, is_split, group_size(axes, sizes))
        for pairs, sent in rounds:
            message, params = take(own, sent), {"axes": axes, "pairs": pairs}
            arrived.append(emit(Op(Move.PERMUTE, (message,), (message.like(),), params, op.origin)))
    elif axes:
        table = _plan_terms(table, lengths, group_size(axes, sizes))
    return take([*own, *arrived, *fill], table)
