"""The op specs, one family to a file: checks, reference, backward pass and public functions."""
