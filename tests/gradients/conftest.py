from integrations.conftest import build  # noqa: F401
