"""Kitchen's backend for the Ascend 910B. Kitchen finds it by its entry point."""

__all__: list[str] = []
