"""Quotes a value from a user's file in a message."""

_SHOWN = 60


def shown(value: object) -> str:
    """Return it on one line, short, and with no control character."""
    text = repr(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
