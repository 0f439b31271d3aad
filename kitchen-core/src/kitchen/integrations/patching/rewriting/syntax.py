"""Says what an expression is, from its syntax alone."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator

from kitchen.integrations.patching.probe import SIZES

# Tensor methods and functions of torch that write to nothing.
_PURE = frozenset(
    """
    cat chunk split unbind view reshape flatten unflatten squeeze unsqueeze expand transpose permute
    contiguous float to type_as size dim
    """.split()  # noqa: SIM905
)
# Those that mean the same on any object. A module's child may well be called `expand`.
_CONVERSIONS = frozenset({"to", "float", "type_as"})
_PLAIN = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List),
    *(ast.Starred, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(load(name), list(arguments), [])


def loads(*nodes: ast.AST) -> list[ast.Name]:
    return [name for name in _names(*nodes) if isinstance(name.ctx, ast.Load)]


def stores(*nodes: ast.AST) -> list[str]:
    return [name.id for name in _names(*nodes) if isinstance(name.ctx, ast.Store)]


def bound_otherwise(function: ast.FunctionDef) -> set[str]:
    """Return the names that get a value in another way than by a `def`."""
    names = set(stores(function))
    for node in ast.walk(function):
        match node:
            case ast.arg(name) | ast.ClassDef(name) | ast.MatchAs(_, str(name)):
                names.add(name)
            case ast.alias(name, alias):
                names.add(alias or name)
    return names


def deletions(node: ast.AST) -> list[str]:
    return [name.id for name in _names(node) if isinstance(name.ctx, ast.Del)]


def last_loads(function: ast.FunctionDef) -> dict[str, int]:
    """Return the last line that reads each variable."""
    updated = [node.target for node in ast.walk(function) if isinstance(node, ast.AugAssign)]
    names = sorted([*loads(function), *_names(*updated)], key=lambda name: name.lineno)
    return {name.id: name.lineno for name in names}


def viewed(node: ast.expr) -> str | None:
    """Return the variable that the expression is, or of which it is an `unflatten`."""
    match node:
        case ast.Call(ast.Attribute(value, "unflatten")):
            return viewed(value)
        case ast.Name(name):
            return name
    return None


def _names(*nodes: ast.AST) -> Iterator[ast.Name]:
    return (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))


def last_name(node: ast.expr) -> str:
    """Return `c` for `a.b.c` or for `c`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def is_quiet(
    node: ast.expr,
    objects: Collection[str],
    is_pure: Callable[[ast.Call], object] = lambda _: False,
) -> bool:
    """Does it only compute a value?

    `objects` are the names that may stand for something other than tensors. `is_pure` vouches for
    calls that are not known here.
    """
    for part in ast.walk(node):
        if isinstance(part, ast.Call):
            method = part.func.attr if isinstance(part.func, ast.Attribute) else None
            is_known = method in (_CONVERSIONS if _root(part.func) in objects else _PURE)
            if not (is_known or is_pure(part)) or any(k.arg == "out" for k in part.keywords):
                return False
        elif isinstance(part, ast.expr) and not isinstance(part, _PLAIN):
            return False
    return True


def _root(node: ast.expr) -> str:
    """Return `a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def operands(node: ast.expr, operator: type[ast.operator]) -> list[tuple[ast.expr, ast.expr]]:
    """Return the two sides of a sum or a product, in both orders."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, operator):
        return [(node.left, node.right), (node.right, node.left)]
    return []


def one_plus(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """Split `1 + scale` into its terms. An index or `unsqueeze` of the sum moves to the scale."""
    match node:
        case ast.Subscript(value, index) if terms := one_plus(value):
            return terms[0], ast.Subscript(terms[1], index, ast.Load())
        case ast.Call(ast.Attribute(value, "unsqueeze"), axis, []) if terms := one_plus(value):
            return terms[0], ast.Call(ast.Attribute(terms[1], "unsqueeze", ast.Load()), axis, [])
    for one, scale in operands(node, ast.Add):
        if isinstance(one, ast.Constant) and one.value == 1:
            return one, scale
    return None


def factors(function: ast.FunctionDef) -> set[str]:
    """Return the variables to which the function assigns `1 + scale` somewhere."""
    found = set()
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign([target], value):
                pairs = [(target, value)]
            case _:
                continue
        found |= {t.id for t, value in pairs if isinstance(t, ast.Name) and one_plus(value)}
    return found


def branches_on_size(function: ast.FunctionDef) -> bool:
    """May a size, or what is computed from one, decide which way the function goes?"""
    sized = set(SIZES)

    def is_sized(node: ast.AST) -> bool:
        return any(last_name(n) in sized for n in ast.walk(node) if isinstance(n, ast.expr))

    assignments = [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr)
    ]
    for _ in assignments:  # Each round reaches at least one more, in whatever order they come.
        sized.update(stores(*filter(is_sized, assignments)))
    return any(map(is_sized, _conditions(function)))


def _conditions(function: ast.FunctionDef) -> Iterator[ast.AST]:
    for node in ast.walk(function):
        match node:
            case ast.If(_, [ast.Raise()], []):
                pass  # The function is called on each use, so it still raises.
            case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Match(test):
                yield test
            case ast.For(_, values):
                yield values
            case ast.comprehension() | ast.Try() | ast.Call(ast.Name("min" | "max")):
                yield node
            case ast.Assign(_, ast.BoolOp() as choice):
                yield choice
