"""A bad index trips a device assert, and reaches no memory."""

import pytest
import torch

import kitchen
from devices.bad_indices import FAULTS, TABLE, run
from kitchen_cuda import kernels


@pytest.mark.parametrize("message", FAULTS)
def test_bad_data(message, emulated):
    emulator = emulated.Emulator()
    for call in FAULTS[message]:
        with pytest.raises(RuntimeError, match=f"device-side assert: .*{message}"):
            run(kernels.table(lambda _: emulator, untested=False), *call)
    with emulator.used():  # Unlike a GPU, it goes on.
        assert torch.equal(kitchen.embedding(torch.tensor([4]), TABLE), TABLE[4:])
