"""Builds HTML and SVG so that every plain string is escaped."""

import html
from collections.abc import Iterable

from autoshard.report.wording import printable


class Markup(str):
    """Text that is HTML already."""


Content = str | Iterable["Content"]


def _escaped(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape(printable(content))
    return "".join(map(_escaped, content))


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`name` may end in classes, as in "td.number". They get a prefix that no notebook uses."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(f"ash-{each}" for each in classes)
    listed = "".join(f' {key}="{_escaped(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{_escaped(content)}</{name}>")
