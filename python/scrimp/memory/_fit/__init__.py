"""Runs a model's steps within a budget. `_plan.py` draws how the parts fit together."""
