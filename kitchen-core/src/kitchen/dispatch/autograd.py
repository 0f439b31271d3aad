"""An op's backward pass, as the spec declares it and as autograd runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kitchen.dispatch import modes, refusal
from kitchen.dispatch.meta import TensorMeta

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op


class Saved:
    """What a forward call left for its backward pass.

    Each scalar argument and each saved tensor is an attribute under its own name.
    """

    _wanted: frozenset[str]
    _metas: dict[str, TensorMeta]

    def wants(self, name: str) -> bool:
        """Is the gradient of this argument needed?"""
        return name in self._wanted

    def meta(self, name: str) -> TensorMeta:
        """Describe an argument that the backward pass names in `describes`."""
        return self._metas[name]

    def without(self, *names: str) -> Saved:
        """Return a copy that does not want the gradients of these arguments.

        :meta private:
        """
        narrowed = Saved()
        narrowed.__dict__ = vars(self) | {"_wanted": self._wanted.difference(names)}
        return narrowed

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"`{name}` was not saved: name a tensor in the `saves` of `Backward`")


#: By the name of the argument.
Gradients = dict[str, Tensor | None]
Formula = Callable[..., Mapping[str, Tensor | None]]


class Backward(NamedTuple):
    """The backward pass of an op.

    Attributes:
        formula: Takes a `Saved` and the gradient of each result, and returns gradients by the
            name of the argument. Of several results, an unused one has the gradient None. It
            does its work by calling other ops, so that the work is dispatched too.
        saves: The tensors to keep: arguments by name, and results by their names in `results`.
            It may be a function of the set of arguments whose gradients are wanted.
        results: Names for the results, if one is saved.
        describes: The arguments whose metadata is needed, without keeping their memory.
    """

    formula: Formula
    saves: tuple[str, ...] | Callable[[frozenset[str]], tuple[str, ...]] = ()
    results: tuple[str, ...] = ()
    describes: tuple[str, ...] = ()


class Variant(NamedTuple):
    """Another way to an op's results and gradients, such as one that several ranks share.

    Attributes:
        forward: Returns the results. Gradients are off while it runs.
        formula: As in `Backward`. It gets what the op itself saves.
        columns_across: The process group that shares out the rows of the op's weight.
    """

    forward: Callable[[], Any]
    formula: Formula
    columns_across: Any = None


class Recorded(NamedTuple):
    """A call as autograd records it. The thread's diverter may return another formula for it.

    That one is called even if no result has a gradient.
    """

    op: Op
    arguments: Mapping[str, Any]
    node: Any
    formula: Formula
    columns_across: Any


class _Recipe(NamedTuple):
    """What depends only on which gradients are wanted."""

    wanted: frozenset[str]
    saves: tuple[str, ...]
    places: tuple[int, ...]  # Of each saved tensor, among the arguments and then the results.
    returns: tuple[str | None, ...]  # For each input of the node, the name of a wanted gradient.


def _check_gradients(op: Op, gradients: object) -> None:
    """A gradient under a mistaken name would read as zero."""
    names = op.signature.names[: op.signature.tensor_count]
    if not isinstance(gradients, Mapping):
        came = f"a {type(gradients).__name__}"
    elif unknown := [name for name in gradients if name not in names]:
        came = f"the keys {unknown}"
    else:
        return
    raise TypeError(
        f"the backward formula of {op.name} gave {came}, but must give a dict with keys among"
        f" {list(names)}"
    )


def _node_functions(op: Op) -> tuple[Callable[..., None], Callable[..., Any]]:
    """Return `keep(ctx, arguments, mode, output)` and `backward(ctx, *grads)` for an op."""
    names, count, rule = op.signature.names, op.signature.tensor_count, op.backward
    returns_tuple = op.signature.returns_tuple
    recipes: dict[tuple[bool, ...], _Recipe] = {}

    if rule is None:
        return refusal.node_functions(op.name)

    def make_recipe(needs: tuple[bool, ...]) -> _Recipe:
        wanted = frozenset(name for name, needed in zip(names, needs, strict=False) if needed)
        saves = rule.saves(wanted) if callable(rule.saves) else rule.saves
        places = tuple(map((names + rule.results).index, saves))
        returns = tuple(names[i] if needed else None for i, needed in enumerate(needs))
        return recipes.setdefault(needs, _Recipe(wanted, saves, places, returns))

    def keep(
        ctx: Any, arguments: tuple[Any, ...], mode: str, output: Any, variant: Variant | None = None
    ) -> None:
        recipe = recipes.get(ctx.needs_input_grad) or make_recipe(ctx.needs_input_grad)
        values = arguments + (output if returns_tuple else (output,))
        ctx.save_for_backward(*[values[place] for place in recipe.places])
        ctx.set_materialize_grads(False)
        attributes = dict(zip(names[count:], arguments[count:], strict=True), _wanted=recipe.wanted)
        if rule.describes:
            described = {name: arguments[names.index(name)] for name in rule.describes}
            attributes["_metas"] = {name: describe(value) for name, value in described.items()}
        formula, diverted = (variant or rule).formula, None
        if modes.state.diverter:
            named = dict(zip(names, arguments, strict=True))
            across = variant and variant.columns_across
            diverted = modes.state.diverter(Recorded(op, named, ctx, formula, across))
        # A `use` block that was narrowed to this op also binds whatever its backward pass calls.
        mode = f"{mode}backward={op.name};" if " ops=" in mode else mode
        ctx.kept = (recipe, attributes, mode, diverted or formula, bool(diverted))

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, attributes, mode, formula, is_diverted = ctx.kept
        for grad in grads:
            if grad is not None:
                break
        else:
            if not is_diverted:
                return (None,) * len(recipe.returns)
        saved = Saved()
        saved.__dict__ = dict(zip(recipe.saves, ctx.saved_tensors), **attributes)  # noqa: B905
        if mode:
            with modes.Block(mode):
                gradients = formula(saved, *grads)
        else:
            gradients = formula(saved, *grads)
        if type(gradients) is not dict or not recipe.wanted.issubset(gradients):
            _check_gradients(op, gradients)
        return tuple(map(gradients.get, recipe.returns))

    return keep, backward


def will_differentiate(*arguments: object) -> bool:
    """Will autograd record a call on these? Then its op may return what backward needs."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


