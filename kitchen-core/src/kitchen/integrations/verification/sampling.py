"""Lets the model answer the prompts, so that the cells score text of its own, as a trainer does."""

from __future__ import annotations

import random
from collections.abc import Callable

import torch
from torch import Tensor

from kitchen.integrations.patching.coverage.entrance import unwatched
from kitchen.integrations.verification import layouts
from kitchen.integrations.verification.running import new_cache
from kitchen.integrations.verification.subject import Subject
from kitchen.integrations.verification.tokens import Sequence


def answered(
    subject: Subject,
    prompts: list[tuple[int, ...]],
    length: int,
    batch_size: int,
    advance: Callable[[int], None],
) -> list[Sequence]:
    """Sample `length` tokens after each prompt. The same logits always give the same tokens."""
    sequences = []
    subject.model.eval()
    for group in layouts.groups(range(len(prompts)), batch_size):
        with subject.mode(), unwatched(), torch.inference_mode():
            answers = _answers(subject, {index: prompts[index] for index in group}, length)
        for index, answer in zip(group, answers, strict=True):
            sequences.append(Sequence((*prompts[index], *answer), len(prompts[index])))
        advance(len(group))
    return sequences


def repeated(prompts: list[tuple[int, ...]], length: int) -> list[Sequence]:
    """Where the model cannot answer, each prompt goes on with its own tokens."""
    return [
        Sequence((*prompt, *(prompt[i % len(prompt)] for i in range(length))), len(prompt))
        for prompt in prompts
    ]


def _answers(subject: Subject, prompts: dict[int, tuple[int, ...]], length: int) -> list[list[int]]:
    model, device = subject.model, subject.settings.device
    width = max(map(len, prompts.values()))
    ids = torch.tensor([[row[0]] * (width - len(row)) + list(row) for row in prompts.values()])
    mask = torch.tensor(
        [[0] * (width - len(row)) + [1] * (len(row) + length) for row in prompts.values()]
    )
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    generators, cache, chosen = [random.Random(index) for index in prompts], new_cache(model), []
    for end in range(width, width + length):
        logits = model(
            ids.to(device),
            attention_mask=mask[:, :end].to(device),
            position_ids=positions[:, end - ids.shape[1] : end].to(device),
            **cache,
        ).logits
        ids = _draw(logits[:, -1].cpu(), [generator.random() for generator in generators])
        chosen.append(ids)
    return torch.cat(chosen, 1).tolist()


def _draw(logits: Tensor, uniform: list[float]) -> Tensor:
    """In float64, the last bit of PyTorch's `exp` all but never decides."""
    below = logits.double().nan_to_num().softmax(-1).cumsum(-1)
    passed = below < torch.tensor(uniform, dtype=torch.float64)[:, None]
    return passed.sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1)
