"""Which calls follow the tuning file, and who overrules it."""

import json
import os
import subprocess
import sys

import pytest
import torch

import kitchen
from kitchen.backend import INVARIANT, PORTABLE, Predicate, TensorMeta, multiple_of, ops
from kitchen.dispatch.explain import describe_call
from kitchen.testing import thread_count
from kitchen.tuning.nearness import REACH, place_of

pytestmark = pytest.mark.filterwarnings("error")


def test_a_winner_serves_at_once_and_after_a_restart(tuned, served, restart):
    assert served(32, 16) == "quick"
    restart()
    assert served(32, 16) == "quick"


def test_a_winner_serves_near_shapes_only(tuned, served):
    near = [(16, 16), (33, 16), (64, 16), (32, 24), (4, 8, 16)]
    far = [(15, 16), (65, 16), (32, 33), (1, 16), (512,)]
    assert [served(*shape) for shape in near + far] == ["quick"] * 5 + ["usual"] * 5


@pytest.mark.parametrize("x", [torch.ones(32, 16).half(), torch.ones(16, 32).T])
def test_another_dtype_or_layout_keeps_its_default(tuned, x):
    assert kitchen.explain(kitchen.silu, x).kernel == "usual"


def test_the_nearest_result_decides_even_if_the_default_won_it(contest, silu_calls, served):
    contest.add("usual", 4e-3)
    contest.add("quick", lambda x: 2e-3 if len(x) < 40 else 8e-3)
    kitchen.tune(silu_calls((32, 16), (50, 16)))
    assert [served(rows, 16) for rows in (39, 41)] == ["quick", "usual"]


def test_decoding_follows_a_result_as_its_keys_grow(contest):
    def step(keys, queries=1):
        q, k = torch.ones(1, 2, queries, 8), torch.ones(1, 2, keys, 8)
        with kitchen.trace() as calls:
            kitchen.attention(q, k, k, causal=True)
        return calls

    contest.add("usual", 4e-3, op=ops.attention)
    contest.add("quick", 2e-3, op=ops.attention)
    report = kitchen.tune([call for keys in range(20, 60) for call in step(keys)])
    assert len(report.results) == 4
    assert sum(result.count for result in report.results) == 40
    assert {step(keys)[0].kernel for keys in range(15, 100)} == {"quick"}
    assert step(40, queries=2)[0].kernel == "usual"


@pytest.mark.parametrize(
    ("function", "first", "second", "is_near"),
    [
        (kitchen.rms_norm, {"eps": 1e-5}, {"eps": 1e-6}, True),
        (kitchen.gelu, {"approximate": "tanh"}, {"approximate": "none"}, False),
        (kitchen.rms_norm, {}, {"weight": TensorMeta.contiguous((8,), torch.float32)}, False),
    ],
)
def test_options_matter_and_numbers_do_not(function, first, second, is_near):
    one, other = (place_of(describe_call(function, torch.ones(4, 8), **o)) for o in (first, second))
    assert (one.distance(other, REACH) == 0) == is_near


def test_a_winner_serves_no_call_that_it_declines(contest, silu_calls, served):
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3, accepts=multiple_of(size=8))
    kitchen.tune(silu_calls((32, 16)))
    assert (served(32, 24), served(32, 20)) == ("quick", "usual")


def test_a_winner_displaces_only_the_default_that_it_beat(contest, silu_calls, served):
    contest.add("special", 1e-3, accepts=multiple_of(size=24))
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3)
    kitchen.tune(silu_calls((32, 16)))
    assert (served(32, 20), served(32, 24)) == ("quick", "special")


@pytest.mark.parametrize("fallback", [False, True])
def test_use_beats_tuning(tuned, served, fallback):
    with kitchen.use("usual", "quick", fallback=fallback):
        assert served(32, 16) == "usual"
    with kitchen.use("reference", ops=kitchen.gelu):
        assert served(32, 16) == "quick"


def test_use_beats_tuning_beside_another_select_hook(tuned, contest, served):
    contest.add_plugin("passing", kitchen_select=lambda: None)
    assert served(32, 16) == "quick"
    with kitchen.use("usual", "quick"):
        assert served(32, 16) == "usual"


def test_another_select_hook_beats_tuning(tuned, contest, restart):
    contest.add_plugin("last", kitchen_select=lambda candidates: candidates[-1])
    restart()  # Now the tuner is the newer plugin.
    explanation = kitchen.explain(kitchen.silu, torch.ones(32, 16))
    assert (explanation.kernel, explanation.tuned) == ("reference", False)


@pytest.mark.parametrize(
    "promise", [{"guarantee": PORTABLE}, {"guarantee": INVARIANT, "order": "shared"}, {}]
)
def test_tuning_has_no_say_where_the_same_bits_are_wanted(contest, silu_calls, served, promise):
    def choices():
        found = []
        for level in ("invariant", "portable"):
            with kitchen.deterministic(level), kitchen.use("usual", "quick", ops=kitchen.gelu):
                found.append(kitchen.explain(kitchen.silu, torch.ones(32, 16)).kernel)
        torch._C._set_deterministic_algorithms(True)
        try:
            return [*found, served(32, 16)]
        finally:
            torch._C._set_deterministic_algorithms(False)

    contest.add("usual", 4e-3, **promise)
    contest.add("quick", 2e-3, **promise)
    before = choices()
    kitchen.tune(silu_calls((32, 16)))
    assert served(32, 16) == "quick"
    assert choices() == before
    assert "quick" not in before


