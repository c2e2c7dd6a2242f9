"""The manual's links lead somewhere, and its examples run."""

import os
import re
import subprocess
import sys

import pytest

from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_links_resolve():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert not broken


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_and_their_assertions_hold(page, tmp_path):
    """Each page is a script in a process of its own, since some register rules and write files."""
    shared = examples(ROOT / "docs/usage.md")[:2]
    script = tmp_path / "page.py"
    script.write_text("\n".join([*shared, *examples(page)]), encoding="utf-8")
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=env, check=True, timeout=600)
