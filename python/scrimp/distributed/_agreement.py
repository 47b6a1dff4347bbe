"""Makes a fault on one rank an exception on all of them, in place of a hang."""

import hashlib
import json
from itertools import zip_longest

import torch

from scrimp.distributed._link import Link

_DIGEST_BYTES = 8


def agree(
    link: Link,
    device: torch.device,
    facts: list[str],
    error: Exception | None = None,
    flags: bytes = b"",
) -> bytes:
    """Returns each flag's largest value over the ranks, in one small all-reduce.

    Raises on every rank if any has an `error`, or if their `facts` differ.
    """
    digest = hashlib.blake2b("\n".join(facts).encode(), digest_size=_DIGEST_BYTES).digest()
    # The largest of the complements gives the smallest, so both match ours only if all do.
    header = bytes([error is not None]) + digest + bytes(255 - byte for byte in digest)
    largest = link.largest(header + flags, device)
    if error is None and largest[: len(header)] == header:
        return largest[len(header) :]

    own = {"facts": facts, "error": error and f"{type(error).__name__}: {error}"}
    reports = [json.loads(text) for text in link.gather_texts(json.dumps(own), device)]
    if error is not None:
        raise error
    for rank, report in enumerate(reports):
        if report["error"]:
            raise RuntimeError(f"rank {rank} could not go on. {report['error']}")
    rank, first, other = next(
        (rank, first, other)
        for rank, report in enumerate(reports)
        for first, other in zip_longest(reports[0]["facts"], report["facts"], fillvalue="no more")
        if first != other
    )
    raise ValueError(
        f"the ranks differ: rank 0 has {first}, and rank {rank} has {other}. Every rank must build "
        "the same model and optimizer, and load its own part of the same checkpoint"
    )
