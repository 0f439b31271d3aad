"""Compiling and launching device functions. Nothing here knows an op."""
