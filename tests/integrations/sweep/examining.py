"""Compares one patched family with the stock model in float64, and with itself to the bit."""

import contextlib
import copy
import dataclasses
import warnings

import torch
from torch.overrides import TorchFunctionMode

import kitchen
from integrations.conftest import enable_checkpointing
from integrations.sweep import building

LENGTH, PAD, NEW = 9, 3, 3
# On the norm of the difference. Where stock fp32 is itself further off, four times its error.
RESULTS, GRADIENTS = 1e-5, 1e-4


@dataclasses.dataclass
class Finding:
    """What became of a family. `faults` are Kitchen's, and `untried` what the stock code fails."""

    family: str
    unbuilt: str = ""
    ops: list = dataclasses.field(default_factory=list)
    left: list = dataclasses.field(default_factory=list)
    refusal: str = ""
    refused_calls: list = dataclasses.field(default_factory=list)
    untried: list = dataclasses.field(default_factory=list)
    faults: list = dataclasses.field(default_factory=list)


def tokens():
    generator = torch.Generator().manual_seed(2)
    return torch.randint(3, building.VOCABULARY, (3, LENGTH), generator=generator)


def padding():
    """The first row is padded on the left, and the second on the right."""
    mask = torch.ones(3, LENGTH, dtype=torch.int64)
    mask[0, :PAD] = mask[1, -PAD:] = 0
    return mask


@torch.no_grad()
def logits(model, ids, **options):
    return model(input_ids=ids, **options).logits


def plain(model):
    return {"logits": logits(model, tokens())}


def padded(model):
    mask = padding()
    ids = tokens().where(mask == 1, getattr(model.config, "pad_token_id", None) or 0)
    return {"logits": logits(model, ids, attention_mask=mask)[mask == 1]}


def generate(model, ids, mask):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options |= {"max_new_tokens": NEW, "eos_token_id": None, "forced_eos_token_id": None}
    output = model.generate(ids, attention_mask=mask, pad_token_id=0, **options)
    return output.sequences, torch.stack(output.logits, 1)


def generation(model):
    return {"logits": generate(model, tokens()[::2], padding()[::2])[1]}


def training(model):
    """Padded only on the right, where no label is predicted from padding."""
    ids, mask = tokens()[1:], padding()[1:]
    model.zero_grad()
    labels = ids.where(mask == 1, -100)
    loss = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


USES = (plain, padded, generation, training)


