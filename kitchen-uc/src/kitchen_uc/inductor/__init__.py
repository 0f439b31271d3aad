"""Kernels that Inductor compiles from each op's reference."""
