from torch import Tensor

from kitchen.backend import TensorMeta

class Kernel: ...

class Launch:
    def __init__(
        self,
        kernel: Kernel,
        inputs: tuple[TensorMeta | None, ...],
        outputs: tuple[TensorMeta | None, ...],
        scalars: tuple[float | None, ...],
        /,
    ) -> None: ...
    def __call__(self, *tensors: Tensor | None) -> None: ...

def instruction_sets() -> list[str]: ...
def find(instruction_set: str, name: str, /) -> Kernel: ...
def use_thread_pool(parallel_for: int, thread_count: int, /) -> None: ...
