"""Plans: everything that can be worked out once for all calls with the same metadata."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from kitchen.dispatch import overlap, selection, tracing
from kitchen.dispatch.call import Call
from kitchen.dispatch.kernel import Candidate, DeclinedError
from kitchen.dispatch.meta import TensorMeta

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op

# The cache of each op holds this many plans. When it is full the newest make room: where shapes
# change on every call, plans then die young, before the garbage collector has to look at them.
# Evicting the oldest instead makes such a call cost three times as much.
MAX_PLANS = 256
_NEWEST = 16
# So that old shapes do not keep their places for ever, a cache is emptied after this many misses.
MAX_MISSES = 4096

#: Takes a shape and strides, as plain tuples, and a dtype, and returns an uninitialised tensor.
Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]

#: Takes the tensor arguments of a call, and returns its results.
Runner = Callable[..., Any]

_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_new_tuple = tuple.__new__


class Plan(NamedTuple):
    run: Runner
    call: Call
    candidate: Candidate


def _empty(
    device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# Inductor's allocator skips argument parsing and the dispatcher, and takes half the time.
_empty_cpu: Allocator = getattr(
    torch._C._dynamo.guards, "_empty_strided_cpu", functools.partial(_empty, _CPU)
)


def make_plan(op: Op, key: tuple[Any, ...]) -> Plan:
    """Check, select and prepare, and remember the result.

    The key is the mode, PyTorch's deterministic flag, and then the arguments, with each tensor as
    the fields of a `TensorMeta`.
    """
    split = 2 + op.signature.tensor_count
    tensors = tuple([fields and _new_tuple(TensorMeta, fields) for fields in key[2:split]])
    call = Call(op, tensors, key[split:])
    route, lasting, refusal = selection.route(call, key[0], key[1]), True, None
    while True:
        candidate = route.choose(call)
        if candidate not in route.cleared:
            candidate, lasting = route.admit(call, candidate)
        try:
            plan = _new_tuple(Plan, (bind(call, candidate), call, candidate))
            break
        except DeclinedError as error:
            route = route.declined_by(candidate, str(error))
            refusal = f"Kitchen's kernel {candidate.name!r} cannot serve {op.name}: {error}"
    if refusal is not None:
        warnings.warn(f"{refusal}. {candidate.name!r} serves it.", RuntimeWarning, stacklevel=2)
    if not lasting:
        return plan
    plans = op.plans
    op.misses += 1
    if op.misses >= MAX_MISSES:
        op.misses = 0
        plans.clear()
    elif len(plans) >= MAX_PLANS:
        with contextlib.suppress(KeyError):  # Another thread has emptied it.
            for _ in range(_NEWEST):
                plans.popitem()
    plans[key] = plan
    return plan


def _unwrapped(tensor: Tensor) -> Tensor:
    """Return a plain view of a subclass that left the call to us, and so holds real memory."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def run(op: Op, arguments: Sequence[Any], mode: str) -> Any:
    """Run an op on tensors that hold real memory."""
    count = op.signature.tensor_count
    tensors = [t if type(t) in _PLAIN else _unwrapped(t) for t in arguments[:count]]
    metas = [None if tensor is None else TensorMeta.of(tensor) for tensor in tensors]
    scalars = [tuple(value) if type(value) is list else value for value in arguments[count:]]
    key = (mode, torch.are_deterministic_algorithms_enabled(), *metas, *scalars)
    plan = op.plans.get(key) or make_plan(op, key)
    if tracing.open_traces:
        tracing.record(plan)
    return plan.run(*tensors)


def bind(call: Call, candidate: Candidate, allocate: Allocator | None = None) -> Runner:
    """Return the function that runs one kernel for calls like this one."""
    op = call.op
    if allocate is None:
        allocate = _empty_cpu if call.device == _CPU else functools.partial(_empty, call.device)
    check_writes = overlap.write_check(call) if op.signature.written else None

    results = call.outputs or [call.tensors[index] for index in op.signature.written]
    for meta in results:
        if meta is not None and 0 not in meta.shape:
            break
    else:  # Every result is empty, so no kernel needs to cope with that.
        return _checked(call, _allocating(call, candidate, lambda *tensors: None, allocate))

    prepare = candidate.kernel.prepare
    if prepare is None:
        runner = _returning(call, candidate, allocate)
    else:
        try:
            launch = prepare(call)
        except DeclinedError:
            raise
        except Exception as error:
            _name_kernel(error, call, candidate)
            raise
        runner = _allocating(call, candidate, launch, allocate)
    runner = _checked(call, runner)
    return runner if check_writes is None else _in_place(call, runner, check_writes)


