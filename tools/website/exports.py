"""The directive `exports`: the reference of every name in a module's `__all__`.

`automodule` would pass over a constant that the module imports, or that has no comment.
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from enum import Enum

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.typing import ExtensionMetadata
from torch.nn import Module

from kitchen.dispatch.predicates import ANYTHING


def _entries(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    yield f".. automodule:: {module_name}"
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            # The methods of a module are torch's to describe.
            skipped = "\n   :exclude-members: forward, extra_repr, reset_parameters"
            options = skipped if issubclass(value, Module) else "\n   :undoc-members:"
            yield f".. autoclass:: {name}\n   :members:{options}"
        elif inspect.isroutine(value):
            yield f".. autofunction:: {name}"
        elif not inspect.ismodule(value):  # A module has a page of its own.
            yield _constant(name, value)


def _constant(name: str, value: object) -> str:
    if isinstance(value, int | str):
        shown = f"{type(value).__name__}.{value.name}" if isinstance(value, Enum) else repr(value)
        return f".. py:data:: {name}\n   :value: {shown}"
    kind = type(value)
    if kind.__name__.startswith("_"):  # Its class is there for this one object.
        return f".. py:data:: {name}\n\n   {(inspect.getdoc(kind) or '').splitlines()[0]}"
    return f".. py:data:: {name}\n   :type: {kind.__name__}"


class Exports(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        return self.parse_text_to_nodes("\n\n".join(_entries(self.arguments[0])))


def _mark_code(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """As in Markdown, an indented block after a paragraph is code, such as a formula."""
    text = re.sub(r"(?m)^(\S.*\n\n)(?= {4}\S)", r"\1.. code-block:: text\n\n", "\n".join(lines))
    lines[:] = text.split("\n")


def _split_attributes(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Of `mean, spread: ...` among the attributes, Sphinx would take one name for a type."""

    def each(entry: re.Match[str]) -> str:
        return "".join(f"    {name}:{entry[2]}" for name in entry[1].split(", "))

    before, heading, after = "\n".join([*lines, ""]).partition("Attributes:\n")
    after = re.sub(r"(?m)^ {4}(\w+(?:, \w+)+):(.*\n(?: {8}.*\n)*)", each, after)
    lines[:] = (before + heading + after).splitlines()


def _skip_fields(
    app: Sphinx, kind: str, name: str, value: object, skip: bool, options: object
) -> bool | None:
    """A class's signature and text give its fields. Alone, each is "Alias for field number 0"."""
    # A field's default may be a function or a member of an enum, but has another name.
    own_name = value.name if isinstance(value, Enum) else getattr(value, "__name__", None)
    return None if own_name == name or isinstance(value, property) else True


def _hide_opaque_defaults(
    app: Sphinx,
    kind: str,
    name: str,
    value: object,
    options: object,
    signature: str | None,
    result: str | None,
) -> tuple[str | None, str | None]:
    """A dataclass shows defaults such as `<factory>`, and Sphinx then gives up on the signature."""
    if signature is not None:
        signature = re.sub(r"<([\w.]+): \d+>", r"\1", signature)  # A member of an enum.
        signature = re.sub(r"<(?:[^<>]|<\w+>)*>", "...", signature)
        signature = signature.replace(f"= {ANYTHING!r}", "= ...")
    return signature, result


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("exports", Exports)
    # Before napoleon, whose own directives have indented blocks too.
    app.connect("autodoc-process-docstring", _mark_code, priority=400)
    app.connect("autodoc-process-docstring", _split_attributes, priority=400)
    app.connect("autodoc-skip-member", _skip_fields)
    app.connect("autodoc-process-signature", _hide_opaque_defaults)
    return {"parallel_read_safe": True}
