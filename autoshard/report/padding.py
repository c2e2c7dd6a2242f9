"""Tells what a step pads, and what that wastes."""

from collections.abc import Iterator

from autoshard.ir.forms import Padding
from autoshard.report.advice import LEAST_SHARE, Advice
from autoshard.report.evidence import Evidence
from autoshard.report.wording import location

_REMEDIES = {
    "rows": "Give the batch {size} rows, which take no longer.",
    "tokens": "Make the sequence {size} tokens long, which takes no longer.",
    "features": "Give the axis a size that divides {length}.",
}


def _what(padding: Padding) -> str:
    subject = "a dimension" if padding.kind == "features" else f"the {padding.kind}"
    owner = f"of {padding.leaf}" if padding.leaf else f"at {location(padding.source)}"
    purpose = "*".join(padding.axes) or "the micro-batches"
    return f"{subject} {owner} from {padding.length} to {padding.padded_length}, for {purpose}"


def padding_note(padding: Padding) -> str:
    return f"The step pads {_what(padding)}, which takes {padding.wasted_flops:.1%} of its FLOPs"


def advise_on_padding(evidence: Evidence) -> Iterator[Advice]:
    estimate = evidence.estimate
    for padding in evidence.compilation.inputs.padding:
        share = padding.wasted_flops * estimate.compute_seconds / (estimate.step_seconds or 1)
        if share > LEAST_SHARE:
            remedy = _REMEDIES[padding.kind].format(
                size=padding.padded_length, length=padding.length
            )
            problem = f"{padding_note(padding)}. Its first use is at {location(padding.source)}."
            yield Advice("padding", problem, remedy, "time", share)
