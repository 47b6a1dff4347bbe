"""Holds a model's forward and backward to a memory budget.

The forward's ops go on a tape (`_tape`), and the backward replays them (`_replay`). A step of a new
kind makes room as it goes (`_learner`) and leaves a trace (`_trace`), from which the planner in
`csrc/planner` makes the course (`_course`) that later steps follow.
"""

from scrimp.memory._fit._budget import BudgetError
from scrimp.memory._fit._plan import Plan, fit

__all__ = ["BudgetError", "Plan", "fit"]
