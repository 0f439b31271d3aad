import pytest

import kitchen


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        from cpu import native

        metafunc.parametrize("isa", native.INSTRUCTION_SETS, indirect=True)


@pytest.fixture
def isa(request):
    """Each instruction set that this CPU runs, as the only backend."""
    from cpu import native

    with native.instruction_set(request.param) as name, kitchen.use(name):
        yield name
