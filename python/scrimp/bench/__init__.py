"""Microbenchmarks of the kernels and optimizers: `python -m scrimp.bench --help`."""
