"""Which keys each query sees, said in the options of `kitchen.attention` and not in a 4-D mask."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from kitchen.dispatch.selection import NoKernelError

# A multiple of the size of the blocks in which a kernel takes its keys.
_KEY_BLOCKS = 256
_NOTE = "_kitchen_visibility"
_ALL = slice(None)


class Visibility(NamedTuple):
    """A causal mask.

    Attributes:
        keys: How many keys count. A static cache holds more, which are not filled yet.
        padding: The `key_padding_mask`, with `spare` entries before those of the keys.
        window: How many keys a query sees at most.
        spare: How many empty keys to put first. They take the places of those that a sliding
            cache has dropped, so that the others stay in their blocks, and keep their bits.
        offsets: Where packed sequences start, counting through the whole batch.
        is_whole: False if the cache has dropped keys that a query should see.
    """

    keys: int
    padding: Tensor | None = None
    window: int | None = None
    spare: int = 0
    offsets: Tensor | None = None
    is_whole: bool = True

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps a mask's last queries. That changes nothing: they end with the keys."""
        if not isinstance(index, tuple):
            return tuple.__getitem__(self, index)
        start = index[2].start if len(index) == 4 and isinstance(index[2], slice) else 1
        if (start or 0) > 0 or index != (_ALL, _ALL, slice(start, None), _ALL):
            raise NoKernelError("deterministic mode cannot cover code that cuts up the 4-D mask")
        if start and self.offsets is not None:
            raise NoKernelError(
                "deterministic mode cannot cover dropping queries of packed sequences: leave"
                " `logits_to_keep` at 0"
            )
        return self


def describe(request: dict[str, Any], packed: Tensor | None, exact: bool) -> Visibility | None:
    """Translate the arguments that transformers gives to a function of its mask interface.

    `packed` holds positions that may start again. With `exact` the result must keep the bits of a
    sequence alone. Without, it must equal transformers' mask, and is None if it cannot.
    """
    queries, dropped, mask = request["q_length"], request["kv_offset"], request["attention_mask"]
    past, window = request["q_offset"], request.get("local_size")
    end = queries + (int(past) if isinstance(past, Tensor) else past)
    keys = end - dropped
    if packed is not None:
        offsets = _offsets(packed.expand(request["batch_size"], -1))
        return Visibility(keys, window=window, offsets=offsets)
    if mask is not None:
        if mask.shape[1] != end:  # transformers takes the keys that a mask omits for padding.
            mask = functional.pad(mask, (0, end - mask.shape[1]))
        mask = mask.expand(request["batch_size"], -1)
        if not is_compiling() and mask.all():
            mask = None
    if exact and dropped:
        if window is None or keys - queries < window - 1:
            return Visibility(keys, is_whole=False)  # No error yet, since no layer may use it.
        return _after_dropping(mask, dropped, keys, window)
    # Kitchen's window does not count padding, and transformers' does.
    if not exact and window and mask is not None and (mask[:, :-1] > mask[:, 1:]).any():
        return None
    return Visibility(keys, mask[:, dropped:] if dropped and mask is not None else mask, window)


def _after_dropping(mask: Tensor | None, dropped: int, keys: int, window: int | None) -> Visibility:
    if mask is None:
        return Visibility(keys, None, window, dropped % _KEY_BLOCKS)
    starts = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(1)
    if (starts > 1).any():
        raise NoKernelError(
            "deterministic mode cannot cover a sliding cache with padding between tokens, since"
            " the cache drops keys that are still in the window: pad on the left"
        )
    needed = mask[:, :dropped].sum(1, keepdim=True) % _KEY_BLOCKS
    spare = torch.arange(_KEY_BLOCKS, device=mask.device) < needed
    return Visibility(keys, torch.cat((spare, mask[:, dropped:]), 1), window, _KEY_BLOCKS)


def _offsets(positions: Tensor) -> Tensor | None:
    """A sequence starts with each row, and wherever a position does not follow the one before."""
    starts = functional.pad(positions.diff() != 1, (1, 0), value=True).flatten()
    starts = functional.pad(starts, (0, 1), value=True)
    if is_compiling():  # No size may depend on data, so empty sequences fill the list.
        total = positions.numel()
        return torch.arange(total + 1, device=starts.device).where(starts, total).sort().values
    offsets = starts.nonzero().squeeze(1)
    return offsets if len(offsets) > len(positions) + 1 else None


def annotate(mask: Tensor, visibility: Visibility) -> None:
    """Note on a 4-D mask what it says. Whatever is computed from the mask has no such note."""
    vars(mask)[_NOTE] = (visibility, mask._version)


def annotation(mask: Tensor) -> Visibility | None:
    if is_compiling() or _NOTE not in vars(mask):
        return None
    visibility, version = vars(mask)[_NOTE]
    return visibility if version == mask._version else None
