"""Measure what `kitchen.patch(quantize="int8")` does to a language model's perplexity.

Usage: python perplexity.py [--model NAME] [--text FILE] [--tokens N] [--window N]

The text defaults to the language reference that comes with Python, so it depends on Python's
version. The digest in the first line tells whether two runs read the same tokens. Every model runs
in portable mode, so the same tokens give the same figures on any machine.
"""

import argparse
import copy
import hashlib
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kitchen
from kitchen.integrations.demo import DEFAULT_MODEL


def windows(ids: list[int], count: int, size: int) -> Tensor:
    """Return runs of tokens that are spread evenly over the text."""
    if count < 1 or size < 2 or len(ids) < count * size:
        raise SystemExit(f"cannot take {count} windows of {size} from {len(ids)} tokens")
    step = len(ids) // count
    return torch.tensor([ids[index * step :][:size] for index in range(count)])


def variants(model: Any) -> dict[str, dict[str, Any]]:
    head = next(name for name, m in model.named_modules() if m is model.get_output_embeddings())
    return {
        "bf16": {},
        "int8": {"quantize": "int8"},
        "int8, head excluded": {"quantize": "int8", "exclude": head},
        "int8, no ConvRot": {"quantize": "int8", "convrot": False},
    }


@torch.inference_mode()
def compare(models: list[Any], text: Tensor) -> Tensor:
    """Return each model's mean loss, and its divergence from and agreement with the first."""
    sums = torch.zeros(len(models), 3, dtype=torch.float64)
    for ids in text:
        first = None
        for model, row in zip(models, sums, strict=True):
            logp = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            first = logp if first is None else first
            row[0] -= logp.gather(-1, ids[1:, None]).sum()
            row[1] += (first.exp() * (first - logp)).sum()
            row[2] += (first.argmax(-1) == logp.argmax(-1)).sum()
    return sums / text[:, 1:].numel()


def megabytes(model: Any) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=512)
    given = parser.parse_args()

    words = given.text.read_text() if given.text else "\n".join(map(topics.get, sorted(topics)))
    ids = AutoTokenizer.from_pretrained(given.model)(words, verbose=False).input_ids
    text = windows(ids, given.tokens // max(1, given.window), given.window)
    digest = hashlib.sha256(str(text.tolist()).encode()).hexdigest()[:12]
    source = given.text or f"the reference of Python {platform.python_version()}"
    print(f"{given.model} on {len(text)} x {given.window} tokens of {source}, digest {digest}\n")

    stock = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16).eval()
    models = {}
    for name, options in variants(stock).items():
        models[name] = copy.deepcopy(stock)
        kitchen.patch(models[name], deterministic="portable", **options)
    rows = compare(list(models.values()), text).tolist()
    print("| Model | Weights | Perplexity | Change | KL from bf16 | Same top token |")
    print("|---|--:|--:|--:|--:|--:|")
    for (name, model), (loss, divergence, same) in zip(models.items(), rows, strict=True):
        change = math.expm1(loss - rows[0][0])
        figures = f"{math.exp(loss):.2f} | {change:+.1%} | {divergence:.4f} | {same:.1%}"
        print(f"| {name} | {megabytes(model):.0f} MB | {figures} |")


if __name__ == "__main__":
    main()
