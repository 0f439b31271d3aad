"""`kitchen.verify`: reads what it is given, runs each cell in turn, and gathers the report."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kitchen.dispatch import modes
from kitchen.dispatch.inputs import InputError, present_device
from kitchen.dispatch.meta import dtype_name
from kitchen.integrations import loading
from kitchen.integrations.patching.tensors import PLAIN_TENSORS
from kitchen.integrations.verification import (
    comparison,
    digests,
    elsewhere,
    judge,
    layouts,
    provenance,
    ranks,
    rollouts,
    running,
    sampling,
    subject,
)
from kitchen.integrations.verification import prompts as prompting
from kitchen.integrations.verification import settings as checked
from kitchen.integrations.verification.comparison import Comparison
from kitchen.integrations.verification.records import File, Record
from kitchen.integrations.verification.report import Cell, Report
from kitchen.integrations.verification.running import Run
from kitchen.integrations.verification.settings import Guarantee, Settings
from kitchen.integrations.verification.subject import Subject
from kitchen.integrations.verification.tokens import Sequence, Tokens
from kitchen.testing import thread_count
from kitchen.testing.progress import Progress, silent

_ANSWER_TOKENS = 16
# Two are inputs, so that `chunked` and `decode` have a place to cut.
_FEWEST_TOKENS = 3


def verify(
    model: File | nn.Module,
    *,
    tokenizer: Any = None,
    prompts: File | Iterable[Any] | None = None,
    prompt_key: str | None = None,
    tokens: int | None = None,
    batch_size: int = 4,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    backends: Iterable[str] | str = (),
    deterministic: Guarantee | None = None,
    stock: bool = False,
    cells: Iterable[str] | str | None = None,
    threads: Iterable[int] | int | None = None,
    tp: Iterable[int] | int = (),
    tolerance: float | None = None,
    rollout: File | Iterable[Mapping[str, Any]] | None = None,
    rollout_tolerance: float = 0.0,
    against: File | Report | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Say whether a model gives the same bits in rollout and in training, however it is run.

    The model answers some prompts. Each cell then scores those sequences in its own way, and must
    give the log-probabilities and the gradients of the canonical run, which takes each alone.

    Args:
        model: A hub name, a folder, or a causal language model of transformers. A model is not
            changed: the cells run a copy that shares its weights.
        tokenizer: For prompts in text, where `model` brings none.
        prompts: A file of text or JSON lines, or a list. A prompt is a text, a list of messages or
            a list of token ids.
        prompt_key: The key that holds the prompt in each JSON object.
        tokens: The length of each answer, by default 16.
        batch_size: The most sequences in one call.
        device: By default the model's own.
        dtype: By default the model's own.
        backends: Allow only these. One that cannot serve makes the report red.
        deterministic: "invariant", the default, or "portable".
        stock: Run the cells on the unpatched model.
        cells: Run only these, besides those that `tp`, `rollout` and `against` ask for.
        threads: The thread counts to try.
        tp: The tensor-parallel degrees to try, each with that many processes.
        tolerance: For the error against the fp32 model. The default depends on the dtype.
        rollout: Token ids and log-probabilities that an engine recorded: a file or a list.
        rollout_tolerance: How far each of those may be off. By default it needs the same bits.
        against: A report to compare with. It brings the sequences, the dtype and the mode.
        progress: Takes the number of steps, and yields a function to call with each one's label.

    Returns:
        The cells, with `.passed`. Print it, or store its `.to_json()` or `.to_html()`.

    Raises:
        ValueError: If an option, a file or the model cannot be used. What fails later is red.
    """
    plan = _Plan(
        cells=checked.cells(cells),
        threads=checked.thread_counts(threads),
        degrees=checked.counts("tp", tp, checked.MOST_RANKS),
        length=checked.count("tokens", _ANSWER_TOKENS if tokens is None else tokens),
        batch_size=checked.count("batch_size", batch_size, least=2),
        tolerance=None if tolerance is None else checked.tolerance("tolerance", tolerance),
        rollouts=[] if rollout is None else rollouts.read(rollout),
        rollout_tolerance=checked.tolerance("rollout_tolerance", rollout_tolerance),
        other=None if against is None else elsewhere.read(against),
    )
    backends = checked.names("backends", backends)
    for name, given, needs, present in (
        ("prompt_key", prompt_key is not None, "`prompts`", prompts is not None),
        ("rollout_tolerance", rollout_tolerance, "`rollout`", plan.rollouts),
        ("threads", threads is not None, "the cell threads", "threads" in plan.cells),
        ("tolerance", tolerance is not None, "the cell accuracy", "accuracy" in plan.cells),
        ("backends", backends, "a patched model, not `stock`", not stock),
        ("deterministic", deterministic, "a patched model, not `stock`", not stock),
    ):
        if given and not present:
            raise InputError(f"`{name}` is given, but needs {needs}")
    if not (plan.cells or plan.degrees or plan.rollouts or plan.other):
        raise InputError("`cells` is empty, and nothing else is asked for")
    dtype = None if dtype is None else checked.dtype(dtype)
    level = None if deterministic is None else checked.guarantee(deterministic)
    if plan.other is not None:
        _check_against(plan.other, prompts is not None or tokens is not None, dtype, bool(stock))
        dtype, level = plan.other.dtype, level or plan.other.deterministic
    if modes.guarantee().name == "PORTABLE":  # Nothing inside can weaken it.
        if deterministic is not None and level != "portable":
            raise InputError(
                "`deterministic` is 'invariant', but KITCHEN_DETERMINISTIC or a `with` block has"
                " asked for 'portable'"
            )
        level = "portable"
    device = None if device is None else present_device(device)
    texts = [] if prompts is None else prompting.read(prompts, prompt_key)

    with _plain_torch(), loading.quietly():
        name, source, own_tokenizer = _loaded(model, dtype)
        device = device or next(source.parameters()).device
        settings = Settings(device, backends, level or "invariant", bool(stock))
        verification = _Verification(source, dtype, settings, plan)
        encoded = verification.encoded(texts, own_tokenizer if tokenizer is None else tokenizer)
        steps = verification.steps(len(encoded))
        with (progress or silent)(steps) as advance:
            return verification.run(name, encoded, advance)


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """The caller's modes of PyTorch must not decide what is verified."""
    # A default device is a function mode, which slows each call down.
    on_host = torch.get_default_device().type == "cpu"
    host = contextlib.nullcontext() if on_host else torch.device("cpu")
    with host, torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
        yield


