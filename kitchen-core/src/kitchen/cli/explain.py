"""`kitchen explain`: which kernel would serve a call, and why the others would not."""

import argparse
import contextlib
import dataclasses
import inspect

from rich.table import Column
from rich.text import Text

import kitchen
from kitchen.cli import notation, options
from kitchen.cli.output import UsageError, console, new_table, print_json
from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.selection import Explanation

HELP = "say which kernel would serve a call, and run nothing"

_STYLES = {
    "chosen": "bold green",
    "declined": "yellow",
    "withdrawn": "bold red",
    "excluded": "dim",
    "unavailable": "dim",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: kitchen explain rms_norm 'bf16[512,4096]' 'bf16[4096]' eps=1e-5"
    add = parser.add_argument
    add("function", help="a public function or an op")
    add(
        "values",
        nargs="*",
        metavar="ARGUMENT",
        help="a tensor (bf16[512,4096], or with strides and an offset bf16[512,4096]:1,512+1),"
        " a scalar, or name=value",
    )
    add("--device", default="cpu", help="it need not be present (default: cpu)")
    add(
        "--deterministic",
        nargs="?",
        const="invariant",
        choices=("invariant", "portable"),
        help="ask for this guarantee; without a value, for invariant",
    )
    add("--backend", action="append", metavar="NAMES", help="allow only these")
    add("--fallback", action="store_true", help="prefer those backends, and allow the others")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.function.removeprefix("kitchen.").removeprefix("quant.")
    backends = options.backends(arguments.backend)
    if arguments.fallback and not backends:
        raise UsageError("--fallback needs --backend")
    op = options.op(name)
    signature = inspect.signature(op.functions.get(name, op.reference))
    parameters = {key: p.annotation in (str, "str") for key, p in signature.parameters.items()}
    values, named = notation.parse(arguments.values, parameters, options.device(arguments.device))
    try:
        signature.bind(*values, **named)
    except TypeError as error:
        raise UsageError(f"{name}{_without_annotations(signature)}: {error}") from None
    try:
        describe_call(name, *values, **named)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"{name}: {error}") from None

    allowed = kitchen.use(*backends, fallback=arguments.fallback) if backends else None
    with allowed or contextlib.nullcontext(), kitchen.deterministic(arguments.deterministic):
        explanation = kitchen.explain(name, *values, **named)
    if arguments.json:
        print_json(dataclasses.asdict(explanation))
    else:
        _print(explanation)
    return int(explanation.backend is None)


def _without_annotations(signature: inspect.Signature) -> inspect.Signature:
    parameters = signature.parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def _print(explanation: Explanation) -> None:
    table = new_table(Column("kernel", no_wrap=True), Column("verdict", no_wrap=True), "reason")
    for verdict in explanation.candidates:
        status = Text(verdict.status, _STYLES.get(verdict.status, ""))
        table.add_row(verdict.kernel, status, verdict.reason)
    out = console()
    out.print(explanation.call, style="bold")
    out.print(table)
    for remark in explanation.remarks:
        out.print(remark, style="yellow", soft_wrap=True)
    if explanation.backend is None:
        out.print("No kernel can serve this call.", style="bold red")
