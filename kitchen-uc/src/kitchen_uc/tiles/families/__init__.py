"""For each op, a function that adds its launches to a `Program`."""
