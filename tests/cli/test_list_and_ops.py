"""`kitchen list` and `kitchen ops`."""

import kitchen
from kitchen.backend import INVARIANT, PORTABLE, Kernel, multiple_of, ops


def test_list_shows_each_plugin(command, add_backend):
    add_backend("fast", describe=lambda: "wide vectors")
    add_backend("absent", devices=("cuda",), probe=lambda: "no driver; install one")
    outcome = command("list")
    assert outcome.code == 0
    assert outcome.line("fast") == "fast - cpu 900 available wide vectors"
    assert outcome.line("absent") == "absent - cuda 900 unavailable no driver; install one"
    assert f"kitchen-core {kitchen.__version__} any 0 available" in outcome.line("reference")


def test_a_broken_plugin_leaves_the_json_pure(command, add_backend):
    add_backend("cracked", probe=lambda: 1 / 0)
    outcome = command("list", "--json")
    plugins = {plugin["name"]: plugin for plugin in outcome.json["plugins"]}
    assert outcome.json["format_version"] == 1
    assert plugins["cracked"]["status"] == "broken"
    assert "ZeroDivisionError" in plugins["cracked"]["reason"]
    assert plugins["reference"]["status"] == "available"
    assert outcome.err.startswith("kitchen: warning:")


def test_a_plugins_words_are_not_markup(command, add_backend):
    add_backend("odd", probe=lambda: "get x[cuda] [/red] :smile:")
    assert "get x[cuda] [/red] :smile:" in command("list").out
    assert "odd is left out: get x[cuda] [/red] :smile:" in command("ops").out


def test_ops_shows_every_op_and_function_within_100_columns(command):
    out = command("ops").out
    assert {name for op in ops for name in (op.name, *op.functions)} <= set(out.split())
    assert max(map(len, out.splitlines())) <= 100


def test_ops_shows_guarantees_and_limits(command, add_backend):
    wide = multiple_of("x", size=8)
    add_backend(
        "fast",
        Kernel(ops.silu, ops.silu.reference, guarantee=PORTABLE, accepts=wide),
        Kernel(ops.gelu, ops.gelu.reference, guarantee=INVARIANT, name="table"),
    )
    table = command("ops", "silu", "gelu", "swiglu", "--backend", "fast,reference")
    assert table.line("ACTIVATION") == "ACTIVATION"
    assert table.line("gelu") == "gelu table: invariant yes"
    assert table.line("silu") == "silu portable yes"
    assert table.line("swiglu") == "swiglu - yes"
    limits = command("ops", "silu", "--limits")
    assert limits.line("silu") == "silu fast 900 portable x: axis -1 a multiple of 8"

    (silu,) = command("ops", "silu", "--json").json["ops"]
    assert silu["kernels"][0] == {
        "name": "fast",
        "backend": "fast",
        "devices": ["cpu"],
        "priority": 900,
        "guarantee": "portable",
        "accepts": wide.description,
        "available": True,
        "first_use": None,
    }


def test_ops_of_a_backend_leaves_out_those_that_it_lacks(command, add_backend):
    add_backend("fast", Kernel(ops.silu, ops.silu.reference))
    table = command("ops", "--backend", "fast")
    assert table.line("silu") == "silu yes"
    assert "gelu" not in table.out
    assert table.line("Ops that have no kernel").endswith(f": {len(list(ops)) - 1}.")


def test_ops_takes_a_family_or_a_function(command):
    listed = command("ops", "positions", "apply_rope1_", "--json").json["ops"]
    assert {op["name"] for op in listed} == {"rotary_tables", "varlen_positions", "rope_"}


def test_a_device_that_needs_a_vendors_library_says_what_is_missing(command, add_backend):
    add_backend("absent", devices=("tpu",), probe=lambda: "torch_tpu is not installed")
    outcome = command("explain", "silu", "fp32[4]", "--device", "tpu:0")
    assert outcome.code == 2
    assert "absent serves it, but torch_tpu is not installed" in " ".join(outcome.err.split())
