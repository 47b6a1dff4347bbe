"""Measures a step, and describes it as a `Trace`. Nothing here knows of budgets or plans."""