def test_explain_says_when_tuning_chose(tuned, file):
    explanation = kitchen.explain(kitchen.silu, torch.ones(40, 16))
    assert (explanation.kernel, explanation.tuned) == ("quick", True)
    lines = [" ".join(line.split()) for line in str(explanation).splitlines()]
    assert lines[1:3] == [
        "usual able priority 900",
        "quick chosen priority 899, tuned: 2.00x as fast as usual",
    ]
    (remark,) = explanation.remarks
    assert str(file) in remark
    assert "x=fp32[32,16]" in remark

    untuned = kitchen.explain(kitchen.silu, torch.ones(400, 16))
    assert (untuned.tuned, untuned.remarks) == (False, ())


def test_each_thread_count_has_its_own_results(contest, silu_calls, served, restart):
    contest.add("usual", 4e-3)
    contest.add("quick", lambda x: 2e-3 if torch.get_num_threads() == 1 else 8e-3)
    calls = silu_calls((32, 16))
    for threads in (1, 2):
        with thread_count.set_to(threads):
            kitchen.tune(calls)
    with thread_count.set_to(2):
        assert served(32, 16) == "usual"
    with thread_count.set_to(1):
        assert served(33, 16) == "quick"
    with thread_count.set_to(3), pytest.warns(RuntimeWarning, match="threads was '1', and is '3'"):
        assert served(34, 16) == "usual"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_workers_of_a_data_loader_keep_their_defaults_quietly(contest, silu_calls, served):
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3)
    with thread_count.set_to(2):
        kitchen.tune(silu_calls((32, 16)))
    loader = torch.utils.data.DataLoader(
        [33],
        num_workers=1,
        collate_fn=lambda rows: served(*rows, 16),
        multiprocessing_context="fork",
    )
    assert list(loader) == ["usual"]


def test_a_deterministic_backward_pass_ignores_tuning_after_its_block(contest):
    def backward_calls(level):
        x = torch.ones(32, 16, requires_grad=True)
        with kitchen.deterministic(level):
            y = kitchen.silu(x)
        with kitchen.trace() as calls:
            y.backward(torch.ones_like(y))
        return calls

    contest.add("forward", 4e-3, guarantee=PORTABLE)
    contest.add("usual", 4e-3, op=ops.silu_backward, guarantee=PORTABLE)
    contest.add("quick", 2e-3, op=ops.silu_backward)
    kitchen.tune(backward_calls(False))
    assert [backward_calls(level)[0].kernel for level in (False, True)] == ["quick", "usual"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("level", "kernel"), [(False, "quick"), (True, "usual")])
def test_code_that_is_already_compiled_follows_tuning_in_its_mode(contest, level, kernel):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        with kitchen.deterministic(level):
            return kitchen.silu(x)

    contest.add("usual", 4e-3, guarantee=PORTABLE)
    contest.add("quick", 2e-3, guarantee=PORTABLE)
    with kitchen.trace() as before:
        compiled(torch.ones(32, 16))
    kitchen.tune(before)
    with kitchen.trace() as after:
        compiled(torch.ones(32, 16))
    assert [call.kernel for call in before + after] == ["usual", kernel]


def test_only_a_new_shape_of_a_tuned_op_runs_further_predicates(contest, silu_calls, served):
    asked = []

    def asking(name):
        return Predicate(name, lambda call: asked.append(name))

    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3, accepts=asking("quick"))
    contest.add("first", 2e-3, op=ops.gelu)
    contest.add("second", 4e-3, op=ops.gelu, accepts=asking("second"))
    calls = silu_calls((32, 16))
    assert asked == []
    kitchen.tune(calls)
    asked.clear()
    kitchen.gelu(torch.ones(32, 16))
    assert [served(33, 16), served(33, 16)] == ["quick", "quick"]
    assert asked == ["quick"]


PROCESSES = """
import json, os, sys
import torch

def observe():
    import kitchen
    seen = {"imported": "kitchen.tuning" in sys.modules}
    with kitchen.trace() as calls:
        kitchen.silu(torch.ones(32, 16))
    heavy = ("kitchen.testing", "kitchen.integrations", "kitchen.tuning.procedure")
    assert not any(name in sys.modules for name in heavy)
    status = {info.name: info.status for info in kitchen.backends()}.get("tuning")
    return [seen["imported"], "kitchen.tuning" in sys.modules, status, calls[0].kernel]

for setting in sys.argv[1:]:
    if os.fork() == 0:
        os.environ.update([setting.split("=")])
        print(json.dumps(observe()), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_what_a_new_process_loads_and_follows(contest, silu_calls, served, edit, tmp_path):
    def crown_the_reference(data):
        data["sections"][0]["results"][0]["winner"] = "reference"

    default = served(32, 16)
    kitchen.tune(silu_calls((32, 16)))
    edit(crown_the_reference)
    expected = {
        "KITCHEN_TUNING=": [False, True, "available", "reference"],
        "KITCHEN_BACKENDS=torch,reference": [False, True, "available", "torch"],
        "KITCHEN_TUNING=off": [False, False, None, default],
        "KITCHEN_DISABLE=tuning": [False, False, "disabled", default],
        f"KITCHEN_CACHE_DIR={tmp_path / 'empty'}": [False, False, None, default],
    }
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-c", PROCESSES, *expected]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == list(expected.values())
    assert "tuning file" not in done.stderr
