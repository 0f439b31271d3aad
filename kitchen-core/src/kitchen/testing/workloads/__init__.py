"""The rows of the benchmark, as data: one module for each family, with a list `WORKLOADS`."""
