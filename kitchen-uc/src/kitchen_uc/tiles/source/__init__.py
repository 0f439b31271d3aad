"""The kernels. One source serves Triton 3.2, which Ascend has, and the later ones of GPUs.

Triton 3.2 has no structs. So a tensor comes as a pointer followed by its axes, on one line, and an
absent one is None. A function has one `return`, at its end.

No bit may depend on what the compiler chooses. A multiply-add is fused only by `tl.fma`, and floats
are summed only by `tl.dot` and by the trees of `arithmetic`.
"""
