"""Rows for an op that has no workloads: its conformance samples, against its reference."""

from collections.abc import Iterator
from typing import Any

from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.dispatch.op import Op
from kitchen.testing.benchmark.case import Function
from kitchen.testing.benchmark.tensors import Shape, Tensors
from kitchen.testing.benchmark.workload import Workload
from kitchen.testing.sample import FLOATS, Sample
from kitchen.testing.suite import samples_of


def _reference(op: Op, sample: Sample) -> Function:
    """Return the op's reference, with the parameters of the sample's public function."""
    metas = {name: TensorMeta.of(t) for name, t in sample.values(sample.dtypes[0]).items()}
    call = describe_call(sample.function, **{**sample.arguments, **metas})
    name_of = {id(meta): name for name, meta in metas.items()}
    names = [None if meta is None else name_of[id(meta)] for meta in call.tensors]
    reference, scalars = op.reference, call.scalars

    def function(**arguments: Any) -> Any:
        return reference(*[None if name is None else arguments[name] for name in names], *scalars)

    return function


def _rows(op: Op, sample: Sample) -> Iterator[Workload]:
    has_dtype = set(FLOATS) <= set(sample.dtypes)
    own_dtype = sample.dtypes[0]

    def options(make: Tensors, shape: Shape) -> dict[str, Any]:
        device = "cpu" if make.device.type == "meta" else make.device
        return sample.build(make.dtype if has_dtype else own_dtype, device)

    floats = [n for n, made in sample.inputs.items() if (made.dtype or own_dtype).is_floating_point]
    for gradients in ((), tuple(floats)) if op.backward and floats else ((),):
        yield Workload(
            sample.function,
            sample.name if has_dtype else f"{sample.name} {dtype_name(own_dtype)}",
            shape=(),
            arguments=lambda make, shape: (),
            spellings={"reference": _reference(op, sample)},
            options=options,
            gradients=gradients,
            has_dtype=has_dtype,
        )


def sampled_rows(op: Op) -> list[Workload]:
    """Return rows for the op's required samples, or for all if none is required."""
    samples = samples_of(op)
    if samples is None:
        return []
    chosen = [sample for sample in samples.valid if sample.required] or samples.valid
    return [row for sample in chosen for row in _rows(op, sample)]
