"""The same samples and the same loss, batched in many ways. Each token has a weight in the loss."""

import torch
from torch.nn.functional import pad

import kitchen


def samples(lengths=(9, 4, 13, 6), vocabulary=96):
    """Return each sample's ids, targets and weights. Those of a prompt are 0."""
    generator = torch.Generator().manual_seed(3)
    made = []
    for length in lengths:
        ids = torch.randint(3, vocabulary, (length + 1,), generator=generator)
        weights = torch.randn(length, generator=generator) * (torch.arange(length) >= length // 3)
        made.append((ids[:-1], ids[1:], weights))
    return made


def loss(model, ids, targets, weights, **arguments):
    return (kitchen.logp(model(ids, **arguments).logits, targets) * weights).sum()


def fused_loss(model, ids, targets, weights, **arguments):
    hidden = model.base_model(ids, **arguments).last_hidden_state
    return (kitchen.linear_logp(hidden, model.lm_head.weight, targets) * weights).sum()


def stacked(some, left=False, spare=0):
    """Return the ids, targets, weights and mask of a padded batch."""
    longest = max(len(sample[0]) for sample in some) + spare
    rows = []
    for sample in some:
        gap = longest - len(sample[0])
        columns = (*sample, torch.ones_like(sample[0]))
        rows.append([pad(column, (gap, 0) if left else (0, gap)) for column in columns])
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def single(model, some, loss=loss):
    for sample in some:
        loss(model, *(column[None] for column in sample)).backward()


def right_padded(model, some, loss=loss, **options):
    *columns, mask = stacked(some, **options)
    loss(model, *columns, attention_mask=mask).backward()


def left_padded(model, some, loss=loss):
    right_padded(model, some, loss, left=True, spare=3)


def permuted(model, some, loss=loss):
    right_padded(model, some[:0:-1], loss)
    left_padded(model, some[:1], loss)


def packed(model, some, loss=loss):
    columns = [torch.cat(column)[None] for column in zip(*some, strict=True)]
    positions = torch.cat([torch.arange(len(sample[0])) for sample in some])[None]
    loss(model, *columns, position_ids=positions, use_cache=False).backward()


def chunked(model, some, loss=loss, size=3, left=False):
    from transformers import DynamicCache

    *columns, mask = stacked(some, left)
    cache, total = DynamicCache(config=model.config), 0
    for end in range(size, mask.shape[1] + size, size):
        chunk = [column[:, end - size : end] for column in columns]
        part = loss(model, *chunk, attention_mask=mask[:, :end], cache=cache, use_cache=True)
        total = total + part if chunk[2].any() else total  # So that some chunks get no gradient.
    total.backward()


def token_by_token(model, some, loss=loss):
    chunked(model, some, loss, size=1, left=True)


BATCHINGS = (right_padded, left_padded, permuted, packed, chunked, token_by_token)


def taken(model):
    """Return the gradients, whole, and leave none."""
    found = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return {name: g.full_tensor() if hasattr(g, "full_tensor") else g for name, g in found.items()}


def gradients(model, batching, some, *arguments, group=None):
    with kitchen.invariant_gradients(model, group=group):
        batching(model, some, *arguments)
    return taken(model)


def differing(found, expected):
    assert found.keys() == expected.keys()
    return [name for name in expected if not torch.equal(found[name], expected[name])]
