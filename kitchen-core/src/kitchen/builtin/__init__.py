"""The core's own two plugins: `reference` and `torch`."""