def _check_against(
    other: elsewhere.Other, has_prompts: bool, dtype: torch.dtype | None, stock: bool
) -> None:
    if has_prompts:
        raise InputError("`against` brings its own sequences, so leave `prompts` and `tokens` out")
    if dtype is not None and dtype != other.dtype:
        raise InputError(
            f"`dtype` is {dtype_name(dtype)}, but {other.place} was made in"
            f" {dtype_name(other.dtype)}"
        )
    if stock != (other.deterministic is None):
        how = "without" if stock else "with"
        raise InputError(f"{other.place} was made {how} `stock`, so this run must be too")


def _loaded(model: File | nn.Module, dtype: torch.dtype | None) -> tuple[str, nn.Module, Any]:
    if isinstance(model, str | os.PathLike):
        try:
            source, tokenizer = loading.load(os.fspath(model), dtype)
        except loading.LoadingError as error:
            raise InputError(str(error)) from error
        return os.fspath(model), _usable(source), tokenizer
    source = _usable(model)
    return source.config.name_or_path or type(source).__name__, source, None


def _usable(model: Any) -> Any:
    find_head = getattr(model, "get_output_embeddings", None)
    config = getattr(model, "config", None)
    if not find_head or find_head() is None or getattr(config, "is_encoder_decoder", False):
        raise InputError(
            "`model` must be a hub name, a folder or a causal language model of transformers,"
            f" but is a {type(model).__name__}"
        )
    for name, weight in model.named_parameters():
        if weight.is_meta or type(weight) not in PLAIN_TENSORS:
            what = "on the meta device" if weight.is_meta else f"a {type(weight).__name__}"
            raise InputError(f"`model` must have plain, loaded weights, but {name} is {what}")
    for name, module in model.named_modules():
        if "_orig_mod" in module._modules:
            raise InputError(
                f"{name or '`model`'} is wrapped by torch.compile, but the cells run eager code:"
                " give its `_orig_mod` instead"
            )
    return model


