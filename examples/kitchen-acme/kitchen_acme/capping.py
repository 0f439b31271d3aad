from torch import Tensor

from kitchen.backend import Backward, Op, Saved, TensorMeta, widen


def reference(x: Tensor, cap: float) -> Tensor:
    return (cap * (widen(x) / cap).tanh()).to(x.dtype)


def check(x: TensorMeta, cap: float) -> TensorMeta:
    if not 0 < cap < float("inf"):
        raise ValueError(f"`cap` is {cap}, but must be finite and above 0")
    return x.dense()


def gradients(saved: Saved, grad: Tensor) -> dict[str, Tensor]:
    return {"x": (grad / (widen(saved.x) / saved.cap).cosh().square()).to(grad.dtype)}


backward = Backward(gradients, saves=("x",))
samples = "kitchen_acme.samples:SOFTCAP"
softcap_op = Op("softcap", reference=reference, check=check, backward=backward, samples=samples)


@softcap_op.function
def softcap(x: Tensor, cap: float = 30.0) -> Tensor:
    return softcap_op.call(x, cap)
