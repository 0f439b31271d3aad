"""The directive `capabilities`: which kernel serves which op, from the backends' own tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from unittest import mock

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from sphinx.util.rst import escape
from sphinx.util.typing import ExtensionMetadata

import kitchen
from kitchen.backend import Candidate, Op, ops
from kitchen.dispatch import registry

BACKENDS = ("cpu", "cuda", "ascend", "uc", "torch", "reference")

#: For each op, its kernels of one name. There are several where they differ by device.
Column = Mapping[Op, Sequence[Candidate]]


def _columns() -> dict[str, Column]:
    """Return the kernels by their name. No probe runs, so no device or compiler is needed."""
    from kitchen_uc import toolchains

    declared = {plugin.name: plugin.backend for plugin in registry.plugins()}
    columns: dict[str, dict[Op, list[Candidate]]] = defaultdict(dict)
    # uc offers kernels for the devices that the installed Triton reaches, and none reaches all.
    accelerators = tuple(device for device in toolchains.DEVICES if device != "cpu")
    with mock.patch.object(toolchains, "triton_devices", return_value=accelerators):
        for name in BACKENDS:
            if (backend := declared.get(name)) is None:
                raise RuntimeError(f"the table needs the backend {name}; see `kitchen list`")
            for kernel in backend.kernels():
                candidate = Candidate(backend, kernel)
                columns[candidate.name].setdefault(kernel.op, []).append(candidate)
    return columns


def _cell(candidates: Sequence[Candidate]) -> str:
    devices: dict[str, list[str]] = defaultdict(list)
    for candidate in candidates:
        devices[str(candidate.guarantee or "yes")] += candidate.devices or ()
    if len(devices) > 1:
        return ", ".join(f"{word} on {' and '.join(where)}" for word, where in devices.items())
    return next(iter(devices), "")


def _name(op: Op) -> str:
    """Link an op to the first of its public functions."""
    for name in sorted(op.functions, key=lambda name: name != op.name):
        for module in (kitchen, kitchen.quant):
            if name in module.__all__:
                return f":py:func:`{op.name} <{module.__name__}.{name}>`"
    return f"``{op.name}``"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [".. list-table::", "   :header-rows: 1", ""]
    for row in (header, *rows):
        cells = (cell.replace("\n", "\n       ") for cell in row)
        lines.append("   * - " + "\n     - ".join(cells))
    return "\n".join(lines)


def _heading(title: str) -> str:
    return f"{title}\n{'-' * len(title)}"


def _overview(columns: Mapping[str, Column]) -> Iterator[str]:
    # What would stand in every row is said once.
    plain = [n for n, c in columns.items() if all(_cell(c.get(op, ())) == "yes" for op in ops)]
    by_backend: dict[str, list[str]] = defaultdict(list)
    for name in columns:
        if name not in plain:
            by_backend[name.partition(".")[0]].append(name)

    def lines(op: Op, names: Sequence[str]) -> str:
        cells = {name.partition(".")[2]: _cell(columns[name].get(op, ())) for name in names}
        return "\n".join(f"| {k}: {cell}" if k else cell for k, cell in cells.items() if cell)

    yield f"{' and '.join(f'``{name}``' for name in plain)} serve every op, with no guarantee."
    for family in sorted({op.family for op in ops}):
        members = sorted((op for op in ops if op.family == family), key=lambda op: op.name)
        rows = ([_name(op), *(lines(op, n) for n in by_backend.values())] for op in members)
        yield _heading(family)
        yield _table(["op", *by_backend], rows)


def _devices(column: Column) -> str:
    tested: dict[str, bool] = defaultdict(bool)
    for candidates in column.values():
        for candidate in candidates:
            for device in candidate.devices or ("any",):
                tested[device] |= not candidate.kernel.untested
    return ", ".join(device if ran else f"{device} (untested)" for device, ran in tested.items())


def _limits(columns: Mapping[str, Column]) -> Iterator[str]:
    for name, column in columns.items():
        alike: dict[str, list[str]] = defaultdict(list)
        for op, candidates in column.items():
            for limit in dict.fromkeys(c.kernel.accepts.description for c in candidates):
                alike[limit].append(_name(op))
        yield _heading(name)
        yield f"Devices: {_devices(column)}. Ops: {len(column)} of {len(list(ops))}."
        rows = (
            ["All of them" if len(names) == len(column) else ", ".join(names), escape(limit)]
            for limit, names in alike.items()
        )
        yield _table(["ops", "accepts"], rows)


class Capabilities(SphinxDirective):
    """Its argument is `overview` or `limits`."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        blocks = {"overview": _overview, "limits": _limits}[self.arguments[0]](_columns())
        return self.parse_text_to_nodes("\n\n".join(blocks), allow_section_headings=True)


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_directive("capabilities", Capabilities)
    return {"parallel_read_safe": True}
