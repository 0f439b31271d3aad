"""The kit's own behaviour: what it reports, its filters, new ops, digests and its command."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.backend import (
    PORTABLE,
    Backend,
    Kernel,
    Op,
    dtypes,
    hookimpl,
    multiple_of,
    ops,
    register,
    unit_stride,
    unregister,
    widen,
)
from kitchen.cli import main
from kitchen.testing import (
    Accuracy,
    Channels,
    Input,
    Invalid,
    Sample,
    Samples,
    Tokens,
    check,
    record_digests,
    samples_of,
)

right_silu = ops.silu.reference


def wrong_silu(x):
    return right_silu(x) * 1.01


def test_a_backend_without_kernels_fails(vendor):
    vendor()
    (failure,) = check("vendor").failures
    assert (failure.id, failure.detail[:14]) == ("vendor", "it ran nothing")


def test_a_backend_that_declines_everything_fails(vendor):
    vendor(Kernel(ops.silu, wrong_silu, accepts=dtypes(among=[torch.float64])))
    report = check("vendor", checks=["values", "invalid"])
    assert [f.detail for f in report.failures] == [
        "it ran nothing: its kernels declined every case"
    ]
    assert report.kernels["vendor", "silu"].declined["x is bf16, not fp64"] > 0


def test_an_unavailable_backend_fails_if_it_is_named(vendor):
    vendor(probe=lambda: "no driver")
    assert [failure.detail for failure in check("vendor").failures] == [
        "it is unavailable: no driver"
    ]
    assert check("*/silu/values/small.fp32").passed


def test_a_backend_for_another_device_fails_if_it_is_named(vendor):
    vendor(Kernel(ops.silu, right_silu), devices=("cuda",))
    assert [failure.detail for failure in check("vendor").failures] == ["it serves cuda, not cpu"]


def test_declined_cases_are_reported_and_not_counted_as_passed(vendor):
    vendor(Kernel(ops.silu, right_silu, accepts=unit_stride("x")))
    report = check("vendor/silu/values")
    by_case = {outcome.case: outcome for outcome in report.outcomes}
    assert report.passed
    assert by_case["small.bf16"].served == ("silu",)
    assert by_case["small.bf16.stepped"].status == "declined"
    assert by_case["small.bf16.stepped"].detail == "x has stride 2 on axis -1, not 1"


def test_required_samples_can_be_demanded(vendor):
    vendor(
        Kernel(ops.silu, right_silu, accepts=multiple_of("x", size=8)),
        Kernel(ops.silu_backward, ops.silu_backward.reference),
    )
    assert check("vendor", checks="values").passed
    report = check("vendor", ops=["silu", "gelu"], checks="values", require_samples=True)
    failed = {failure.id for failure in report.failures}
    assert {f for f in failed if "/silu/" in f} == {
        f"vendor/silu/required/tail.{dtype}" for dtype in ("fp32", "fp16", "bf16")
    }
    assert "vendor/gelu/required/qwen3.bf16" in failed
    assert not check("vendor/silu/required/tail.bf16").passed


def test_required_samples_include_the_backward_pass(vendor):
    vendor(Kernel(ops.silu, right_silu, name="c"))
    for name in ("vendor", "vendor.c"):
        (failure,) = check(f"{name}/silu/required/qwen3.bf16").failures
        assert "no kernel for silu_backward" in failure.detail


def test_each_kernel_of_a_backend_is_tested_whatever_its_priority(vendor):
    vendor(
        Kernel(ops.silu, wrong_silu, priority=1),
        Kernel(ops.silu, right_silu, name="best", priority=3),
        Kernel(ops.silu, wrong_silu, name="spare", priority=2),
    )
    report = check("vendor/silu/values/small.fp32")
    statuses = {outcome.kernel: outcome.status for outcome in report.outcomes}
    assert statuses == {"vendor": "failed", "vendor.best": "passed", "vendor.spare": "failed"}
    assert check("vendor.best/silu/values").passed
    assert "conformance_kit" not in [info.name for info in kitchen.backends()]


def test_a_backward_op_brings_the_ops_that_reach_it(vendor):
    vendor(Kernel(ops.rms_norm_backward, ops.rms_norm_backward.reference))
    report = check("vendor/*/gradients/small.bf16", ops="rms_norm_backward")
    assert [(o.op, o.served) for o in report.outcomes] == [
        ("rms_norm", ("rms_norm_backward",)),
        ("add_rms_norm", ("rms_norm_backward",)),
    ]


def test_an_id_runs_its_case_alone(vendor):
    vendor(Kernel(ops.silu, wrong_silu))
    failure = check("vendor", checks="values").failures[7]
    assert check(failure.id).outcomes == [failure]
    with pytest.raises(AssertionError, match=failure.id):
        check(failure.id).assert_passed()


@pytest.mark.parametrize(
    ("filters", "options", "message"),
    [
        (["nobody"], {}, "no backend is named 'nobody'"),
        (["reference/nothing"], {}, "'nothing' is not a Kitchen op"),
        (["reference/silu/speed"], {}, "no check is named 'speed'"),
        (["reference//values"], {}, "must be KERNEL"),
        (["*/silu/values/absent"], {}, "select nothing"),
        ([], {"device": "nowhere"}, "`device` is 'nowhere', but must be a device that is here"),
        ([], {"device": "meta"}, "a device that is here, and computes"),
    ],
)
def test_bad_arguments(filters, options, message):
    with pytest.raises(ValueError, match=message):
        check(*filters, **options)


def test_the_kit_refuses_deterministic_mode():
    with kitchen.deterministic(), pytest.raises(ValueError, match="deterministic mode is on"):
        check("reference")


def test_the_callers_modes_change_nothing():
    expected = check("reference/swiglu/gradients/small.*").outcomes
    with torch.no_grad(), kitchen.use("torch"):
        assert check("reference/swiglu/gradients/small.*").outcomes == expected


# An op of a third party, with an index and a mask.


def _pick(table: torch.Tensor, ids: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
    return torch.where(keep[..., None], table[ids], 0)


def _check_pick(table, ids, keep):
    if table.ndim != 2 or table.shape[0] != 11 or keep.shape != ids.shape:
        raise ValueError("`table` must be [11, width], and `keep` like `ids`")
    return table.contiguous((*ids.shape, table.shape[1]), table.dtype, table.device)


pick_op = Op("kit_pick", family="kit", reference=_pick, check=_check_pick)


@pick_op.function
def kit_pick(ids, weight, keep):
    return pick_op.call(weight, ids, keep)


_TOKENS = (Tokens("tokens", 5),)
_ARGUMENTS = {
    "ids": Input(_TOKENS, torch.int64, below=11),
    "weight": Input((11, Channels("width", 8))),
    "keep": Input(_TOKENS, torch.bool, below=2),
}
_FLAT = {**_ARGUMENTS, "weight": Input((11,))}


@pytest.fixture
def describe_pick(monkeypatch, tmp_path):
    """Give the op its samples until the test ends. Return the file of its digests."""

    def describe(**changes):
        samples = Samples(
            [Sample("small", kit_pick, _ARGUMENTS, varied=True)],
            Accuracy(forward=0),
            invalid=[Invalid("flat", kit_pick, _FLAT, ValueError, "must be [11, width]")],
            digests=tmp_path / "digests.json",
        )
        module = type(sys)("kit_samples")
        module.pick = dataclasses.replace(samples, **changes)
        monkeypatch.setitem(sys.modules, "kit_samples", module)
        monkeypatch.setattr(pick_op, "samples", "kit_samples:pick")
        return samples.digests

    return describe


def test_a_new_op_from_nothing_stored_to_portable(vendor, describe_pick):
    path = describe_pick()
    vendor(Kernel(pick_op, _pick, guarantee=PORTABLE))
    unrecorded = check("vendor").failures
    assert {failure.check for failure in unrecorded} == {"portable"}
    assert "no digests are stored" in unrecorded[0].detail

    assert record_digests("vendor") == [path]
    assert json.loads(path.read_text())["format_version"] == 1
    assert check("vendor", checks="portable").passed

    louder = {**_ARGUMENTS, "weight": Input((11, 8), spread=2)}
    describe_pick(valid=[Sample("small", kit_pick, louder)])
    assert "the sample has changed" in check("vendor", checks="portable").failures[0].detail


def test_stored_bits_are_not_replaced(vendor, describe_pick):
    path = describe_pick()
    vendor(Kernel(pick_op, _pick, guarantee=PORTABLE))
    record_digests("vendor", ops=pick_op)
    recorded = path.read_text()
    record_digests("vendor")
    assert path.read_text() == recorded

    promised = re.sub(r'("0": ")\w+', r"\g<1>0", recorded)
    assert promised != recorded
    path.write_text(promised)
    with pytest.raises(ValueError, match="gives other bits for kit_pick/"):
        record_digests("vendor")
    assert path.read_text() == promised


def test_wrong_results_are_not_recorded(vendor, describe_pick):
    path = describe_pick()
    vendor(Kernel(pick_op, lambda table, ids, keep: table[ids], guarantee=PORTABLE))
    with pytest.raises(ValueError, match="digests must be right results"):
        record_digests("vendor")
    assert not path.exists()


def test_a_claim_that_no_sample_reaches_fails(vendor):
    vendor(Kernel(pick_op, _pick, guarantee=PORTABLE), Kernel(ops.silu, right_silu))
    report = check("vendor", checks=["values", "portable"])
    assert [failure.id for failure in report.failures] == ["vendor/kit_pick/portable"]


def _narrow(x: torch.Tensor) -> torch.Tensor:
    return x.float().sin().to(x.dtype)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return (widen(x).sin() + torch.zeros_like(x, dtype=torch.float32)).to(x.dtype)


narrow_op = Op("kit_narrow", reference=_narrow, check=lambda x: x.dense())
wide_op = Op("kit_wide", reference=_wide, check=lambda x: x.dense())


class Owner:
    """A plugin from the package that defines the ops above."""

    KITCHEN_API = 1

    def __init__(self, op):
        self.kernels = [Kernel(op, op.reference)]

    @hookimpl
    def kitchen_backend(self):
        return Backend("owner", devices=("cpu",), priority=1, kernels=lambda: self.kernels)


@pytest.fixture
def own(monkeypatch):
    def register_op(op, accuracy=None):
        if accuracy:
            module = type(sys)("own_samples")
            module.samples = Samples([Sample("small", op.call, {"x": Input((9,))})], accuracy)
            monkeypatch.setitem(sys.modules, "own_samples", module)
            monkeypatch.setattr(op, "samples", "own_samples:samples")
            monkeypatch.setitem(op.functions, "call", op.call)
        plugin = Owner(op)
        plugin.kernels.append(Kernel(ops.silu, right_silu))
        register(plugin, "owner")
        report = check("owner", ops=[op, "silu"], checks=["values", "gradients"])
        return {failure.id: failure.detail for failure in report.failures}

    yield register_op
    unregister("owner")


def test_a_plugins_own_op_needs_samples(own):
    assert own(wide_op)["owner/kit_wide"].startswith("no sample calls this op")


def test_a_reference_that_leaves_fp64_is_no_oracle(own):
    assert "rounds fp64 to fp32 in `float`" in own(narrow_op, Accuracy(4))["owner/kit_narrow"]


@pytest.mark.parametrize(
    ("op", "exact"), [(wide_op, None), (narrow_op, lambda given: given.x.sin())]
)
def test_an_oracle_in_fp64_passes(own, op, exact):
    assert own(op, Accuracy(4, exact=exact)) == {}


def test_an_op_is_a_family_of_its_own_by_default():
    assert (wide_op.family, pick_op.family) == ("kit_wide", "kit")


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        (Invalid("fine", kit_pick, _ARGUMENTS, ValueError, ""), "it was accepted"),
        (Invalid("type", kit_pick, _FLAT, TypeError, "`table`"), "but must raise TypeError"),
        (Invalid("text", kit_pick, _FLAT, ValueError, "other words"), "with 'other words'"),
    ],
)
def test_an_invalid_input_must_raise_just_its_error(describe_pick, invalid, message):
    describe_pick(invalid=[invalid])
    (failure,) = check("reference/kit_pick/invalid").failures
    assert message in failure.detail


def test_a_spec_with_the_wrong_layout_fails(monkeypatch):
    monkeypatch.setattr(ops.silu, "check", lambda x: x.contiguous(x.shape, x.dtype, x.device))
    (failure,) = check("reference/silu/layout/small.fp32.transposed").failures
    assert "must have the axis order" in failure.detail


def test_a_product_that_takes_the_layout_of_its_input_fails(monkeypatch):
    right = ops.linear.check

    def like_x(x, *others):
        return right(x, *others)._replace(strides=x.strides).dense()

    monkeypatch.setattr(ops.linear, "check", like_x)
    (failure,) = check("reference/linear/layout/small.fp32.transposed").failures
    assert "must be row-major" in failure.detail


def test_opcheck_finds_a_write_that_the_schema_lacks(vendor):
    vendor(Kernel(ops.silu, lambda x: right_silu(x.data.add_(1))))
    (failure,) = check("vendor/silu/opcheck").failures
    assert "test_schema" in failure.detail


def test_in_place_rules_can_fail(monkeypatch):
    monkeypatch.setattr("kitchen.dispatch.overlap.overlaps", lambda *arguments: False)
    failures = check("reference/rope_/in_place/small.fp32.*").failures
    assert "small.fp32.xq_overlaps_xk" in {failure.case for failure in failures}
    assert all("_overlaps_" in failure.case for failure in failures)


# The samples


CORE = [op for op in ops if op.samples and op.samples.startswith("kitchen.")]


@pytest.mark.parametrize("op", CORE, ids=lambda op: op.name)
def test_samples_cover_every_spelling(op):
    samples = samples_of(op)
    required = {sample.function for sample in samples.valid if sample.required}
    assert required == set(op.functions.values())
    assert any(sample.varied for sample in samples.valid)
    assert samples.invalid


def test_every_public_op_has_samples():
    own = [op for op in ops if op.reference.__module__.startswith("kitchen.")]  # Not a plugin's.
    assert [op for op in own if op.functions] == CORE


def test_flops():
    x = torch.ones(2, 3, 4, 8)
    with kitchen.trace() as calls:
        kitchen.apply_rope_(x, x[:, :, :2].clone(), torch.ones(4, 2, 2))
    assert samples_of(ops.rope_).flops(calls[0].call) == 3 * (192 + 96)


@pytest.mark.parametrize(
    ("function", "shapes", "options", "flops"),
    [
        (kitchen.linear, [(2, 3, 8), (5, 8)], {}, 2 * 6 * 5 * 8),
        (kitchen.gemm, [(3, 8), (2, 8, 5)], {}, 2 * 6 * 5 * 8),
        (kitchen.attention, [(2, 4, 3, 8), (2, 1, 5, 8), (2, 1, 5, 6)], {}, 2 * 8 * 15 * 14),
        (kitchen.attention, [(1, 1, 3, 8), (1, 1, 5, 8), (1, 1, 5, 6)], {"causal": True}, 24 * 14),
        (kitchen.attention, [(1, 1, 5, 8), (1, 1, 3, 8), (1, 1, 3, 6)], {"causal": True}, 12 * 14),
    ],
)
def test_flops_of_products(function, shapes, options, flops):
    with kitchen.trace() as calls:
        function(*map(torch.ones, shapes), **options)
    assert samples_of(calls[0].call.op).flops(calls[0].call) == flops


def test_indices_follow_a_resized_axis_and_keep_their_holes():
    vocabulary = Channels("vocabulary", 1000)
    arguments = {
        "logits": Input((60, vocabulary)),
        "targets": Input((60,), torch.int64, below=vocabulary, holes=(3, -100)),
    }
    built = Sample("any", kitchen.logp, arguments).build(torch.float32, sizes={"vocabulary": 3})
    assert set(built["targets"].tolist()) == {-100, 0, 1, 2}
    assert (built["targets"] == -100).tolist() == [False, True, False] * 20


def test_packed_inputs_are_views_of_one_buffer():
    (sample,) = [s for s in samples_of(ops.rope).valid if s.name == "packed_gqa"]
    arguments = sample.build(torch.bfloat16)
    q, k = arguments["xq"], arguments["xk"]
    assert q.stride() == k.stride() == (3 * 15 * 64, 64, 15 * 64, 1)
    assert k.data_ptr() - q.data_ptr() == 9 * 64 * 2
    assert torch.equal(k, sample.values(torch.bfloat16)["xk"])


def test_data_does_not_depend_on_the_seed_of_pytorch():
    sample = Sample("any", kitchen.silu, {"x": Input((20_000,), mean=5, spread=2)})
    state = torch.get_rng_state()
    x = sample.build(torch.float32)["x"]
    assert torch.equal(torch.get_rng_state(), state)
    assert (x.mean().item(), x.std().item()) == pytest.approx((5, 2), abs=0.05)


# The command


def test_command_prints_a_filter_that_pastes_back(vendor, capsys):
    vendor(Kernel(ops.silu, wrong_silu))
    assert main(["check", "vendor", "--op", "silu", "--check", "values"]) == 1
    _, _, again = capsys.readouterr().out.partition("To run one again: kitchen ")
    assert main([*again.splitlines()[0].split(), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed["counts"] == {"passed": 0, "failed": 1, "declined": 0}
    assert printed["failures"][0]["id"] == "vendor/silu/values/small.fp32"


def test_command_shows_what_ran_and_what_was_declined(capsys):
    assert main(["check", "torch/layer_norm/values"]) == 0
    assert "like x" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    [["nobody"], ["--check", "speed"], ["--record-digests"], ["reference", "--record-digests"]],
)
def test_command_refuses_a_mistake(arguments, capsys):
    assert main(["check", *arguments]) == 2
    assert capsys.readouterr().err.startswith("kitchen: error: ")


def test_pytest_fails_for_a_backend_that_cannot_run(monkeypatch):
    monkeypatch.setenv("KITCHEN_DISABLE", "torch")
    tests = Path(__file__).with_name("test_backends.py")
    command = [sys.executable, "-m", "pytest", "--backend", "torch", "--collect-only", tests]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--backend torch is disabled" in result.stderr
