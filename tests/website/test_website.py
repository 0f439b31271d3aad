"""The site that `tox run -e docs` has just built, and what strict mode refuses."""

import importlib
import re
from pathlib import Path

import pytest

from kitchen.backend import ops

pytest.importorskip("sphinx")

from bs4 import BeautifulSoup
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build/site"
MODULES = [page.stem for page in sorted(ROOT.glob("docs/reference/kitchen*.rst"))]


def page(name):
    return BeautifulSoup((SITE / f"{name}.html").read_text("utf-8"), "html.parser")


def test_the_front_page_is_the_readme_and_leads_to_every_page():
    front = page("index")
    assert front.select_one("article h1").text.startswith("Kitchen")
    linked = {link["href"] for link in front.select(".sidebar-tree a")}
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/reference/*.rst")]
    assert {path.relative_to(ROOT).with_suffix(".html").as_posix() for path in pages} <= linked


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_has_every_export(name):
    entries = page(f"docs/reference/{name}").select("dt.sig")
    described = {entry.get("id") for entry in entries}
    # Sphinx prints a signature that it cannot parse as it got it, and does not warn.
    assert [entry.text for entry in entries if re.search("[~<]", entry.text)] == []
    exported = {f"{name}.{export}" for export in importlib.import_module(name).__all__}
    assert exported - described - set(MODULES) == set()


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_has_no_text_that_says_nothing(name):
    text = page(f"docs/reference/{name}").select_one("article").text
    # The last is the name of an attribute that was taken for the type of another.
    assert re.findall(r"Alias for field|Should be overridden|= any call|\w,\) --", text) == []


def test_the_reference_has_members_without_a_docstring():
    described = {entry.get("id") for entry in page("docs/reference/kitchen.backend")("dt")}
    members = ("Guarantee.PORTABLE", "TensorMeta.numel", "TensorMeta.of", "View.narrow")
    assert {f"kitchen.backend.{member}" for member in members} <= described
    assert "kitchen.backend.Backend.probe" not in described  # It is a field, and no method.


def test_the_table_has_every_op_and_the_backends_that_cannot_run_here():
    cells = {}
    for table in page("docs/reference/capabilities").select("#which-kernel-serves-which-op table"):
        header, *rows = ([c.text.strip() for c in row.select("th, td")] for row in table("tr"))
        cells |= {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert set(cells) == {op.name for op in ops}
    assert cells["linear"] == {
        "op": "linear",
        "cpu": "portable",
        "cuda": "portable",
        "ascend": "torch_npu: yes\nc: invariant",
        "uc": "triton: invariant",
        "torch": "yes",
    }
    assert cells["rms_norm"]["torch"] == ""
    assert cells["int8_linear"]["uc"] == "triton: portable on cuda, invariant on npu"


@pytest.mark.filterwarnings("ignore:.myst_parser.* is deprecated")
@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"docs/a.md": "# A\n\n[up](../README.md#front), [a folder](../docs)"}, None),
        ({"docs/a.md": "# A", "docs/b.md": "# B"}, r"b\.md.* isn't included in any toctree"),
        ({}, "nonexisting document 'docs/a'"),
        ({"docs/a.md": "# A\n\n[up](../README.md#back)"}, "not found.*'back'"),
        ({"docs/a.md": "# A\n\n[gone](../gone)"}, "not found.*gone"),
    ],
)
def test_strict_mode_refuses_stray_pages_and_broken_links(tmp_path, files, complaint):
    for name, text in {"README.md": "# Front", **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    log, built = tmp_path / "warnings", tmp_path / "build"
    settings = {"navigation": {"All": ["docs/a"]}}
    with log.open("w") as warnings, patch_docutils(), docutils_namespace():
        folders = (tmp_path, ROOT / "tools/website", built, built)
        site = Sphinx(*folders, "dummy", settings, None, warnings, warningiserror=True)
        site.build()
    assert site.statuscode == (complaint is not None), log.read_text()
    assert re.search(complaint or "^$", log.read_text())
