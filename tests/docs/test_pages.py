"""The manual runs, its links lead somewhere, and it covers the public API."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import kitchen
import kitchen.backend
from kitchen.backend import ops

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("kitchen-*/README.md"))]


def page_id(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text()) if page.exists() else []


def program(page):
    """Return the page's Python blocks as one program, each line at its line number in the page."""
    lines = []
    for token in tokens(page):
        if token.type == "fence" and token.info.strip() == "python":
            lines += [""] * (token.map[0] + 1 - len(lines)) + token.content.splitlines()
    return "\n".join(lines)


def links(page):
    for token in tokens(page):
        for child in token.children or ():
            if target := child.attrGet("href") or child.attrGet("src"):
                yield urlsplit(target)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    parsed = tokens(page)
    titles = [parsed[i + 1].content for i, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [page for page in MANUAL if program(page)], ids=page_id)
def test_the_examples_run(page, tmp_path):
    # Examples register plugins and define ops, so each page gets a process of its own.
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(program(page))
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KITCHEN_")}
    done = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=environment | {"HF_HUB_OFFLINE": "1", "KITCHEN_TUNING": "off"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr.replace(str(script), page_id(page))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    assert page.exists()
    broken = []
    for link in links(page):
        if not link.scheme and not link.netloc:
            target = page.parent / unquote(link.path) if link.path else page
            names_heading = link.fragment and target.suffix == ".md"
            if not target.exists() or (names_heading and link.fragment not in anchors(target)):
                broken.append(link.geturl())
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.path for link in links(ROOT / "README.md")}
    assert [page_id(page) for page in MANUAL[1:] if page not in linked] == []


def test_the_ops_page_gives_the_signature_of_every_function():
    text = (ROOT / "docs/ops.md").read_text()
    # These are steps of `kitchen.distributed` and `invariant_gradients`.
    public = [op for op in ops if op.family not in ("vocabulary", "binned")]
    functions = {name: function for op in public for name, function in op.functions.items()}
    missing = []
    for name, function in functions.items():
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        # The page writes 1e-6 and "none" as people do, and gives an in-place twin by name only.
        signature = str(bare).replace("e-0", "e-").replace("'", '"')
        twin = name.removesuffix("_") if name.removesuffix("_") in functions else name
        if f"`{twin}{signature}`" not in text or (name != twin and f"`{name}`" not in text):
            missing.append(name + signature)
    assert functions
    assert missing == []


@pytest.mark.parametrize(
    ("page", "module"),
    [
        ("ops.md", kitchen.nn),
        ("plugin-api.md", kitchen.backend),
        ("distributed.md", kitchen.distributed),
    ],
)
def test_a_page_names_all_that_its_module_exports(page, module):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in module.__all__ if not re.search(rf"`[\w.@]*\b{name}\b", text)] == []


def test_the_constants_that_the_plugin_api_names_exist():
    named = set(re.findall(r"`([A-Z][A-Z_]+)`", (ROOT / "docs/plugin-api.md").read_text()))
    assert {name for name in named if not name.startswith("KITCHEN_")} <= {*kitchen.backend.__all__}
