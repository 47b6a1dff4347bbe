"""A `BudgetError` that an earlier release pickled names this module."""

from scrimp.memory._planning.budget import BudgetError as BudgetError
