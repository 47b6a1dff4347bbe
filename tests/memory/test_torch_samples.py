"""A seeded part of what `python -m bench memory --suites exact` runs."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from bench.memory import exactness
from scrimp.memory._fit.tape import Tape
from scrimp.memory._saved.prefetch_queue import PrefetchQueue

_ALWAYS = ["nn.functional.rrelu", "nn.BatchNorm2d", "nn.functional.instance_norm"]


def _outcomes(directory):
    """Of the sample, and of one op when replays and copies are spoilt."""
    torch.set_num_threads(1)
    entries = {getattr(entry, "full_name", entry.name): entry for entry in exactness.entries()}

    def outcomes(name):
        sample = next(exactness.samples_of(entries[name], torch.device("cpu"), 1), None)
        return {} if sample is None else exactness.outcomes(sample, directory)

    found = {
        name: outcomes(name) for name in _ALWAYS + random.Random(0).sample(sorted(entries), 24)
    }
    replay, fetch, copy = Tape.replay, PrefetchQueue._fetch, exactness.exact_copy

    def zeroed(*args, **kwargs):
        return {index: made.clone().fill_(0) for index, made in replay(*args, **kwargs).items()}

    with (
        mock.patch.object(Tape, "replay", zeroed),
        mock.patch.object(PrefetchQueue, "_fetch", lambda *args: fetch(*args) * 0),
        mock.patch.object(exactness, "exact_copy", lambda tensor, **_: copy(tensor * 2)),
    ):
        return found, outcomes("tanh")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # Importing torch's samples changes its global settings, so they get a process of their own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_outcomes, str(tmp_path_factory.mktemp("samples"))).result()


def test_a_sample_of_torchs_modules_and_ops_is_exact(results):
    found = results[0]
    assert all(found[name] for name in _ALWAYS) and sum(map(bool, found.values())) >= 20
    assert not {name: each for name, each in found.items() if {*each.values()} - {exactness.EXACT}}


def test_a_wrong_replay_or_copy_would_show(results):
    assert len(results[1]) == 4 and exactness.EXACT not in results[1].values()
    assert results[1]["checkpoint"].startswith("RuntimeError: checkpoint ran its function again")