class FiniteSoftmax(TorchFunctionMode):
    """Eager attention narrows its mask of float64 to minus infinity. Padding would spread NaN."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.nan_to_num() if getattr(func, "__name__", "") == "softmax" else result


def attempt(use, model):
    """Return None if the stock model cannot do this."""
    try:
        with FiniteSoftmax() if use in (padded, generation) else contextlib.nullcontext():
            results = use(model)
    except Exception:
        return None
    return None if any(each.isnan().any() for each in results.values()) else results


def differences(found, exact, stock):
    """`stock` gives the stock results in fp32. It is only called if they matter."""
    if found.keys() != exact.keys():
        return [f"has a gradient or lacks one for {sorted(found.keys() ^ exact.keys())}"]
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 1e-3 * max(each.norm() for each in exact.values())
    wrong = []
    for name, expected in exact.items():
        bound = (RESULTS if name in ("logits", "loss") else GRADIENTS) * (expected.norm() + floor)
        error = (found[name].double() - expected).norm()
        if not error <= bound and not error <= 4 * (stock()[name].double() - expected).norm():
            wrong.append(f"{name} is off by {error / expected.norm():.1e}")
    return wrong[:3]


def same(first, second):
    bits = (each.flatten().contiguous().view(torch.uint8) for each in (first, second))
    return torch.equal(*bits) and not first.isnan().any()


def in_a_batch(model):
    return same(logits(model, tokens())[1], logits(model, tokens()[1:2])[0])


def left_padding(model):
    found = logits(model, tokens(), attention_mask=padding())[0, PAD:]
    return same(found, logits(model, tokens()[:1, PAD:])[0])


def right_padding(model):
    found = logits(model, tokens(), attention_mask=padding())[1, :-PAD]
    return same(found, logits(model, tokens()[1:2, :-PAD])[0])


def decoding(model):
    text, decoded = generate(model, tokens()[::2], padding()[::2])
    return same(decoded[0], logits(model, text[:1, PAD:-1])[0, -NEW:].float())


def packing(model):
    ids, lengths = tokens()[:1], [PAD, LENGTH - PAD]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    parts = zip(ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
    alone = torch.cat([logits(model, part, position_ids=own) for part, own in parts], 1)
    return same(logits(model, ids, position_ids=positions, use_cache=False), alone)


def checkpointing(model):
    if not model.supports_gradient_checkpointing:
        return True
    model = copy.deepcopy(model).train()
    expected = {name: each.clone() for name, each in training(model).items()}
    enable_checkpointing(model, use_reentrant=False)
    return all(same(each, expected[name]) for name, each in training(model).items())


#: Each property, with the use that the stock model must be capable of.
INVARIANCES = {
    in_a_batch: plain,
    left_padding: padded,
    right_padding: padded,
    decoding: generation,
    packing: plain,
    checkpointing: training,
}


class Examination:
    def __init__(self, family, stock):
        self.finding = Finding(family)
        # Some families keep a state after a call, with which they cannot be copied.
        self.model, half, exact = (copy.deepcopy(stock) for _ in range(3))
        self.stock, self.half = stock, attempt(plain, half.bfloat16())
        exact.double()
        exact.set_experts_implementation("eager")  # PyTorch's grouped product has no float64.
        self.expected, self.ran = {}, set()
        for name, module in exact.named_modules():
            module.register_forward_pre_hook(lambda *unused, name=name: self.ran.add(name))
        for use in USES:
            # A few families mix fp32 into their float64, and fail.
            self.expected[use] = attempt(use, exact) or attempt(use, stock)
            if self.expected[use] is None:
                self.finding.untried.append(use.__name__)
                del self.expected[use]

    def run(self, label, function, *arguments):
        try:
            return function(*arguments)
        except kitchen.NoKernelError:
            if not self.report.deterministic:
                raise
            self.finding.refused_calls.append(label)
        except Exception as error:
            self.finding.faults.append(f"{label} fails with {error!r}")
        return None

    def compare(self, use):
        found = self.run(use.__name__, use, self.model)
        if found is not None:
            mode = self.report.deterministic or "default"
            wrong = differences(found, self.expected[use], lambda: use(self.stock))
            self.finding.faults += [f"{use.__name__} in {mode} mode: {each}" for each in wrong]

    def patched(self):
        self.report = kitchen.patch(self.model)
        half = copy.deepcopy(self.model).bfloat16()
        left = (entry for entry in self.report.left if entry.name in self.ran)
        self.finding.left = sorted({(entry.type, entry.detail) for entry in left})
        with kitchen.trace() as calls:
            for use in self.expected:
                self.compare(use)
        self.finding.ops = sorted({call.op for call in calls if "backward" not in call.op})
        if self.half is not None:
            found = self.run("bf16", plain, half)
            if found and found["logits"].dtype != self.half["logits"].dtype:
                self.finding.faults.append("the logits of bf16 have another dtype")
            if found and (found["logits"].isfinite() != self.half["logits"].isfinite()).any():
                self.finding.faults.append("the logits of bf16 are not finite")

    def deterministic(self):
        try:
            self.report = kitchen.patch(self.model, deterministic="portable")
        except kitchen.NoKernelError as error:
            self.finding.refusal = str(error)
            return
        for use in (plain, training):  # With padding, this mode has other positions by design.
            if use in self.expected:
                self.compare(use)
        for dtype in (torch.float32, torch.bfloat16):
            self.model.to(dtype)
            for holds, use in INVARIANCES.items():
                if use in self.expected and self.run(holds.__name__, holds, self.model) is False:
                    self.finding.faults.append(f"{holds.__name__} changes bits in {dtype}")
        self.finding.refused_calls = sorted(set(self.finding.refused_calls))


def examine(family, **options):
    with warnings.catch_warnings(action="ignore"):
        try:
            examination = Examination(family, building.small(family, **options))
        except building.UnbuildableError as error:
            return Finding(family, unbuilt=str(error))
        assert plain in examination.expected, f"the small {family} does not run"
        examination.patched()
        examination.deterministic()
    return examination.finding
