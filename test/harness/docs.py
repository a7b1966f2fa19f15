"""Run the Python blocks of a Markdown page."""

import re

from .processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("[dp]*/*.md")]


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_page(page, section=None, **names):
    """Run the page's blocks, or one section's, in order; return the names that they leave."""
    text = (ROOT / page).read_text()
    if section is not None:
        text = re.split(r"\n##+ ", text.split(f"## {section}\n")[1])[0]
    blocks = python_blocks(text)
    assert blocks, f"{page} has no code"
    names["__name__"] = "docs"
    for block in blocks:
        exec(compile(block, page, "exec"), names)
    return names
