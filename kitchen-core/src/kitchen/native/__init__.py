"""What backends with native kernels share: views, parameter structs and lists of launches."""
