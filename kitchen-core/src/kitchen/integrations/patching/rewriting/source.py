"""Finds the syntax tree of a function, and compiles a changed one in its place."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from kitchen.integrations.patching.overlay import recoded
from kitchen.integrations.patching.recogniser import Function, UnconfirmedError


class Source:
    """A function, looked at through its decorators. `tree` is ours to change."""

    def __init__(self, function: Function) -> None:
        inner = inspect.unwrap(function)
        if not inspect.isfunction(inner):
            raise UnconfirmedError(f"{function!r} is not a plain function")
        self._function = function
        self.code, self.globals = inner.__code__, inner.__globals__
        text = "".join(linecache.getlines(self.code.co_filename, self.globals))
        self._preamble, definitions = _parsed(text)
        tree = definitions.get((self.code.co_name, self.code.co_firstlineno))
        if tree is None:
            raise UnconfirmedError(f"the source of {self.code.co_qualname} cannot be found")
        self.tree = copy.deepcopy(tree)
        if meaning(self._compiled()) != meaning(self.code):
            raise UnconfirmedError(f"{self.code.co_qualname} is not what its source file says")

    def redirect(self, is_meant: Callable[[ast.expr], bool], name: str) -> bool:
        """Turn `callee(...)` into `name(callee, ...)` for these callees. Say if there was one."""
        calls = [n for n in ast.walk(self.tree) if isinstance(n, ast.Call) and is_meant(n.func)]
        for call in calls:
            call.func, call.args = ast.Name(name, ast.Load()), [call.func, *call.args]
        return bool(calls)

    def function(self, names: Mapping[str, Any]) -> Function:
        """Return the function as `tree` now has it, in which `names` have these values."""
        if any(map(_lists_variables, ast.walk(self.tree))):
            raise UnconfirmedError(f"{self.code.co_qualname} lists its own variables")
        return recoded(self._function, self._compiled(names), names)

    def _compiled(self, names: Iterable[str] = ()) -> CodeType:
        """Compile it in scopes that give it the same free variables and private names as before."""
        scopes = self.code.co_qualname.split(".")
        owner = scopes[-2] if len(scopes) > 1 and scopes[-2].isidentifier() else ""
        free = ", ".join(name for name in (*self.code.co_freevars, *names) if name != "__class__")
        module: Any = ast.parse(f"def outer({free}):\n class ___{owner}: pass")
        module.body[0].body[0].body = [self.tree]
        ast.fix_missing_locations(module)
        module.body[:0] = self._preamble
        code = compile(module, self.code.co_filename, "exec", dont_inherit=True)
        for name in ("outer", f"___{owner}", self.code.co_name):
            code = nested_code(code, name)[-1]
        return code.replace(co_qualname=self.code.co_qualname)


def nested_code(code: CodeType, name: str) -> list[CodeType]:
    """Return the code of what is defined under this name, directly within `code`."""
    return [each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name]


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> tuple[list[ast.stmt], dict[tuple[str, int], ast.FunctionDef]]:
    """Return a file's top-level statements, whose imports bear on bytecode, and its functions."""
    try:
        module = ast.parse(text)
    except SyntaxError:  # The file has changed since it was imported.
        return [], {}
    definitions = {
        (node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno): node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef)
    }
    preamble = [n for n in module.body if not isinstance(n, ast.FunctionDef | ast.ClassDef)]
    return preamble, definitions


def _lists_variables(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("locals" | "vars"), []):
            return True
    return False


def meaning(code: CodeType) -> tuple[object, ...]:
    """Return what the code does, whatever its place in a file."""
    constants = [meaning(c) if isinstance(c, CodeType) else (type(c), c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants
