"""`torch.npu`, as far as Kitchen and PyTorch use it. Work is done by the time a call returns."""

import contextlib
import itertools
import threading
import time
from typing import NamedTuple

import torch

from torch_npu.recording import note_synchronisation


class _NPUDeviceProperties(NamedTuple):
    name: str = "Ascend910B3"
    total_memory: int = 1 << 32
    # Few cores, so that small inputs give each of them several rounds of work.
    cube_core_num: int = 2
    vector_core_num: int = 4
    L2_cache_size: int = 1 << 20


def _index(device):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    if device not in (None, 0):
        raise AssertionError("Invalid device id")
    return 0


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    _index(device)


@contextlib.contextmanager
def device(device):
    _index(device)
    yield


def get_device_properties(device_name=None):
    _index(device_name)
    return _NPUDeviceProperties()


def _sleep(cycles):
    raise RuntimeError("aclnnSleep is not supported on this chip")


def get_device_name(device_name=None):
    return get_device_properties(device_name).name


def synchronize(device=None):
    _index(device)
    note_synchronisation("synchronize")


def is_current_stream_capturing():
    return False


def empty_cache():
    """Nothing is cached."""


class Stream:
    _handles = itertools.count(0x1000, 0x1000)

    def __init__(self, device=None, priority=0):
        self._index = _index(device)
        #: Stands for the `aclrtStream`. It points at nothing.
        self.npu_stream = next(self._handles)

    @property
    def device(self):
        return torch.device("npu", self._index)

    def wait_event(self, event):
        """The event has happened."""

    def wait_stream(self, stream):
        """The stream is idle."""

    def query(self):
        return True

    def synchronize(self):
        note_synchronisation("Stream.synchronize")


_default_stream = Stream()
_thread = threading.local()


def default_stream(device=None):
    _index(device)
    return _default_stream


def current_stream(device=None):
    return getattr(_thread, "stream", default_stream(device))


def set_stream(stream):
    _thread.stream = stream


@contextlib.contextmanager
def stream(stream):
    before = current_stream()
    set_stream(stream or before)
    try:
        yield
    finally:
        set_stream(before)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._timed = enable_timing
        self._seconds = None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def wait(self, stream=None):
        """The event has happened."""

    def query(self):
        return True

    def synchronize(self):
        note_synchronisation("Event.synchronize")

    def elapsed_time(self, end_event):
        """Return milliseconds."""
        if not all(event._timed and event._seconds for event in (self, end_event)):
            raise RuntimeError("both events must have been recorded, with enable_timing=True")
        return (end_event._seconds - self._seconds) * 1000


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16, torch.float32]


def is_bf16_supported(including_emulation=False):
    return True


# Random numbers come from the CPU's generator, which PyTorch seeds itself.


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    """See above."""


def get_rng_state(device="npu"):
    return torch.get_rng_state()


def set_rng_state(new_state, device="npu"):
    torch.set_rng_state(new_state)
