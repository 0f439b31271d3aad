"""Time a step's forward and backward passes with `invariant_gradients` and without it.

Usage: python bench_gradients.py [MODEL]

The model is patched in portable mode both times, and the two take turns. Memory is the peak beyond
the weights. Each figure is the least of the rounds.
"""

import contextlib
import functools
import sys
import time
from typing import Any

import torch

import kitchen
from kitchen.integrations.loading import load
from kitchen.testing.benchmark.gauge import peak

ROUNDS = 2
#: Micro-batches, the samples in each, and their tokens.
ROWS = ((1, 4, 32), (1, 4, 128), (1, 1, 512), (8, 1, 512))


def _step(model: Any, batches: torch.Tensor, invariant: bool) -> float:
    start = time.perf_counter()
    with kitchen.invariant_gradients(model) if invariant else contextlib.nullcontext():
        for ids in batches:
            kitchen.logp(model(ids, use_cache=False).logits, ids.roll(-1, 1)).sum().backward()
    seconds = time.perf_counter() - start
    model.zero_grad()
    return seconds


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model, _ = load(name)
    kitchen.patch(model, deterministic="portable")
    print("| Batch | Autograd | Invariant | Ratio | Autograd's memory | Invariant memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for shape in ROWS:
        batches = torch.randint(model.config.vocab_size, shape)
        with kitchen.deterministic("portable"):
            steps = [functools.partial(_step, model, batches, each) for each in (False, True)]
            rounds = [[peak(step, batches.device) for step in steps] for _ in range(ROUNDS)]
        (plain, ours), peaks = torch.tensor(rounds).amin(0).T.flip(0).tolist()
        print(
            f"| {' x '.join(map(str, shape))} | {plain:.2f} s | {ours:.2f} s | {ours / plain:.2f}x"
            f" | {peaks[0] / 2**20:.0f} MiB | {peaks[1] / 2**20:.0f} MiB |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