def describe(tensor: Tensor | None) -> TensorMeta | None:
    """Return the metadata of a tensor that may be fake, and so has no address."""
    if tensor is None:
        return None
    return TensorMeta(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


class Nodes:
    """The ways in which autograd records an op. Each takes the op's arguments.

    `eager` is for plain tensors that no tracer watches, and takes a third of the time. `traced`
    serves the torch.library op, and also takes the mode and a function that runs the op.
    """

    def __init__(self, op: Op) -> None:
        keep, backward = _node_functions(op)

        def eager(ctx: Any, *arguments: Any) -> Any:
            output = op.call(*arguments)  # Gradients are off here, so this goes to the plan.
            keep(ctx, arguments, modes.state.mode, output)
            return output

        def traced(ctx: Any, *inputs: Any) -> Any:
            output = inputs[-1]()
            keep(ctx, inputs[:-2], inputs[-2], output)
            return output

        def varied(ctx: Any, *inputs: Any) -> Any:
            output = inputs[-1].forward()
            keep(ctx, inputs[:-1], modes.state.mode, output, inputs[-1])
            return output

        def function(forward: Callable[..., Any]) -> Callable[..., Any]:
            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            defined: Any = type(f"kitchen_{op.name}", (torch.autograd.Function,), methods)
            # Function.apply only adds the handling of functorch, which callers have ruled out.
            apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, defined)
            return apply

        self.eager = function(eager)
        self.traced = function(traced)
        self._varied = function(varied)

    def varied(self, arguments: tuple[Any, ...], variant: Variant) -> Any:
        """Run a variant of the op, and record it if a gradient will be needed."""
        if will_differentiate(*arguments):
            return self._varied(*arguments, variant)
        return variant.forward()
