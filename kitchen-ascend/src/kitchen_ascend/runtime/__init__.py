"""What runs the Ascend C kernels. It knows no op."""
