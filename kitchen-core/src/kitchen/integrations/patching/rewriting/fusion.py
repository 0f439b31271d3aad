"""Changes a function's tree, so that a norm waits for the modulation or the RoPE that follows it.

    q = attn.norm_q(q)              q = defer(attn.norm_q, q)
    k = attn.norm_k(k)              k = defer(attn.norm_k, k)
    if tables is not None:          if tables is not None:
        q = rope(q, tables)             q, k = rotate(rope, (q, k), tables)
        k = rope(k, tables)
                                    q, k = settle(q), settle(k)
    out = attend(q, k, v)           out = attend(q, k, v)

A norm waits only across lines that do no more than compute values. Before any other line, and
before any other use of its variable, it is settled. So code that is not understood runs unfused.
"""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from types import FunctionType
from typing import Any

import torch

from kitchen.integrations.patching.recogniser import Function
from kitchen.integrations.patching.rewriting import deferred, modulation, rotation, syntax
from kitchen.integrations.patching.rewriting.source import Source, nested_code
from kitchen.integrations.patching.rewriting.syntax import call, load

_ROPE_NAME = re.compile("rotary|(?<![a-z])rope")
_STEPS: dict[str, Function] = {
    "_kitchen_defer": deferred.defer,
    "_kitchen_settle": deferred.settle,
    "_kitchen_unflatten": deferred.unflatten,
    "_kitchen_join": deferred.join,
    "_kitchen_modulate": modulation.modulate,
}

#: Returns the forms in which a call is confirmed, which may be none.
Judge = Callable[[rotation.Call], tuple[rotation.Form, ...]]


