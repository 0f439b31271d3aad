"""Kitchen's CPU backend. It registers itself through an entry point, and has no API of its own."""

__all__: list[str] = []
