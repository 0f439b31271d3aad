"""`kitchen demo`: a language model answers through Kitchen, and the kernels meet PyTorch's."""

import argparse
import dataclasses
import functools

from rich.table import Column
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.bench import print_report
from kitchen.cli.list import plugin_table
from kitchen.cli.output import UsageError, console, new_table, print_json, printable, progress
from kitchen.dispatch.registry import backends
from kitchen.dispatch.selection import NoKernelError
from kitchen.integrations import demo, loading
from kitchen.testing import benchmark

__all__ = ["HELP", "add_arguments", "run"]

HELP = "run a language model through Kitchen, and time the kernels against PyTorch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        default=demo.DEFAULT_MODEL,
        metavar="MODEL",
        help=f"a hub name or a folder (default: {demo.DEFAULT_MODEL})",
    )
    add("--prompt", default="Why does bread rise? Answer in one sentence.", help="what to ask it")
    add("--tokens", type=options.positive, default=48, metavar="N", help="the longest answer")
    add("--no-bench", action="store_true", help="leave the table of kernels out")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.prompt.strip():
        raise UsageError("--prompt is empty, but must hold some text")
    try:
        return _run(arguments)
    except (demo.DemoError, loading.LoadingError, NoKernelError) as error:
        raise UsageError(str(error)) from None


def _run(arguments: argparse.Namespace) -> int:
    prompt, tokens, printing = arguments.prompt, arguments.tokens, not arguments.json
    plugins = backends()
    if printing:
        console().print("Plugins", style="bold")
        console().print(plugin_table(plugins))

    chat, notice = _load(arguments.model)
    answer = demo.answer(chat, prompt, tokens)
    if printing:
        _print_answer(chat, prompt, answer)

    with progress("compare", 2 * demo.TIMING_ROUNDS) as advance:
        forms = demo.compare(chat, prompt, tokens, None if answer.refusal else "portable", advance)
    if printing:
        _print_agreement(forms)

    kernels = None
    if not arguments.no_bench:
        kernels = benchmark.quick(progress=functools.partial(progress, "bench"))
        if printing:
            _heading("Kernels against PyTorch")
            print_report(kernels)

    if arguments.json:
        print_json(
            {
                "plugins": [dataclasses.asdict(plugin) for plugin in plugins],
                "model": chat.name,
                "notice": notice,
                "prompt": prompt,
                "answer": answer.text,
                "patch": dataclasses.asdict(answer.report),
                "served": [row._asdict() for row in answer.served],
                "refusal": answer.refusal,
                "decode_and_prefill": {form: run._asdict() for form, run in forms.items()},
                "bench": None if kernels is None else kernels.to_json(),
            }
        )
    return int(kernels is not None and bool(kernels.counts["failed"]))


def _load(name: str) -> tuple[demo.Chat, str | None]:
    stderr = console(stderr=True)
    stderr.print(f"\nLoading {name}", style="dim")
    try:
        return demo.load(name), None
    except loading.HubUnreachableError as error:
        notice = f"{error}. A small model with random weights stands in, so its answer is noise."
        stderr.print(notice, style="yellow")
        return demo.small_random_chat(), notice


def _heading(text: str) -> None:
    console().print(f"\n{text}", style="bold")


def _print_answer(chat: demo.Chat, prompt: str, answer: demo.Answer) -> None:
    out = console()
    _heading(f"Model: {chat.name}, in {str(chat.model.dtype).removeprefix('torch.')}")
    out.print(Text(f"> {printable(prompt)}", "cyan"))
    out.print(printable(answer.text.strip()))
    if answer.refusal:
        _heading("kitchen.patch(model), since portable mode was refused")
        out.print(Text(answer.refusal, "yellow"))
    else:
        _heading('kitchen.patch(model, deterministic="portable")')
    out.print(str(answer.report))
    _heading("Who served the answer")
    table = new_table("op", "backend", Column("calls", justify="right"))
    for op, backend, calls in answer.served:
        table.add_row(op, backend, str(calls))
    out.print(table)


def _print_agreement(forms: dict[str, demo.Agreement]) -> None:
    _heading("Log-probabilities of the same tokens, decoded and prefilled")
    titles = ("differ", "by up to", "decode tokens/s", "prefill tokens/s")
    table = new_table("model", *(Column(title, justify="right") for title in titles))
    for form, run in forms.items():
        differing, largest = f"{run.differing} of {run.tokens}", f"{run.largest_difference:.2g}"
        speeds = f"{run.decode_tokens_per_second:.1f}", f"{run.prefill_tokens_per_second:.0f}"
        table.add_row(form, differing, largest, *speeds)
    console().print(table)