class Fusion:
    """Making one changes `source.tree`.

    Args:
        source: The function.
        owner: The position of its parameter that is the module.
        norms: The names of that module's children that are norms.
        judge: Without one, RoPE is left.

    Attributes:
        names: What the changed function needs besides its own names.
        modulated: The norms that may reach a modulation.
        rotated: For each call of RoPE, the norms that may reach it.
        unjudged: What is called as RoPE, to go by its name, but could not be put to the judge.
    """

    def __init__(
        self, source: Source, owner: int, norms: Collection[str], judge: Judge | None = None
    ) -> None:
        self.names = dict(_STEPS)
        self.modulated: set[str] = set()
        self.rotated: list[frozenset[str]] = []
        self.unjudged: set[str] = set()
        tree, code = source.tree, source.code
        self._source, self._norms, self._judge = source, norms, judge
        self._owner = code.co_varnames[owner] if owner < code.co_argcount else None
        # The module and its processor may have a child or a method of any name.
        self._objects = {*code.co_varnames[: min(owner + 1, code.co_argcount)], *code.co_freevars}
        self._objects |= {name for name in code.co_names if self._is_foreign(name)} - {
            *code.co_varnames
        }
        self._factors = syntax.factors(tree)
        self._rotators: dict[ast.Call, str | None] = {}
        self._last_loads = syntax.last_loads(tree)
        # Only these variables are seen by no other scope, and are never unbound again.
        self._private = set(code.co_varnames) - {*code.co_cellvars, *syntax.deletions(tree)}
        if {"eval", "exec"}.intersection(code.co_names):
            self._private.clear()
        # At the line that is being read: the variables that may hold a waiting norm, those that
        # are certainly bound, and the uses of the former that take such a value.
        self._waiting: dict[str, frozenset[str]] = {}
        self._bound = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        self._taken: set[ast.expr] = set()
        self._loops = 0
        tree.body = self._block(tree.body)

    # Statements

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        rest = list(statements)
        while rest:
            statement = rest.pop(0)
            if rest and (pair := self._paired(statement, rest[0])):
                rest.pop(0)
                result += [*self._reading(pair, pair.value), pair]
            elif isinstance(statement, ast.If):
                result += self._branching(statement)
            elif isinstance(statement, ast.For | ast.While | ast.With):
                result += self._enclosing(statement)
            else:
                result += self._simple(statement)
        return result

    def _simple(self, statement: ast.stmt) -> list[ast.stmt]:
        settled = [] if self._is_quiet_line(statement) else self._settled(self._waiting, statement)
        norms: frozenset[str] = frozenset()
        match statement:
            # Two variables for one waiting norm would be settled to two tensors.
            case ast.Assign([ast.Name(name)], value) if name in self._private and syntax.viewed(
                value
            ) in (None, name):
                statement.value, norms = self._deferrable(value)
            case ast.Assign() | ast.AugAssign() | ast.Return() | ast.Expr() if statement.value:
                statement.value = self._expression(statement.value)
        settled += self._reading(statement, statement)
        if norms:
            self._waiting[name] = norms
        return [*settled, statement]

    def _reading(self, statement: ast.stmt, read: ast.AST) -> list[ast.stmt]:
        """Settle what a changed line still reads as a tensor, and note what it assigns."""
        names = [name.id for name in syntax.loads(read) if name not in self._taken]
        settled = self._settled(names, statement)
        if isinstance(statement, ast.Assign):
            for name in syntax.stores(*statement.targets):
                self._waiting.pop(name, None)
                self._bound.add(name)
        return settled

    def _branching(self, statement: ast.If) -> list[ast.stmt]:
        settled = [] if self._is_quiet(statement.test) else self._settled(self._waiting, statement)
        settled += self._reading(statement, statement.test)
        before, ends = (self._waiting, self._bound), []
        for branch in (statement.body, statement.orelse):
            self._waiting, self._bound = dict(before[0]), set(before[1])
            branch[:] = self._block(branch)
            ends.append((branch, self._waiting, self._bound))
        self._bound, merged = ends[0][2] & ends[1][2], dict[str, frozenset[str]]()
        for branch, self._waiting, _ in ends:
            # Settling a variable later would fail where the other branch has not bound it.
            branch += self._settled(self._waiting.keys() - self._bound, statement, after=True)
            for name, norms in self._waiting.items():
                merged[name] = merged.get(name, norms) | norms
        self._waiting = merged
        return [*settled, statement]

    def _enclosing(self, statement: ast.For | ast.While | ast.With) -> list[ast.stmt]:
        """No norm waits across the edge of a loop, or of a block that may change a mode."""
        settled, bound = self._settled(self._waiting, statement), set(self._bound)
        is_loop = not isinstance(statement, ast.With)
        self._loops += is_loop
        statement.body = self._block(statement.body)
        statement.body += self._settled(self._waiting, statement, after=True)
        self._loops -= is_loop
        self._bound = bound
        return [*settled, statement]

    def _settled(self, names: Iterable[str], at: ast.stmt, after: bool = False) -> list[ast.stmt]:
        """Return the lines that settle those of these variables that wait and are read again."""
        line = (at.end_lineno or 0) + 1 if after else at.lineno
        lines: list[ast.stmt] = []
        for name in sorted(self._waiting.keys() & set(names)):
            del self._waiting[name]
            if self._loops or self._last_loads.get(name, 0) >= line:
                value = call("_kitchen_settle", load(name))
                lines.append(
                    ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)
                )
        return lines

    def _paired(self, first: ast.stmt, second: ast.stmt) -> ast.Assign | None:
        """Return one line for two that rotate q and k alike."""
        match first, second:
            case (
                ast.Assign([ast.Name() as q], ast.Call(_, [ast.Name() as q_in, *_]) as one),
                ast.Assign([ast.Name() as k], ast.Call(_, [ast.Name() as k_in, *_]) as other),
            ) if self._rotator(one) and self._is_quiet(one):
                spelled = [
                    [ast.dump(part) for part in (each.func, *each.args[1:], *each.keywords)]
                    for each in (one, other)
                ]
                if spelled[0] == spelled[1] and q.id not in [n.id for n in syntax.loads(other)]:
                    pair = ast.Assign(
                        [ast.Tuple([q, k], ast.Store())], self._rotation(one, q_in, k_in)
                    )
                    return ast.copy_location(pair, first)
        return None

    def _is_quiet_line(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets, value):
                names = [e for t in targets for e in (t.elts if isinstance(t, ast.Tuple) else [t])]
                return all(isinstance(name, ast.Name) for name in names) and self._is_quiet(value)
            case ast.Return(ast.expr() as value):
                return self._is_quiet(value)
            case ast.FunctionDef(
                decorator_list=[], args=ast.arguments(defaults=[], kw_defaults=[])
            ):
                return True
        return False

    # Expressions

    def _is_quiet(self, node: ast.expr) -> bool:
        return syntax.is_quiet(
            node, self._objects, lambda part: self._norm(part) or self._rotator(part)
        )

    def _is_foreign(self, name: str) -> bool:
        """Is this a global other than PyTorch?"""
        return self._source.globals.get(name, torch) is not torch

    def _norm(self, node: ast.expr) -> str | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [x], []):
                if owner == self._owner and name in self._norms and not isinstance(x, ast.Starred):
                    return name
        return None

    def _may_wait(self, node: ast.expr) -> bool:
        return bool(self._norm(node)) or (isinstance(node, ast.Name) and node.id in self._waiting)

    def _deferrable(self, node: Any) -> tuple[ast.expr, frozenset[str]]:
        """Change an expression whose value may be a waiting norm. Also say which norms."""
        if name := self._norm(node):
            match node.args[0]:
                case ast.Call(ast.Attribute(x, "float"), [], []):
                    widened = True
                case x:
                    widened = False
            changed = call("_kitchen_defer", node.func, self._expression(x), ast.Constant(widened))
            return ast.copy_location(changed, node), frozenset({name})
        match node:
            case ast.Name(name) if name in self._waiting:
                self._taken.add(node)
                return node, self._waiting[name]
            case ast.Call(ast.Attribute(x, "unflatten"), [axis, sizes], []) if (
                self._may_wait(x) and self._is_quiet(node) and not isinstance(axis, ast.Starred)
            ):
                x, norms = self._deferrable(x)
                return ast.copy_location(call("_kitchen_unflatten", x, axis, sizes), node), norms
            case ast.Call(
                ast.Attribute(ast.Name(library), "cat"), [ast.List(xs) | ast.Tuple(xs), *rest]
            ) if (
                self._source.globals.get(library) is torch
                and xs
                and all(map(self._may_wait, xs))
                and self._is_quiet(node)
            ):
                match [*rest, *node.keywords]:
                    case [ast.Constant(int()) as axis] | [
                        ast.keyword("dim", ast.Constant(int()) as axis)
                    ]:
                        parts, found = zip(*map(self._deferrable, xs), strict=True)
                        changed = call("_kitchen_join", ast.Tuple(list(parts), ast.Load()), axis)
                        return ast.copy_location(changed, node), frozenset().union(*found)
        return self._expression(node), frozenset()

    def _expression(self, node: ast.expr) -> ast.expr:
        """Change an expression whose value must be what it was."""
        match node:
            case (
                ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp()
            ):
                return node
            case ast.Call(_, [x, *_]) if self._rotator(node):
                return ast.Subscript(self._rotation(node, x), ast.Constant(0), ast.Load())
            case ast.Call(
                ast.Attribute(value, "type_as") as method, [ast.Name(like)], []
            ) | ast.Call(
                ast.Attribute(value, "to") as method, [ast.Attribute(ast.Name(like), "dtype")], []
            ) if fused := self._modulation(value, ast.Attribute(load(like), "dtype", ast.Load())):
                method.value = fused
                return node
        if fused := self._modulation(node, ast.Constant(None)):
            return fused
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.expr):
                setattr(node, field, self._expression(value))
            elif isinstance(value, list):
                for index, item in enumerate(value):
                    if isinstance(item, ast.keyword):
                        item.value = self._expression(item.value)
                    elif isinstance(item, ast.expr):
                        value[index] = self._expression(item)
        return node

    def _modulation(self, node: ast.expr, cast: ast.expr) -> ast.expr | None:
        shifted = [(product, [shift]) for product, shift in syntax.operands(node, ast.Add)]
        for product, shifts in [*shifted, (node, [])]:
            for normed, factor in syntax.operands(product, ast.Mult):
                terms = syntax.one_plus(factor)
                # The op adds 1 to its scale, which would cost a small factor its digits.
                if isinstance(factor, ast.Name) and factor.id in self._factors:
                    terms = (ast.Constant(None), factor)
                if (
                    terms
                    and self._may_wait(normed)
                    and all(map(self._is_quiet, (product, *shifts)))
                ):
                    normed, norms = self._deferrable(normed)
                    self.modulated |= norms
                    shift = ast.Tuple(shifts, ast.Load())
                    return ast.copy_location(
                        call("_kitchen_modulate", normed, *terms, shift, cast), node
                    )
        return None

    def _rotation(self, node: ast.Call, *inputs: ast.expr) -> ast.Call:
        changed, norms = zip(*map(self._deferrable, inputs), strict=True)
        self.rotated.append(frozenset().union(*norms))
        arguments = [node.func, ast.Tuple(list(changed), ast.Load()), *node.args[1:]]
        result = ast.Call(load(self._rotator(node) or ""), arguments, node.keywords)
        return ast.copy_location(result, node)

    def _rotator(self, node: ast.Call) -> str | None:
        """Return the name that stands for this call, if it is a confirmed one of RoPE."""
        if node not in self._rotators:
            self._rotators[node] = None
            if not self._judge or not _ROPE_NAME.search(syntax.last_name(node.func)):
                return None
            if not (found := self._rope_call(node)):
                self.unjudged.add(syntax.last_name(node.func))
            elif forms := self._judge(found):
                name = self._rotators[node] = f"_kitchen_rotate_{len(self.names)}"
                self.names[name] = rotation.rotator(found, forms)
        return self._rotators[node]

    def _rope_call(self, node: ast.Call) -> rotation.Call | None:
        match node:
            case ast.Call(ast.Name(name), [x, *args], keywords):
                function = self._function(name)
                is_plain = not isinstance(x, ast.Starred) and all(each.arg for each in keywords)
                given = [*((None, each) for each in args), *((k.arg, k.value) for k in keywords)]
                if (
                    function
                    and is_plain
                    and all(syntax.is_quiet(value, self._objects) for _, value in given)
                ):
                    arguments = tuple((key, _argument(value)) for key, value in given)
                    is_global = function is self._source.globals.get(name)
                    return rotation.Call(function, arguments, is_global)
        return None

    def _function(self, name: str) -> Function | None:
        """Return a global function, or a nested one that depends on nothing but its arguments."""
        code, tree, scope = self._source.code, self._source.tree, self._source.globals
        if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return scope[name] if inspect.isfunction(scope.get(name)) else None
        nested = nested_code(code, name)
        if len(nested) != 1 or nested[0].co_freevars or name in syntax.bound_otherwise(tree):
            return None
        found = (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name)
        return FunctionType(nested[0], scope) if all(map(self._is_quiet_line, found)) else None


def _argument(node: ast.expr) -> object:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
    return rotation.STARRED if isinstance(node, ast.Starred) else rotation.OPERAND
