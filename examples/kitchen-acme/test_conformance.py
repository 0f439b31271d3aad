import kitchen.testing


def test_conformance() -> None:
    kitchen.testing.check("acme", device="cpu").assert_passed()
