"""How the suites write a median with its range."""

import statistics
from collections.abc import Sequence


def extremes(values: Sequence[float], form: str = ".4g", unit: float = 1.0) -> str:
    return f"{unit * min(values):{form}} to {unit * max(values):{form}}"


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the least and the most, in one cell."""
    form = f".{digits}f"
    return f"{statistics.median(values):{form}} ({extremes(values, form)})"


def spread_columns(name: str, values: Sequence[float], unit: float = 1.0) -> dict[str, str | float]:
    """The same in two columns, so that the median stays a number."""
    return {name: unit * statistics.median(values), f"range of {name}": extremes(values, unit=unit)}
