"""The manual's links lead somewhere, and its examples run."""

import re

import pytest

from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
FRAGMENTS = {"checkpoints.md", "training.md"}  # Their examples name the reader's own files.


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_links_resolve():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert not broken


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in FRAGMENTS and examples(p)], ids=lambda p: p.name
)
def test_examples_run_and_their_assertions_hold(page):
    shared, names = examples(ROOT / "docs/usage.md")[:2], {"__name__": "manual"}
    for code in [*shared, *examples(page)]:
        exec(compile(code, str(page), "exec"), names)
