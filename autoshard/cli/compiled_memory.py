"""The memory that the chip's real compiler gives a plan's programs."""

from dataclasses import dataclass
from typing import Any

import jax

from autoshard.report.plan import Plan
from autoshard.report.wording import size


@dataclass(frozen=True)
class CompiledMemory:
    """Bytes on one device, for each program. `refusal` is the compiler's, if it ran out."""

    program_bytes: tuple[int, ...]
    capacity: int
    refusal: str | None = None
    has_placeholders: bool = False

    @property
    def peak_bytes(self) -> int | None:
        return max(self.program_bytes, default=None)

    @property
    def fits(self) -> bool:
        return self.peak_bytes is not None and self.peak_bytes <= self.capacity

    def to_dict(self) -> dict[str, Any]:
        names = ("peak_bytes", "program_bytes", "fits", "refusal", "has_placeholders")
        return {name: getattr(self, name) for name in names}

    def describe(self, plan: Plan) -> str:
        heading = f"Memory of a device, which has {size(self.capacity)}"
        lines = [heading, f"  estimated  {size(plan.peak_bytes)}"]
        if self.peak_bytes is None:
            lines.append(f"  compiled   out of memory: {self.refusal}")
        elif plan.pipeline is None:
            ratio = plan.peak_bytes / self.peak_bytes
            lines.append(f"  compiled   {size(self.peak_bytes)}; the estimate is {ratio:.2f}x that")
        else:
            lines.append(
                f"  compiled   {size(self.peak_bytes)} for the largest of "
                f"{len(self.program_bytes)} programs. Only the estimate adds what a stage\n"
                "             holds meanwhile for its other programs and micro-batches."
            )
        if self.has_placeholders:
            lines.append(
                "  cuDNN needs a real GPU, so its attention was compiled as a placeholder, with no "
                "workspace."
            )
        return "\n".join(lines)


def _bytes_needed(compiled: jax.stages.Compiled) -> int:
    """A program's memory. A donated buffer is an argument and an output, and counts once."""
    stats: Any = compiled.memory_analysis()
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return held + stats.temp_size_in_bytes


def compile_for_memory(plan: Plan) -> CompiledMemory:
    capacity = plan.hardware.memory_bytes
    try:
        programs = plan.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return CompiledMemory((), capacity, str(error).partition("\n")[0])
    has_placeholders = any("placeholder_for_" in (each.as_text() or "") for each in programs)
    return CompiledMemory(tuple(map(_bytes_needed, programs)), capacity, None, has_placeholders)
