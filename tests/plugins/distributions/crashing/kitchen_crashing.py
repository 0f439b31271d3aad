"""A plugin that fails on import."""

raise OSError("libcrashing.so: cannot open shared object file")
