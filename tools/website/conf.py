"""Sphinx's settings. `make docs` builds the site from the pages as they lie in the repository."""

import importlib.metadata
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "Kitchen"
release = importlib.metadata.version("kitchen-core")

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "capabilities",
    "exports",
    "pages",
]

# The source folder is the repository's root, so that a relative link means the same in both.
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs", "docs/**"]

#: The sidebar. A page that is not here fails the build, and so does a name that has no page.
navigation = {
    "Using Kitchen": [
        "docs/install",
        "docs/ops",
        "docs/quantization",
        "docs/float-formats",
        "docs/serving",
        "docs/dispatch",
        "docs/tuning",
        "docs/cli",
    ],
    "Models": ["docs/patching", "docs/families", "docs/diffusion", "docs/comfyui"],
    "The same bits": ["docs/numerics", "docs/verify", "docs/gradients", "docs/distributed"],
    "Speed": ["docs/performance", "docs/performance-quantized"],
    "Backends": [
        "docs/reference/capabilities",
        "docs/cpu",
        "docs/cuda",
        "docs/ascend",
        "docs/ascend-operators",
        "docs/uc",
        "docs/uc-triton",
    ],
    "Extending": [
        "docs/backends",
        "docs/plugin-api",
        "docs/testing",
        "docs/layout",
        "CONTRIBUTING",
    ],
    "API reference": ["docs/reference/kitchen*", "docs/reference/results"],
}

myst_heading_anchors = 6
smartquotes = False  # It would change the strings and options that a docstring quotes.

# Docstrings mark code as Markdown does.
default_role = "code"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False
