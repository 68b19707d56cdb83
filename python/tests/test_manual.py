"""Runs the manual's Python examples. Those of one page share their variables."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL))
}
# `from_pretrained` needs transformers 5.
if version("transformers") < "5":
    del PAGES["models.md"]


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.usefixtures("published_models")
def test_the_examples_run(page):
    exec("\n".join(PAGES[page]), {})  # noqa: S102
