"""Time comfy-kitchen's public functions on the CPU, with Kitchen installed in it and without.

Usage: python bench_comfyui.py [rope | others]

The two take turns, and each figure is the least of the rounds. docs/comfyui.md has the method.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy_kitchen
import torch

import kitchen
from kitchen.dispatch.meta import dtype_name
from kitchen.integrations import comfyui
from kitchen.testing.workloads.models import WAN, Z_IMAGE

LEAST_ROUNDS = 5
#: A short call gets more rounds, until its row has taken this long.
LEAST_SECONDS = 0.3
FLUX = (1, 4608, 24, 128)
ONE_TOKEN = (1, 1, 30, 128)

Call = partial[Any]
Rows = Iterator[tuple[str, str, Call]]


def _rotated(shape: tuple[int, ...], layout: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    batch, tokens, heads, size = shape
    angles = torch.randn(1, tokens, 1, size // 2)
    cos, sin = angles.cos(), angles.sin()
    table = torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2))
    # Some tokens repeated, since drawing them all would take longer than the timing.
    drawn = torch.randn(batch, min(tokens, 256), 3, heads, size).to(dtype)
    q, k, _ = drawn.repeat(1, tokens // drawn.shape[1], 1, 1, 1).unbind(2)
    if layout == "packed":
        return q, k, table
    if layout == "BNSD":
        q, k, table = (tensor.transpose(1, 2) for tensor in (q, k, table))
    return q.contiguous(), k.contiguous(), table


def rope() -> Rows:
    for model, shape, layout, dtype in (
        ("Z-Image", Z_IMAGE, "packed", torch.bfloat16),
        ("Flux", FLUX, "BNSD", torch.bfloat16),
        ("Wan", WAN, "BSND", torch.bfloat16),
        ("Z-Image", Z_IMAGE, "packed", torch.float32),
        ("Flux", FLUX, "BNSD", torch.float32),
        ("One token", ONE_TOKEN, "packed", torch.bfloat16),
    ):
        work = f"{model}, {layout}, {dtype_name(dtype)}"
        tensors = _rotated(shape, layout, dtype)
        scales = (1 + torch.randn(2, shape[-1]) / 10).to(dtype).unbind()
        yield "apply_rope", work, partial(comfy_kitchen.apply_rope, *tensors)
        yield "rms_rope", work, partial(comfy_kitchen.rms_rope, *tensors, *scales)


def others() -> Rows:
    def row(name: str, first: torch.Tensor, *rest: Any) -> tuple[str, str, Call]:
        work = "512 x 3072" if first.shape[0] == 512 else "64 x 3072 x 512"
        return name, work, partial(getattr(comfy_kitchen, name), first, *rest)

    x, scale = torch.randn(512, 3072).bfloat16(), torch.tensor(0.02)
    for name in ("adaln", "rms_adaln"):
        yield row(name, x, x[0], x[1])
    yield row("quantize_per_tensor_fp8", x, scale)
    yield row("dequantize_per_tensor_fp8", comfy_kitchen.quantize_per_tensor_fp8(x, scale), scale)
    yield row("stochastic_rounding_fp8", x, torch.randint(256, x.shape, dtype=torch.uint8))
    yield row("quantize_nvfp4", x, scale)
    codes, blocks = comfy_kitchen.quantize_nvfp4(x, scale)
    yield row("dequantize_nvfp4", codes, scale, blocks)
    yield row("quantize_mxfp8", x)
    yield row("dequantize_mxfp8", *comfy_kitchen.quantize_mxfp8(x))
    yield row("quantize_int8_rowwise", x)
    yield row("quantize_int8_tensorwise", x)
    int8, int4 = (
        comfy_kitchen.quantize_int8_rowwise(x),
        comfy_kitchen.quantize_convrot_w4a4_weight(x),
    )
    yield row("dequantize_int8_simple", *int8)
    yield row("quantize_convrot_w4a4_weight", x)
    yield row("dequantize_convrot_w4a4_weight", *int4)
    yield row("int8_linear", x[:64], *int8)
    yield row("convrot_w4a4_linear", x[:64], *int4)


def _warm_up_and_compare(name: str, call: Call) -> str:
    comfyui.uninstall()
    theirs = call()
    comfyui.install()
    with kitchen.trace() as calls:
        ours = call()
    if not calls:
        raise SystemExit(f"Kitchen did not take {name}: install kitchen-cpu")
    if isinstance(ours, torch.Tensor):
        ours, theirs = (ours,), (theirs,)
    differing = 0
    for a, b in zip(ours, theirs, strict=True):
        bits = getattr(torch, f"int{8 * a.itemsize}")
        differing += int(a.view(bits).ne(b.view(bits)).count_nonzero())
    return f"{100 * differing / sum(map(torch.numel, ours)):.2g}%" if differing else "none"


def _seconds(call: Callable[[], object]) -> float:
    """Switching leaves the caches cold, so a short call is timed after 2 ms of its own kind."""
    warm = time.perf_counter() + 0.002
    while True:
        start = time.perf_counter()
        call()
        if (end := time.perf_counter()) > warm:
            return end - start


def _least_seconds(call: Call, with_copy: bool) -> list[float]:
    """Return the time of a call without Kitchen and with it, and then of copying its q and k."""
    copies = [(x.clone(), x) for x in call.args[:2] if with_copy]
    rounds: list[list[float]] = []
    end = time.perf_counter() + LEAST_SECONDS
    while len(rounds) < LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append([])
        for switch in (comfyui.uninstall, comfyui.install):
            switch()
            rounds[-1].append(_seconds(call))
        if copies:
            rounds[-1].append(_seconds(lambda: [target.copy_(x) for target, x in copies]))
    return [min(times) for times in zip(*rounds, strict=True)]


def _shown(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def _print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def main() -> None:
    tables = {"rope": rope, "others": others}
    parser = argparse.ArgumentParser(description="Time comfy-kitchen with Kitchen and without.")
    parser.add_argument("table", nargs="?", choices=tables, default="rope")
    rows = tables[parser.parse_args().table]
    torch.manual_seed(0)
    timed = ["Without", "With Kitchen"] + ["Copy"] * (rows is rope)
    _print_row("Function", "Work", *timed, "Times as fast", "Elements that differ")
    print("|---|---|" + "--:|" * (len(timed) + 2))
    for name, work, call in rows():
        differing = _warm_up_and_compare(name, call)
        times = _least_seconds(call, with_copy=rows is rope)
        _print_row(f"`{name}`", work, *map(_shown, times), f"{times[0] / times[1]:.1f}", differing)


if __name__ == "__main__":
    main()
