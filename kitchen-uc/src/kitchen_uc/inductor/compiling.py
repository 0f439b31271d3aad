"""Runs Inductor on a traced reference. With `tracing` and `rewriting`, it uses private API."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as functorch_config
from torch._inductor import cpu_vec_isa
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from kitchen.backend import DeclinedError, Op, ops
from kitchen_uc.inductor import rewriting, tracing, wrapper
from kitchen_uc.inductor.code import Code
from kitchen_uc.inductor.forms import Form

_OPTIONS: dict[str, Any] = {
    # Inductor would drop the roundings between operations, by which some ops are defined.
    "emulate_precision_casts": True,
    # On a GPU it would divide approximately, and flush subnormals. Either can change a code.
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    # The plan has established these.
    "size_asserts": False,
    "alignment_asserts": False,
    # We keep the code ourselves, as one plain function, whatever the environment's variables say.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "graph_partition": False,
    "cpp_wrapper": False,
    "freezing": False,
    "max_autotune": False,
    "triton.cudagraphs": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    "compile_threads": 1,
    # The code follows `torch.get_num_threads()`. The next two only decide how many loops are
    # shared out: until they make 32 tasks, as long as each has 256 elements.
    "cpp.dynamic_threads": True,
    "cpp.threads": 16,
    "cpp.min_chunk_size": 16,
}
_ONE_THREAD = {"cpp.dynamic_threads": False, "cpp.threads": 1}
_DEPENDS_ON_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def in_turn(work: Callable[[], Code]) -> Code:
    """Run work that compiles, under the lock of `torch.compile`: tracing changes shared state.

    The caller may be deep inside autograd, a profiler or a compiled graph, and may have configured
    Inductor. All that belongs to its thread, so a new one does the work. That one takes the lock,
    since a reference may need it again, as `torch.cond` does.
    """
    is_held = compile_lock._is_owned()  # type: ignore[attr-defined]

    def locked() -> Code:
        with contextlib.nullcontext() if is_held else compile_lock:
            return work()

    with concurrent.futures.ThreadPoolExecutor(1, "kitchen-uc") as worker:
        return worker.submit(locked).result()


def compiled(op: Op, form: Form, numbers: Sequence[int]) -> Code:
    """Compile an op for a form, or raise `DeclinedError`. It runs under `in_turn`."""
    try:
        return _compile(op, form, numbers)
    except DeclinedError:
        raise
    except _DEPENDS_ON_DATA as error:
        raise DeclinedError("what its reference does depends on data") from error
    except Exception as error:  # No kernel has run, and the next one can serve the call.
        raise DeclinedError(f"it cannot be compiled ({_cause(error)})") from error


def _cause(error: Exception) -> str:
    """Pick the C++ compiler's complaint from a long message, or else its first line."""
    lines = str(error).strip().splitlines() or [""]
    line = next((line for line in lines if " error: " in line), lines[0])
    return f"{type(error).__name__}: {line[:300]}"


@functools.cache
def _scratch(process: int) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kitchen-uc-", ignore_cleanup_errors=True)


@contextlib.contextmanager
def _own_folder() -> Iterator[None]:
    """Build in a folder of this process. Inductor would load a damaged library from its own."""
    cpu_vec_isa.pick_vec_isa()  # Its trial compilations are slow, so they stay where they last.
    before = os.environ.get(_CACHE_VARIABLE)
    os.environ[_CACHE_VARIABLE] = _scratch(os.getpid()).name
    try:
        yield
    finally:
        if before is None:
            del os.environ[_CACHE_VARIABLE]
        else:
            os.environ[_CACHE_VARIABLE] = before


def _has_checked_indices(op: Op) -> bool:
    """A third party's `check_values` may be about something else."""
    names = (op.name, op.name.removesuffix("_backward"))
    return tracing.is_built_in(op) and any(
        other.check_values for other in ops if other.name in names
    )


def _compile(op: Op, form: Form, numbers: Sequence[int]) -> Code:
    if form.device.type == "npu":
        importlib.import_module("torch_npu._inductor")  # It registers its code generator.
    tracing.rehearse(op, form, numbers)
    with (
        torch.no_grad(),
        # These would put the generators back, and other threads would draw their numbers twice.
        mock.patch("torch._dynamo.utils.preserve_rng_state", contextlib.nullcontext),
        mock.patch("torch._functorch.aot_autograd.preserve_rng_state", contextlib.nullcontext),
        # On a device, a division by a constant would become a product with its inverse.
        mock.patch("torch._inductor.lowering.get_constant_value", lambda divisor: None),
        # Without this, a compiled function on another thread would refuse to run meanwhile.
        torch.compiler._compile_session_context(),
        functorch_config.patch(enable_autograd_cache=False),
        _own_folder() if form.device.type == "cpu" else contextlib.nullcontext(),
    ):
        code, checks_indices = _generate(tracing.trace(op, form, numbers), _OPTIONS)
        # An index out of range raises on one thread, but ends the process in a parallel region.
        if checks_indices and not _has_checked_indices(op):
            code, _ = _generate(tracing.trace(op, form, numbers), _OPTIONS | _ONE_THREAD)
    if not code.suits(numbers):
        raise DeclinedError("the compiled code does not hold for the call that it was made for")
    return code


def _generate(trace: tracing.Trace, options: dict[str, Any]) -> tuple[Code, bool]:
    """Return the code, and whether its C++ checks an index."""
    graphs: list[Any] = []

    def inner(graph: torch.fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        if len(inputs) != len(trace.inputs):
            raise DeclinedError("its reference has hidden inputs")
        rewriting.skip_needless_roundings(graph)
        graphs.append(compile_fx_inner(graph, inputs, **settings))
        return graphs[-1]

    with torch._guards.tracing(torch._guards.TracingContext(trace.mode)):
        compile_fx(trace.graph, trace.inputs, inner_compile=inner, config_patches=options)
    (graph,) = graphs
    if any(map(fake_tensor.is_fake, (graph.constants or {}).values())):
        raise DeclinedError("its reference keeps a tensor from an earlier trace")
    source, kernels = wrapper.reduced(graph.source_code)
    namespace = graph.current_callable.__globals__
    libraries = {name: Path(namespace[name].__self__.__file__).read_bytes() for name in kernels}
    code = Code(trace.condition(), source, libraries, dict(graph.constants or {}), trace.returned)
    return code, bool(kernels) and "index out of bounds" in graph.source_code
