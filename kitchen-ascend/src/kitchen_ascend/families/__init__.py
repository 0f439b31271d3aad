"""For each family of ops, the launches of the kernels in csrc that serve a call."""
