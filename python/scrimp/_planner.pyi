from collections.abc import Mapping, Sequence
from typing import ClassVar, Final

# The forms of a value. csrc/planner/graph.h explains these, and the fields of each row.
ABSENT: Final[int]
RAW: Final[int]
PACKED: Final[int]
SWAPPED: Final[int]
LOSSY: Final[int]

# The actions of a schedule.
FORWARD: Final[int]
REPLAY: Final[int]
REPLAY_IN_PLACE: Final[int]
LOAD: Final[int]
STAGE: Final[int]
FREE: Final[int]
DISCARD: Final[int]

class Effort:
    GRID: ClassVar[Effort]
    GREEDY: ClassVar[Effort]
    GENETIC: ClassVar[Effort]

class Result:
    @property
    def peak(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    def forms(self) -> list[int]: ...
    def instructions(self) -> list[tuple[int, int, int]]: ...

class Graph:
    def __init__(
        self,
        ops: Sequence[tuple[float, int, bool, Sequence[int]]],
        values: Sequence[
            tuple[int, int, int, int, bool, int, Mapping[int, tuple[int, float, float]]]
        ],
        stages: Sequence[tuple[int, int, Sequence[int]]],
        window: int = 0,
        seconds_per_byte: float = 0.0,
        resumed: bool = False,
    ) -> None: ...
    def unplanned_peak(self) -> int: ...
    def search(self, budget: int, effort: Effort, seed: int = 0) -> Result: ...
