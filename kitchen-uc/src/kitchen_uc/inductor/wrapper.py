"""Cuts the Python module that Inductor writes down to what its function `call` needs.

The whole module imports Inductor, which takes seconds, and compiles its C++ when it is loaded.
"""

from __future__ import annotations

import ast


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return set()


def _read(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _calls(statement: ast.stmt, function: str) -> bool:
    value = getattr(statement, "value", None)
    return isinstance(value, ast.Call) and ast.unparse(value.func) == function


def reduced(source: str) -> tuple[str, list[str]]:
    """Return the smaller module, and the names of the C++ kernels that it must be given."""
    statements = ast.parse(source).body
    kernels = [s for s in statements if _calls(s, "async_compile.cpp_pybinding")]
    needed, kept = {"call"}, set()
    while due := [s for s in statements if s not in kept and _bound(s) & needed]:
        kept.update(due)
        needed.update(*(_read(s) for s in due if s not in kernels))
    if "async_compile" in needed:  # Triton's kernels may be compiled in the background.
        kept.update(s for s in statements if _calls(s, "async_compile.wait"))
    body = [s for s in statements if s in kept and s not in kernels]
    names = [name for s in kernels if s in kept for name in _bound(s)]
    return ast.unparse(ast.Module(body, [])), names
