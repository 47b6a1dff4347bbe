"""The setting that chooses PowerSGD. Users' pickles name this module."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LowRank:
    """For `compress` only: sends each gradient matrix as two factors of `rank` columns.

    Vectors, and matrices that the factors would not halve, travel uncompressed.
    """

    rank: int = 4

    def __post_init__(self) -> None:
        if type(self.rank) is not int or self.rank < 1:
            raise ValueError(f"LowRank got rank={self.rank!r}; choose a whole number from 1 up")
