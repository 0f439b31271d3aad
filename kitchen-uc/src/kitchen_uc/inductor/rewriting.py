"""Changes to a traced graph that keep its values, and make Inductor's code for it faster."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._inductor import test_operators  # noqa: F401  It defines `realize`.
from torch.fx import GraphModule, Node

from kitchen_uc.inductor.forms import AS_BYTES, Layout

_aten = torch.ops.aten
_ROOTS = (_aten.rsqrt.default, _aten.sqrt.default)


def return_joined(module: GraphModule, results: dict[int, Layout]) -> list[int]:
    """Return each result that is a concatenation. C++ would build it first, and then copy it.

    `results` has the layout of each by its place among the inputs. What is returned has the axes in
    the order of memory, so its storage can become the result's. Return the places.
    """
    graph = module.graph
    inputs, returned = graph.find_nodes(op="placeholder"), {}
    for write in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        target, value = write.args[:2]
        layout = results.get(inputs.index(target)) if target in inputs else None
        is_joined = value.target is _aten.cat.default and len(value.users) == 1
        if layout is None or not is_joined or not layout.is_dense:
            continue
        parts, axis = value.args[0], [*value.args, 0][1]
        order = layout.order
        if any(part.meta["val"].ndim != len(order) for part in parts):  # cat skips a shape [0].
            continue
        with graph.inserting_before(value):
            parts = [graph.call_function(_aten.permute.default, (part, order)) for part in parts]
            joined = graph.call_function(_aten.cat.default, (parts, order.index(axis % len(order))))
            returned[inputs.index(target)] = graph.call_function(
                _aten.contiguous.default, (joined,)
            )
        graph.erase_node(write)
        graph.erase_node(value)
    graph.output_node().args = (tuple(returned.values()),)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return list(returned)


def skip_double_views(module: GraphModule) -> None:
    """Of two views as another dtype, keep the second. Inductor may not know the one between."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_aten.view.dtype):
        source = node.args[0]
        if source.target is _aten.view.dtype and source.args[1] in AS_BYTES:
            node.update_arg(0, source.args[0])
            if not source.users:
                graph.erase_node(source)
    module.recompile()


def _is_broadcast(node: Node) -> bool:
    def long_axes(node: Node) -> int:
        shape: Sequence[object] = getattr(node.meta.get("val"), "shape", ())
        return sum(not isinstance(size, int) or size > 1 for size in shape)

    return any(long_axes(user) > long_axes(node) for user in node.users)


def store_roots(module: GraphModule) -> None:
    """Store a root that is broadcast, as a norm's is. C++ would take it again for each element."""
    graph = module.graph
    for node in [n for n in graph.nodes if n.target in _ROOTS and _is_broadcast(n)]:
        with graph.inserting_after(node):
            stored = graph.call_function(torch.ops._inductor_test.realize.default)
        node.replace_all_uses_with(stored)
        stored.args = (node,)
    module.recompile()


def skip_needless_roundings(module: GraphModule) -> None:
    """To keep roundings, Inductor rounds each 16-bit operand again. An input has no need of it."""
    widening = torch.ops.prims.convert_element_type.default
    for node in module.graph.find_nodes(op="call_function", target=widening):
        source = node.args[0]
        while getattr(source.target, "is_view", False):
            source = source.args[0]
        if node.args[1] == torch.float32 and source.op == "placeholder":
            node.meta.pop("low_precision_pointwise_barrier", None)
