"""Whole training runs: `python -m bench --help`."""
