"""Turns a `Trace` and a budget into a `Schedule`. Nothing here runs a model."""
