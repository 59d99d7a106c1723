"""Finds the examples in the README and the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


def commands(page):
    """The arguments of each `autotune` in a code block. A synopsis is no example."""
    lines = re.findall(r"^(?: {4,}(?:\$ )?|\$ )autotune ([a-z-].*)$", PAGES[page], re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if not re.search(r" \[(--|LAYERS)", line)]
