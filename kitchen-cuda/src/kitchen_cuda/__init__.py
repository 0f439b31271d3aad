"""Kitchen's backend for NVIDIA and AMD GPUs. It is a plugin, and has no API of its own."""

__all__: list[str] = []
