"""What can be counted of the Ascend C kernels' speed: launches, bytes, cores and waits."""

import pytest
import torch

import kitchen

pytestmark = pytest.mark.stand_in

TOKENS = 384


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="npu")


def table(*axes):
    return ones(1, *axes, 64, 2, 2, dtype=torch.float32)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64, device="npu")


def wide(count):
    return [ones(TOKENS, 4096) for _ in range(count)]


def qwen3_heads():
    q, k = (ones(1, TOKENS, heads, 128).transpose(1, 2) for heads in (32, 8))
    return q, k, *(ones(1, 1, TOKENS, 64, dtype=torch.float32) for _ in range(2))


def z_image():
    return *ones(1, TOKENS, 3, 30, 128).unbind(2)[:2], table(TOKENS, 1)


#: A function, its arguments, its launches, and the most bytes that it moves for each that it must.
CASES = {
    "RoPE, Z-Image packed": (kitchen.apply_rope, z_image, 1, 1.10),
    "RoPE, Wan BNSD": (
        kitchen.apply_rope_split_half1,
        lambda: (ones(1, 16, TOKENS, 128), table(1, TOKENS)),
        1,
        1.0,
    ),
    "RMS-RoPE, Z-Image packed": (kitchen.rms_rope, lambda: (*z_image(), ones(128)), 1, 1.14),
    "rotary, Qwen3": (kitchen.rotary, qwen3_heads, 1, 1.05),
    "rms_norm": (kitchen.rms_norm, lambda: (*wide(1), ones(4096)), 1, 1.13),
    "add_rms_norm": (kitchen.add_rms_norm, lambda: (*wide(2), ones(4096)), 1, 1.07),
    "silu": (kitchen.silu, lambda: wide(1), 1, 1.0),
    "swiglu": (kitchen.swiglu, lambda: ones(TOKENS, 8192).chunk(2, -1), 1, 1.0),
    "logp": (kitchen.logp, lambda: (ones(TOKENS, 16384), ids(TOKENS)), 1, 1.01),
    "embedding": (kitchen.embedding, lambda: (ids(TOKENS), *wide(1)), 1, 1.0),
    "causal_softmax": (kitchen.causal_softmax, lambda: [ones(2, TOKENS, TOKENS)], 1, 0.76),
    "linear, decoding": (kitchen.linear, lambda: (ones(1, 4096), ones(1024, 4096)), 2, 1.02),
    "linear": (kitchen.linear, lambda: (*wide(1), ones(512, 4096)), 2, 5.0),
    "attention": (
        lambda *given: kitchen.attention(*given, causal=True),
        lambda: [ones(1, 8, TOKENS, 128) for _ in range(3)],
        1,
        2.3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_launches_bytes_and_waits(name, emulated, record):
    function, make, launches, most = CASES[name]
    arguments = make()
    with emulated.Emulator().used("npu") as emulator, record() as seen:
        results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    needed = sum(x.numel() * x.element_size() for x in (*arguments, *results))
    moved = sum(own.counts.bytes_read + own.counts.bytes_written for own in emulator.launches)
    assert len(emulator.launches) == launches
    assert moved <= most * needed
    assert emulator.launches[0].blocks == (24 if "linear" in name else 48)
    assert seen.synchronisations == []
    # The emulator fills its scratch. PyTorch runs nothing else.
    assert len(seen.launches) == launches - 1


def test_no_backward_pass_waits_for_the_device(emulated, record):
    weight, scale, tokens = ones(40, 64).requires_grad_(), ones(64).requires_grad_(), ids(1, 9)
    with emulated.Emulator().used("npu") as emulator, record() as seen:
        x = kitchen.rms_norm(kitchen.embedding(tokens, weight), scale)[:, None]
        x = kitchen.attention(x, x, x, key_padding_mask=tokens == 0, causal=True)[:, 0]
        kitchen.linear_logp(kitchen.swiglu(x, x), weight, tokens).sum().backward()
    assert emulator.launches[-1].function == "embedding_backward"
    assert seen.synchronisations == []
