"""A language model that answers a prompt through Kitchen, for `kitchen demo`."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.dispatch.modes import Level
from kitchen.dispatch.selection import NoKernelError
from kitchen.dispatch.tracing import trace
from kitchen.integrations import loading
from kitchen.integrations.patching import Report, patch, unpatch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Stock and patched runs take turns this often, so that both meet the same load.
TIMING_ROUNDS = 2

_COMPARED_TOKENS = 24
_PRINTABLE = [chr(code) for code in range(32, 127)]


class DemoError(Exception):
    """The demo cannot run as asked. The message says what to change."""


@dataclass(frozen=True)
class Chat:
    """A causal language model, with the way from a prompt to its tokens and back."""

    name: str
    model: Any
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    def answer(self, prompt: str, tokens: int) -> str:
        sequence = self.generate(prompt, tokens).sequences[0].tolist()
        return self.decode(sequence[len(self.encode(prompt)) :])

    def generate(self, prompt: str, tokens: int, **options: Any) -> Any:
        """Add up to `tokens` tokens, each the most likely one, and return all that came of it."""
        ids = torch.tensor([self.encode(prompt)])
        context = getattr(self.model.config, "max_position_embeddings", None)
        if context and ids.shape[1] + tokens > context:
            raise DemoError(
                f"the prompt has {ids.shape[1]} tokens and {tokens} are to follow,"
                f" but {self.name} takes at most {context}"
            )
        options |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True}
        with torch.inference_mode():
            return self.model.generate(ids, max_new_tokens=tokens, do_sample=False, **options)


class Served(NamedTuple):
    op: str
    backend: str
    calls: int


class Answer(NamedTuple):
    """`refusal` says why the model is not in portable mode, if it is not."""

    text: str
    report: Report
    served: list[Served]
    refusal: str | None


class Agreement(NamedTuple):
    """The log-probabilities of an answer's tokens, as they were decoded and in one prefill.

    The speed of decoding is from the median time between two tokens.
    """

    tokens: int
    differing: int
    largest_difference: float
    decode_tokens_per_second: float
    prefill_tokens_per_second: float


def load(name: str) -> Chat:
    """Load a model from a folder, from the hub's cache, or else from the hub."""
    model, tokenizer = loading.load(name)

    def encode(prompt: str) -> list[int]:
        if tokenizer is None or not (ids := loading.encode(tokenizer, prompt)):
            raise DemoError(f"{name!r} has no tokenizer that can read the prompt")
        return ids

    return Chat(name, model, encode, lambda ids: tokenizer.decode(ids, skip_special_tokens=True))


def small_random_chat() -> Chat:
    """Build a small Llama from a config. Its tokens are characters, and its weights random."""
    transformers = loading.import_transformers()
    config = transformers.LlamaConfig(
        vocab_size=len(_PRINTABLE),
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Chat(
        "a small Llama with random weights",
        model.eval(),
        lambda prompt: [(ord(character) - 32) % len(_PRINTABLE) for character in prompt],
        lambda ids: "".join(_PRINTABLE[index] for index in ids),
    )


def answer(chat: Chat, prompt: str, tokens: int) -> Answer:
    """Patch the model, and note which backend serves each op while it answers.

    The mode is portable, unless the model or this installation cannot keep to that.
    """
    try:
        return _answer(chat, prompt, tokens, "portable", None)
    except NoKernelError as error:
        return _answer(chat, prompt, tokens, None, str(error))


def _answer(chat: Chat, prompt: str, tokens: int, level: Level, refusal: str | None) -> Answer:
    report = patch(chat.model, deterministic=level)
    with trace() as calls:
        text = chat.answer(prompt, tokens)
    counts = Counter((call.op, call.backend) for call in calls)
    return Answer(text, report, [Served(*key, count) for key, count in counts.items()], refusal)


class _Clock:
    """A streamer for `generate` that notes when the prompt and each new token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def compare(
    chat: Chat, prompt: str, tokens: int, level: Level, advance: Callable[[str], None]
) -> dict[str, Agreement]:
    """Decode an answer and then prefill it, "stock" and "patched".

    `advance` is called `2 * TIMING_ROUNDS` times.
    """
    tokens = min(max(tokens, 2), _COMPARED_TOKENS)
    runs: dict[str, list[Agreement]] = {"stock": [], "patched": []}
    for _, form in itertools.product(range(TIMING_ROUNDS), runs):
        if form == "patched":
            patch(chat.model, deterministic=level)
        else:
            unpatch(chat.model)
        runs[form].append(_decode_and_prefill(chat, prompt, tokens))
        advance(form)
    return {
        form: found[0]._replace(
            decode_tokens_per_second=max(run.decode_tokens_per_second for run in found),
            prefill_tokens_per_second=max(run.prefill_tokens_per_second for run in found),
        )
        for form, found in runs.items()
    }


def _decode_and_prefill(chat: Chat, prompt: str, tokens: int) -> Agreement:
    clock = _Clock()
    output = chat.generate(prompt, tokens, eos_token_id=None, streamer=clock, output_logits=True)
    read, chosen = output.sequences[:, :-1], output.sequences[0, -tokens:, None]
    with torch.inference_mode():
        chat.model(read[:, :1])  # In deterministic mode, the first call of a kind is checked.
        start = time.perf_counter()
        prefilled = chat.model(read).logits[0, -tokens:]
        seconds = time.perf_counter() - start
    first, second = (
        logits.float().log_softmax(-1).gather(-1, chosen)
        for logits in (torch.cat(output.logits), prefilled)
    )
    steps = [later - earlier for earlier, later in itertools.pairwise(clock.times[1:])]
    return Agreement(
        tokens=tokens,
        differing=int((first != second).sum()),
        largest_difference=float((first - second).abs().max()),
        decode_tokens_per_second=1 / statistics.median(steps),
        prefill_tokens_per_second=read.shape[1] / seconds,
    )
