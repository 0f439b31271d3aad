"""Counts what a block of code asks of the device, on any thread."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple


class Launch(NamedTuple):
    """One operator that ran. Views and allocations are none.

    `read` and `written` count bytes, and an expanded element once. `strided` is the part of `read`
    that was not row-major, which the vendor's library may copy before its kernel starts.
    """

    name: str
    read: int
    written: int
    strided: int


@dataclass(eq=False)
class Recording:
    launches: list[Launch] = field(default_factory=list)
    #: What made the host wait for the device, each time.
    synchronisations: list[str] = field(default_factory=list)

    @property
    def names(self):
        return [launch.name for launch in self.launches]

    @property
    def bytes_moved(self):
        return sum(launch.read + launch.written for launch in self.launches)


open_recordings = []


@contextlib.contextmanager
def record():
    """Yield a `Recording` of the block."""
    recording = Recording()
    open_recordings.append(recording)
    try:
        yield recording
    finally:
        open_recordings.remove(recording)


def bytes_of(*tensors):
    """Count the bytes of some tensors' distinct elements."""
    total = 0
    for tensor in tensors:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        sizes = [size if stride else min(size, 1) for size, stride in axes]
        total += math.prod(sizes) * tensor.element_size()
    return total


def note_launch(name, read=(), written=()):
    """Add a launch that read and wrote these tensors to each open recording."""
    for recording in open_recordings:
        strided = [tensor for tensor in read if not tensor.is_contiguous()]
        launch = Launch(name, bytes_of(*read), bytes_of(*written), bytes_of(*strided))
        recording.launches.append(launch)


def note_synchronisation(cause):
    for recording in open_recordings:
        recording.synchronisations.append(cause)
