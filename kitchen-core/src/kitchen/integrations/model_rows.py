"""The benchmark's rows for a whole language model: patched, against stock transformers."""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kitchen.dispatch.selection import NoKernelError
from kitchen.dispatch.tracing import trace
from kitchen.integrations import demo, loading
from kitchen.integrations.patching import patch
from kitchen.testing.benchmark import contest, gauge, matrix_units, targets
from kitchen.testing.benchmark.case import close, kernels_in
from kitchen.testing.benchmark.matrix_units import MATRIX, STOCK
from kitchen.testing.benchmark.peers import FP32, Peer, UnavailableError
from kitchen.testing.benchmark.quantized import BF16_PRODUCT as BF16
from kitchen.testing.benchmark.results import Figure, Result
from kitchen.testing.benchmark.settings import Settings
from kitchen.testing.benchmark.tensors import Tensors
from kitchen.testing.benchmark.timing import wall_clock

#: Takes a model and token ids, and returns the call to time. That returns logits or a loss.
Work = Callable[[Any, Tensor], Callable[[], Tensor]]

# How far a quantized model's logits may be from the float ones, in norm.
_QUANTIZED_AGREEMENT = 0.25

_ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
    "tie_word_embeddings": True,
}


def _load(result: Result) -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError("transformers is not installed")
    try:
        return demo.load(demo.DEFAULT_MODEL).model
    except loading.LoadingError as error:
        result.notes["Kitchen"] = f"the model has random weights, since {error}"
    import transformers

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        config = transformers.LlamaConfig(**_ARCHITECTURE)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _prefill(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    return torch.inference_mode()(lambda: model(ids, use_cache=True).logits)


@torch.inference_mode()
def _decode(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    import transformers

    cache = transformers.DynamicCache()
    options = {loading.cache_argument(model): cache, "use_cache": True, "logits_to_keep": 1}
    model(ids[:, :-1], **options)

    @torch.inference_mode()
    def step() -> Tensor:
        logits = model(ids[:, -1:], **options).logits
        cache.crop(-1)
        return logits

    return step


def _train(model: Any, ids: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Tensor:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@dataclass(frozen=True)
class PatchedRow:
    """A module that is timed patched and stock. Each contender has its own copy."""

    label: str
    tokens: int
    target: targets.Target
    peers: tuple[Peer, ...]
    _: KW_ONLY
    long: bool = False
    headline: bool = False
    has_dtype: bool = True
    quantize: Literal["int8"] | None = None

    def race(
        self,
        loaded: nn.Module,
        work: Callable[[Any, torch.dtype], Callable[[], Tensor]],
        dtype: torch.dtype,
        settings: Settings,
        result: Result,
    ) -> None:
        """Fill in `result`. `work` takes a copy and its dtype, and returns the call to time."""
        device = settings.device

        def copied(wanted: torch.dtype) -> Any:
            model = copy.deepcopy(loaded).to(device)
            # As `from_pretrained` does, this leaves the rotary frequencies in fp32.
            for parameter in model.parameters():
                parameter.data = parameter.data.to(wanted)
            return model

        patched = copied(dtype)
        try:
            patch(patched, deterministic=result.target.deterministic, quantize=self.quantize)
            run = work(patched, dtype)
            with trace() as records:
                held, ours = gauge.peak_if_possible(run, device)
        except NoKernelError as error:  # Only its message names the part that was refused.
            raise UnavailableError(" ".join(str(error).split())) from error
        assert isinstance(ours, Tensor)
        result.kernels = kernels_in(records)
        result.peak_bytes = None if held is None else max(0, held - ours.nbytes)

        field, has_units = {}, matrix_units.apply_to(dtype, device)
        for peer in self.peers:
            if peer.name in settings.without or (peer is MATRIX and not has_units):
                continue
            wanted = {FP32: torch.float32, BF16: torch.bfloat16}.get(peer, dtype)
            model = copied(wanted)
            if peer is BF16:
                patch(model, deterministic=result.target.deterministic)
            stock = work(model, wanted)
            if close(
                stock().float(), ours.float(), _QUANTIZED_AGREEMENT if self.quantize else None
            ):
                restricted = has_units and peer is STOCK
                field[peer.name] = {"": matrix_units.without(stock) if restricted else stock}
            else:
                result.notes[peer.name] = "its results differ from Kitchen's"
        result.failed = not field and any(peer.name in result.notes for peer in self.peers)

        race = contest.long_race if self.long and device.type == "cpu" else contest.race
        # A model's user waits for the host too, so events would leave out part of a step.
        samples, result.peers = race(run, field, wall_clock(device), settings)
        result.kitchen = Figure.of(samples)


@dataclass(frozen=True)
class ModelRow(PatchedRow):
    """One kind of work on one sequence."""

    work: Work

    @property
    def name(self) -> str:
        return f"SmolLM2 {self.label}"

    def describe(self, dtype: torch.dtype) -> str:
        return f"{demo.DEFAULT_MODEL} on one sequence of {self.tokens} tokens"

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        loaded = _load(result).train(self.work is _train)
        ids = Tensors(dtype, settings.device).indices(loaded.config.vocab_size, 1, self.tokens)
        self.race(loaded, lambda model, _: self.work(model, ids), dtype, settings, result)


INT8 = targets.Target(
    "A model with int8 layers", (targets.faster(1, "bf16"),), cpu_only=True, after=targets.DECODING
)

# Without matrix instructions, stock bf16 is several times slower than fp32 on many tokens.
ROWS = [
    ModelRow("prefill 512", 512, targets.MODEL, (FP32, MATRIX), _prefill, long=True),
    ModelRow("training 512", 512, targets.MODEL, (FP32, MATRIX), _train, long=True),
    ModelRow("decode 128", 128, targets.DECODING, (STOCK, FP32, MATRIX), _decode),
    ModelRow("int8 prefill 512", 512, INT8, (BF16, FP32), _prefill, long=True, quantize="int8"),
    ModelRow("int8 decode 128", 128, INT8, (BF16, STOCK), _decode, quantize="int8"),
]
