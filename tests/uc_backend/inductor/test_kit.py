"""The conformance kit, on code that is really compiled.

Each dtype and layout of a case costs a compilation of seconds, and the whole kit has thousands. So
these run its checks on a part of its cases. `kitchen check uc.inductor` runs them all.
"""

import pytest

import kitchen.testing
from kitchen.backend import ops
from kitchen.dispatch.meta import dtype_name
from kitchen.testing.suite import samples_of

# Its reference reads the lengths of the sequences on the host.
DECLINED = {"attention_varlen"}
# The kit puts NaN only in floats, and all their inputs are integers or codes.
OF_CODES = {"dequantize_mxfp8", "binned_total"}
SAMPLED = [op.name for op in ops if op.samples and op.name not in DECLINED]


def passes(op, cases, device, checks="*"):
    filters = [f"uc.inductor/{op}/{checks}/{case}" for case in cases]
    report = kitchen.testing.check(*filters, device=device)
    report.assert_passed()
    assert report.counts["declined"] == 0


@pytest.mark.parametrize(
    ("op", "case"),
    [("add_rms_norm", "small.bf16"), ("rotary_", "small.fp16"), ("logp", "small.fp32")],
)
def test_a_few_cases(op, case, device):
    passes(op, [case, f"{case}.*_nan"], device, checks="[mvgn]*")


@pytest.mark.slow
@pytest.mark.parametrize("op", SAMPLED)
def test_every_op_on_its_varied_sample(op, device):
    """The NaN and the infinities need no code of their own."""
    valid = samples_of(ops[op]).valid
    sample = next(s for s in valid if s.varied)
    first, last = (f"{sample.name}.{dtype_name(sample.dtypes[at])}" for at in (0, -1))
    cases = [first, last, f"{last}.transposed"]
    if op == "logp_join":  # Its inputs are written out, and so are those that are not finite.
        cases += ["spoiled.fp32"]
    elif sample.dtypes[-1].is_floating_point and op not in OF_CODES:
        cases += [f"{last}.*_nan", f"{last}.*_inf"]
    passes(op, cases, device, checks="[!o]*")


@pytest.mark.slow
@pytest.mark.parametrize("op", ["swiglu", "rms_norm", "rotary_"])
def test_opcheck(op, device):
    passes(op, ["*"], device, checks="opcheck")