@dataclasses.dataclass(frozen=True)
class _Plan:
    cells: tuple[str, ...]
    threads: tuple[int, ...]
    degrees: tuple[int, ...]
    length: int
    batch_size: int
    tolerance: float | None
    rollouts: list[rollouts.Rollout]
    rollout_tolerance: float
    other: elsewhere.Other | None


class _Verification:
    """One call of `verify`. A step of its progress is one sequence in one cell."""

    def __init__(
        self, source: nn.Module, dtype: torch.dtype | None, settings: Settings, plan: _Plan
    ) -> None:
        self._source, self._settings, self._plan = source, settings, plan
        sizes: Counter[torch.dtype] = Counter()
        for weight in source.parameters():
            sizes[weight.dtype] += weight.numel() * weight.is_floating_point()
        own = sizes.most_common(1)[0][0]
        self._dtype = checked.dtype(dtype or own, "the model's dtype, unless `dtype` is given,")
        # Adapters and norms may be kept in fp32 on purpose, so only another dtype casts them.
        self._cast = None if self._dtype == own else self._dtype
        self._threads = plan.threads if "threads" in plan.cells else ()
        self._layouts = [name for name in layouts.BY_CELL if name in plan.cells]
        self._advance: Callable[[str], None] = lambda label: None
        self._sequences = 0
        self._notes: list[str] = []

    def encoded(self, texts: list[Record], tokenizer: Any) -> list[tuple[int, ...]]:
        """Return the prompts' tokens, once it is clear that the model can take all sequences."""
        model: Any = self._source
        plan, vocabulary = self._plan, model.get_input_embeddings().weight.shape[0]
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if plan.other is None:
            prompts, added = prompting.encoded(texts, tokenizer, vocabulary), plan.length
        else:
            prompts, added = [Record(plan.other.place, s.ids) for s in plan.other.sequences], 0
        for prompt in prompts:
            if len(prompt.value) + added < _FEWEST_TOKENS:
                raise prompt.mistake(
                    f"with its answer it has {len(prompt.value) + added} tokens, but needs"
                    f" {_FEWEST_TOKENS} to be cut into chunks"
                )
        recorded = [(Record(each.place, each.sequence.ids), 0) for each in plan.rollouts]
        for record, more in [*((prompt, added) for prompt in prompts), *recorded]:
            if (highest := max(record.value)) >= vocabulary:
                raise record.mistake(
                    f"it has the token id {highest}, but the model's end at {vocabulary - 1}"
                )
            if context and len(record.value) + more - 1 > context:
                following = f" and {more} are to follow" if more else ""
                raise record.mistake(
                    f"it has {len(record.value)} tokens{following}, but the model reads at most"
                    f" {context}"
                )
        return [prompt.value for prompt in prompts]

    def steps(self, sequences: int) -> int:
        plan = self._plan
        stages = 1 + (plan.other is None) + ("accuracy" in plan.cells)
        stages += len(self._layouts) + len(self._threads) + len(plan.degrees)
        return stages * sequences + len(rollouts.judged(plan.rollouts))

    @contextlib.contextmanager
    def _stage(self, label: str, steps: int | None = None) -> Iterator[Callable[[int], None]]:
        """Advance by just so many steps, whether the work fails early or runs twice."""
        left = self._sequences if steps is None else steps

        def advance(count: int) -> None:
            nonlocal left
            for _ in range(min(count, left)):
                left -= 1
                self._advance(label)

        yield advance
        advance(left)

    def run(
        self, name: str, prompts: list[tuple[int, ...]], advance: Callable[[str], None]
    ) -> Report:
        source, settings, plan = self._source, self._settings, self._plan
        self._advance, self._sequences = advance, len(prompts)
        weights = digests.of_weights(source, self._cast)
        about = provenance.describe(name, source, weights, self._dtype, settings, plan.batch_size)
        here, cells = self._in_this_process(prompts)
        gc.collect()  # The judge and the ranks need the device's memory.
        if settings.device.type != "cpu":
            with contextlib.suppress(RuntimeError):  # The cells already tell of a device's fault.
                torch.get_device_module(settings.device).empty_cache()
        if plan.degrees:
            cells += self._in_ranks(here)
        if "accuracy" in plan.cells:
            cells.append(self._accuracy(here))
        if plan.other is not None:
            cells.append(elsewhere.cell(plan.other, here, about["model"]))
        notes = (*self._notes, *self._qualifications(cells, about))
        canonical = provenance.canonical(here.tokens, here.canonical)
        return Report({cell.name: cell for cell in cells}, notes, about, canonical)

    def _in_this_process(self, prompts: list[tuple[int, ...]]) -> tuple[Comparison, list[Cell]]:
        settings, plan = self._settings, self._plan
        model, obstacles = self._subject()
        tokens = Tokens(plan.other.sequences if plan.other else self._answered(model, prompts))

        def run(label: str, layout: layouts.Layout, trains: bool, on: Tokens = tokens) -> Run:
            with self._stage(label, len(on.sequences)) as advance:
                if model is None:
                    return Run(problems=list(obstacles))
                batches, scores_only = layout(on, plan.batch_size), on is not tokens
                return running.attempt(model, on, batches, trains, advance, scores_only)

        canonical = run("canonical", layouts.canonical, True)
        if model and model.refusal:
            canonical.problems.append(model.refusal)
        types = {name: type(module).__name__ for name, module in self._source.named_modules()}
        here = Comparison(canonical, tokens, types, settings)
        cells = [here.alone("canonical", canonical)]
        for name in self._layouts:
            tolerance = comparison.CHUNKED_GRADIENTS[self._dtype] if name == "chunked" else None
            found = run(name, layouts.BY_CELL[name], trains=name != "decode")
            cells.append(here.bitwise(name, found, tolerance))
        for count in self._threads:
            with thread_count.set_to(count):
                found = run(f"threads={count}", layouts.canonical, True)
            cells.append(here.bitwise(f"threads={count}", found))
        if judged := rollouts.judged(plan.rollouts):
            theirs = Tokens(each.sequence for each in judged)
            found = run("rollout", layouts.canonical, True, theirs)
            cells.append(here.rollout(found, judged, plan.rollout_tolerance, theirs))
        return here, cells

    def _subject(self) -> tuple[Subject | None, list[str]]:
        """Return the model to run, or else why there is none."""
        if missing := comparison.missing_backends(self._settings):
            return None, missing
        try:
            model = subject.on(self._source, self._settings.device, self._cast)
            return subject.prepared(model, self._settings), []
        except Exception as error:  # Such as a device that is too small. It makes the cells red.
            return None, [running.could_not_run(error)]

    def _answered(self, model: Subject | None, prompts: list[tuple[int, ...]]) -> list[Sequence]:
        plan = self._plan
        with self._stage("answering") as advance:
            try:
                if model is not None:
                    return sampling.answered(model, prompts, plan.length, plan.batch_size, advance)
            except Exception as error:  # The cells will show what fails, and what does not.
                cause = running.could_not_run(error).partition("\n")[0]
                self._notes.append(f"The answers repeat the prompts. As for sampling, {cause}")
            return sampling.repeated(prompts, plan.length)

    def _in_ranks(self, here: Comparison) -> list[Cell]:
        cells = []
        job = ranks.Job(self._settings, here.tokens, self._plan.batch_size)
        with ranks.Launcher(self._source, self._cast, job) as launcher:
            for degree in self._plan.degrees:
                with self._stage(f"tp={degree}"):
                    missing = comparison.missing_backends(self._settings)
                    outcome = ranks.failed(*missing) if missing else launcher.run(degree)
                for name, runs in zip(ranks.cell_names(degree), outcome, strict=True):
                    judged = [here.bitwise(name, run) for run in runs]
                    cells.append(next((cell for cell in judged if not cell.passed), judged[0]))
        return cells

    def _accuracy(self, here: Comparison) -> Cell:
        source, tokens, trains = self._source, here.tokens, here.canonical.gradients is not None
        with self._stage("accuracy") as advance:
            if here.canonical.logprobs is None:
                return Cell("accuracy", (comparison.NO_CANONICAL,))
            try:
                exact = judge.run(source, self._cast, self._settings, tokens, trains, advance)
            except Exception as error:  # It makes the cell red.
                return Cell("accuracy", (running.could_not_run(error),))
        tolerance = self._plan.tolerance
        tolerance = comparison.ACCURACY[self._dtype] if tolerance is None else tolerance
        cell = here.accuracy(exact, tolerance)
        if not cell.passed and not self._settings.stock:
            self._note_stock_accuracy(here, exact, tolerance)
        return cell

    def _note_stock_accuracy(self, here: Comparison, exact: Run, tolerance: float) -> None:
        """Tell a fault of Kitchen's from a model that its dtype does not suit."""
        settings, tokens = dataclasses.replace(self._settings, stock=True), here.tokens
        try:
            model = Subject(subject.on(self._source, settings.device, self._cast), settings)
        except Exception as error:  # A note must not cost the report.
            self._notes.append(f"As for the stock model, {running.could_not_run(error)}")
            return
        trains = exact.gradients is not None
        run = running.attempt(model, tokens, layouts.canonical(tokens, 1), trains, lambda _: None)
        cell = dataclasses.replace(here, canonical=run).accuracy(exact, tolerance)
        if found := cell.logprobs:
            self._notes.append(
                f"For comparison, the stock model's log-probabilities in {dtype_name(self._dtype)}"
                f" are {found.rms:.2g} from fp32 in root mean square, and {found.largest:.2g} at"
                " most."
            )
        if gradients := cell.gradients:
            self._notes.append(
                f"Its gradients have relative errors of {gradients.median_error:.2g} in the median,"
                f" and {gradients.error:.2g} at most."
            )

    def _qualifications(self, cells: list[Cell], about: dict[str, Any]) -> Iterator[str]:
        plan = self._plan
        if subject.has_dropout(self._source):
            yield "The model has dropout, which was set to 0 here. Training must do the same."
        for cell in cells:
            if (found := cell.gradients) and found.passed and found.differing:
                yield (
                    f"The gradients of {cell.name} hold only within tolerance: {found.differing} of"
                    f" {found.parameters} have other bits, with a relative error of up to"
                    f" {found.error:.2g} where {found.tolerance:g} is allowed."
                )
        if (threads := about["machine"]["threads"]) in self._threads:
            yield f"The canonical run has that many threads too, so threads={threads} repeats it."
        if left_out := rollouts.left_out(plan.rollouts):
            yield f"Not judged: the rollout has null for {left_out} of its answers' tokens."
        if plan.other and not plan.other.passed:
            yield "The other report is itself red."
        if plan.other and plan.other.setup == elsewhere.setup(about, cells[0].served):
            yield (
                "The other report has the same machine, versions, device and kernels, so `against`"
                " shows only that the run repeats."
            )
