"""Makes a site of Markdown pages that are written to be read in the repository."""

import shutil
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata


def _add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """In the README itself, these directives would show as blocks of code."""
    if page == app.config.root_doc:
        for caption, pages in app.config.navigation.items():
            options = [f":caption: {caption}", ":hidden:", ":glob:"]
            source[0] += "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def _unlink_folders(app: Sphinx, page: nodes.document) -> None:
    """The site offers a linked file for download, but has nothing to show for a folder."""
    here = Path(app.env.doc2path(app.env.docname)).parent
    for link in list(page.findall(addnodes.pending_xref)):
        if link["reftype"] == "myst" and link["reftarget"] and (here / link["reftarget"]).is_dir():
            link.replace_self(link.children)


def _write_index(app: Sphinx, error: Exception | None) -> None:
    """A web server looks for index.html."""
    if error is None and app.builder.format == "html":
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_config_value("navigation", {}, "env")
    app.connect("source-read", _add_navigation)
    app.connect("doctree-read", _unlink_folders)
    app.connect("build-finished", _write_index)
    return {"parallel_read_safe": True}
