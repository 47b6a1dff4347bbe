"""Finds the largest batch that a data loader is likely to make, for a job to rehearse."""

import heapq
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

_LONGEST_SEARCH_SECONDS = 10
_FIRST_OF_A_STREAM = 1024


def largest_batch(loader: DataLoader[Any], batch_size: int) -> Any:
    """Of the examples with the most elements, among those that it reads in a few seconds."""
    deadline = time.monotonic() + _LONGEST_SEARCH_SECONDS
    numbered = enumerate(_examples(loader.dataset))
    read = itertools.takewhile(lambda n: n[0] < batch_size or time.monotonic() < deadline, numbered)
    examples = heapq.nlargest(batch_size, (example for _, example in read), key=_elements)
    if not examples:
        raise ValueError("train_dataset has no examples; pass one that has")
    return loader.collate_fn(examples)


def _examples(dataset: Any) -> Iterable[Any]:
    if not isinstance(dataset, IterableDataset):
        return map(dataset.__getitem__, _spread(len(dataset)))
    if isinstance(dataset, IterableDatasetShard):
        dataset = dataset.dataset
    # Other streams may draw from a file or a queue, and training would miss what was read here.
    if not any(kind.__module__.startswith("datasets.") for kind in type(dataset).__mro__):
        raise TypeError(
            f"train_dataset, a {type(dataset).__name__}, is a stream that may be read only once, "
            "so memory= cannot look for its largest batch. Override the Trainer's largest_batch() "
            "to return one"
        )
    return itertools.islice(dataset, _FIRST_OF_A_STREAM)


def _spread(count: int) -> Iterator[int]:
    """Every index, in an order whose start covers all of a sorted dataset, ends included."""
    stride = next(n for n in itertools.count(int(0.618 * count)) if math.gcd(n, count) == 1)
    last = [count - 1] if count else []
    return itertools.chain(last, (i for n in range(count) if (i := n * stride % count) < count - 1))


def _elements(value: Any) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        is_flat = not value or isinstance(value[0], int | float)
        return len(value) if is_flat else sum(map(_elements, value))
    return len(value) if isinstance(value, str) else math.prod(getattr(value, "shape", ()))