def _allocating(call: Call, candidate: Candidate, launch: Runner, allocate: Allocator) -> Runner:
    """Run a prepared kernel on outputs that we allocate."""
    outputs = call.outputs

    if len(outputs) == 1 and outputs[0] is not None and not call.op.signature.returns_tuple:
        shape, strides, dtype = tuple(outputs[0][0]), outputs[0][1], outputs[0][2]

        def run_one(*tensors: Tensor | None) -> Tensor:
            result = allocate(shape, strides, dtype)
            try:
                launch(*(tensors + (result,)))  # noqa: RUF005 (unpacking builds a list first)
            except Exception as error:
                _name_kernel(error, call, candidate)
                raise
            return result

        return run_one

    layouts = [meta and (tuple(meta[0]), meta[1], meta[2]) for meta in outputs]

    if len(layouts) == 2:  # As many ops have. A loop would show in the time of a tiny call.
        first, second = layouts

        def run_two(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
            results = (first and allocate(*first), second and allocate(*second))
            try:
                launch(*(tensors + results))
            except Exception as error:
                _name_kernel(error, call, candidate)
                raise
            return results

        return run_two

    def run_many(*tensors: Tensor | None) -> tuple[Tensor | None, ...] | None:
        results: tuple[Tensor | None, ...] = ()
        for layout in layouts:
            results += (layout and allocate(*layout),)
        try:
            launch(*tensors, *results)
        except Exception as error:
            _name_kernel(error, call, candidate)
            raise
        return results or None

    return run_many


def _returning(call: Call, candidate: Candidate, allocate: Allocator) -> Runner:
    """Run a kernel that returns its results, and hold them to the spec."""
    function, scalars, outputs = candidate.kernel.function, call.scalars, call.outputs
    returns_tuple = call.op.signature.returns_tuple
    assert function is not None

    def conform(result: Any, meta: TensorMeta | None, taken: list[int]) -> Tensor | None:
        if meta is None:
            return None
        if not isinstance(result, Tensor):
            raise TypeError(f"the result must be a tensor, but is {type(result).__name__}")
        if result.shape != meta.shape or result.dtype != meta.dtype or result.device != meta.device:
            raise RuntimeError(
                f"the result is {TensorMeta.of(result)} on {result.device},"
                f" but must be {meta} on {meta.device}"
            )
        # The schema promises fresh memory, and compiled callers rely on the exact strides.
        storage = result.untyped_storage().data_ptr()
        if storage in taken or result.stride() != meta.strides or result.storage_offset():
            same_layout = all(
                size <= 1 or found == needed
                for size, found, needed in zip(
                    meta.shape, result.stride(), meta.strides, strict=True
                )
            )
            if storage in taken or result.storage_offset() or not same_layout:
                return allocate(tuple(meta.shape), meta.strides, meta.dtype).copy_(result)
            result = result.as_strided(meta.shape, meta.strides)
        taken.append(storage)
        # A view would refuse in-place writes once autograd has seen it leave the op.
        return result.data if result._is_view() else result

    def run_function(*tensors: Tensor | None) -> Any:
        try:
            if torch._C._is_any_autocast_enabled():  # The spec alone decides on dtypes.
                with torch._C._DisableAutocast():
                    results = function(*tensors, *scalars)
            else:
                results = function(*tensors, *scalars)
            if not outputs:
                return None
            taken = [t.untyped_storage().data_ptr() for t in tensors if t is not None]
            if not returns_tuple:
                return conform(results, outputs[0], taken)
            return tuple(conform(r, meta, taken) for r, meta in zip(results, outputs, strict=True))
        except Exception as error:
            _name_kernel(error, call, candidate)
            raise

    return run_function


def _in_place(call: Call, runner: Runner, check_writes: Callable[[Any], None]) -> Runner:
    written = [index for index in call.op.signature.written if call.tensors[index] is not None]

    def run_in_place(*tensors: Tensor) -> None:
        check_writes(tensors)
        for index in written:
            if tensors[index].is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError(
                    f"`{call.op.signature.names[index]}` is an inference tensor, which can be"
                    " written only under torch.inference_mode()"
                )
        torch._C._increment_version([tensors[index] for index in written])
        runner(*tensors)

    return run_in_place


def _checked(call: Call, runner: Runner) -> Runner:
    """On the CPU, reading data costs no synchronisation, so the spec checks it for all backends."""
    check_values, scalars = call.op.check_values, call.scalars
    if check_values is None or call.device != _CPU:
        return runner

    def run_checked(*tensors: Tensor | None) -> Any:
        check_values(*tensors, *scalars)
        return runner(*tensors)

    return run_checked


def _name_kernel(error: Exception, call: Call, candidate: Candidate) -> None:
    """Say in an error where it came from. Its type stays, since callers catch by type."""
    origin = f"[in kernel {candidate.name!r} for {call}]"
    if origin in str(error):  # The kernel has called itself.
        return
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error} {origin}",)
    if origin not in str(error):
        error.add_note(origin)
