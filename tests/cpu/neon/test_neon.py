"""The NEON kernels, cross-compiled and run under qemu. This checks their bits, not their speed."""

import pytest
import torch

import kitchen
import kitchen.testing
from cpu import native, test_instruction_sets, test_int8_products, test_numbers
from cpu.replay import client
from kitchen.integrations import demo, loading

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    target = ["SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "CXX_COMPILER=aarch64-linux-gnu-g++"]
    return client.build(tmp_path_factory.mktemp("aarch64"), *target, "CXX_FLAGS=-O2 -Werror")


@pytest.fixture(scope="module")
def neon(program):
    with client.backend("emulated_neon", ["qemu-aarch64", "-cpu", "max", program, "neon"]) as name:
        yield name


def test_int8_products_without_the_dot_product_extension(program):
    with client.backend("older", ["qemu-aarch64", "-cpu", "cortex-a53", program, "neon"]) as name:
        test_int8_products.assert_exact(name)


def test_int8_products_with_it(neon):
    test_int8_products.assert_exact(neon)


def test_the_kit_passes_and_the_recorded_digests_are_reproduced(neon):
    checks = ("memory", "values", "gradients", "portable")
    report = kitchen.testing.check(neon, checks=checks, require_samples=True)
    report.assert_passed()
    assert all(summary.passed for summary in report.kernels.values())


@pytest.mark.parametrize("count", [1, 2, 7])
def test_the_bits_are_the_hosts_at_any_number_of_threads(neon, count):
    with kitchen.use("cpu"):
        expected = list(test_instruction_sets.large_results())
    with kitchen.use(neon), native.threads(count):
        results = list(test_instruction_sets.large_results())
    assert all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("dtype", test_numbers.HALVES, ids=str)
def test_conversions(neon, dtype):
    with kitchen.use(neon):
        test_numbers.test_rounding_to_16_bits_is_to_nearest_even(neon, dtype)
        test_numbers.test_every_16_bit_value_is_widened_exactly(neon, dtype, step=1)


@pytest.mark.network
def test_a_real_model_gives_the_hosts_logits(neon):
    try:
        model = demo.load(demo.DEFAULT_MODEL).model
    except loading.HubUnreachableError as problem:
        pytest.skip(str(problem))
    kitchen.patch(model, deterministic="portable")
    ids = torch.tensor([[504, 3575, 282, 4649, 314, 7042]])
    padded = torch.cat([torch.zeros(1, 2, dtype=torch.int64), ids], 1)
    mask = (padded != 0).long()
    with torch.inference_mode():
        expected = model(ids).logits
        with kitchen.use(neon), native.threads(3), kitchen.trace() as calls:
            prefill = model(padded[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
            last = model(padded[:, -1:], attention_mask=mask, cache=prefill.cache)
    assert {call.backend for call in calls} == {neon}
    assert torch.equal(torch.cat([prefill.logits[:, 2:], last.logits], 1), expected)
