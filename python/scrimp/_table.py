"""Lays a table out as text."""

from collections.abc import Container, Sequence


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = ()) -> list[str]:
    """A line for each row. The columns numbered in `left` keep left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [str.ljust if number in left else str.rjust for number in range(len(widths))]
    cells = (zip(sides, row, widths, strict=True) for row in rows)
    return ["  ".join(side(text, width) for side, text, width in row).rstrip() for row in cells]
