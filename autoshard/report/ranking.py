"""The layouts that a search found, as a table for the terminal and for Jupyter."""

from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeVar, overload

from autoshard.report.markup import Markup, tag
from autoshard.report.terminal import paragraph, render, table
from autoshard.report.wording import duration, size
from autoshard.strategies import Strategy, as_code

Found = TypeVar("Found")

_HEADER = "#", "Step", "Memory", "Mesh", "Strategies"
_FIGURES = 0, 1, 2
_SKETCHED = "Rows marked ~ are only sketched: they may be off by a fifth or more, or be refused."


def mesh_in_words(shape: Sequence[tuple[str, int]]) -> str:
    return " ".join(f"{axis}={length}" for axis, length in shape)


class Row(NamedTuple):
    shape: Sequence[tuple[str, int]]
    strategies: Sequence[Strategy]
    seconds: float
    peak_bytes: float


class Ranking(Sequence[Found]):
    """The result of `search`: the layouts that were planned in full and fit, fastest first."""

    def __init__(self, title: str, found: Sequence[Found], rows: Sequence[Row]) -> None:
        """`rows` has one for each of `found`, and then those that were only sketched."""
        self._title, self._found, self._rows = title, tuple(found), rows

    @overload
    def __getitem__(self, index: int) -> Found: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Found]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._found[index]

    def __len__(self) -> int:
        return len(self._found)

    def _cells(self) -> Iterator[list[str]]:
        for rank, row in enumerate(self._rows, 1):
            mark = "~" * (rank > len(self))
            figures = mark + duration(row.seconds), mark + size(row.peak_bytes)
            yield [mark or str(rank), *figures, mesh_in_words(row.shape), as_code(row.strategies)]

    def _remark(self) -> str:
        return "Times and memory are estimates." + f" {_SKETCHED}" * (len(self._rows) > len(self))

    def __repr__(self) -> str:
        rows = table([_HEADER, *self._cells()], numbers=_FIGURES)
        return render([[paragraph(self._title)], [rows], [paragraph(self._remark())]])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], kind: str) -> Markup:
            styles = (".number" if i in _FIGURES else ".whole" * (i == 3) for i in range(5))
            return tag("tr", (tag(kind + s, cell) for s, cell in zip(styles, cells, strict=True)))

        style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
        body = tag("tbody", (row(cells, "td") for cells in self._cells()))
        return tag(
            "div",
            tag("style", Markup(style)),
            tag("h2", self._title),
            tag("div.scroll", tag("table", tag("thead", row(_HEADER, "th")), body)),
            tag("p.quiet", self._remark()),
            **{"class": "ash-plan tex2jax_ignore mathjax_ignore"},
        )
