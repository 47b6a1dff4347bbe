"""The budget bounds the whole process, with the default allocator. Linux is the judge."""

import pytest
import torch
import torch.nn.functional as F

import scrimp
from bench.memory.peak import Baseline
from bench.ranks import on_ranks
from scrimp import memory
from scrimp._pages import CAN_TRIM
from scrimp.memory._profile import heap
from tests.memory.fit import zoo

pytestmark = pytest.mark.skipif(not CAN_TRIM, reason="it needs glibc")

_MIB = 1 << 20


def _share_of_budget(model, budget, lengths, *, finish=lambda: None, trims=True):
    """The most that the process rises above what it held before the first step."""
    plan, device = memory.fit(model, budget), torch.device("cpu")
    plan._heap = plan._heap if trims else None
    batches = torch.randn(max(lengths), 64)
    baseline = Baseline(device)
    for length in lengths:
        model(batches[:length]).backward()
        finish()
    return baseline.rise() / budget, plan._latest_schedule().keeps_everything


def _model():
    """For 8,192 rows a tensor has 2 MiB, and a plain step saves 32 of them."""
    return zoo.on_rows(zoo.Repeated(lambda x, layer: x + 0.5 * F.silu(layer(x + 1)), 16)).model


def _shares(device, folder):
    torch.set_num_threads(1)
    model = _model()
    _share_of_budget(model, 4 * _MIB, [1024] * 2)  # Code is paged in as it first runs.
    shares = {
        "one length": _share_of_budget(model, 40 * _MIB, [8192] * 3),
        "many lengths": _share_of_budget(model, 40 * _MIB, [8192, 6000, 7000, 8000, 5000]),
        "no tape": _share_of_budget(model, 76 * _MIB, [8192] * 3),
        "never trimmed": _share_of_budget(model, 40 * _MIB, [8192] * 3, trims=False),
    }
    model = memory.offload_weights(_model(), folder)
    optimizer = scrimp.optim.SGD(model.parameters(), lr=1e-4, step_in_backward=True)
    shares["offloaded"] = _share_of_budget(model, 48 * _MIB, [8192] * 3, finish=optimizer.step)
    return shares


def test_resident_memory_rises_by_little_more_than_the_budget(tmp_path):
    shares = on_ranks(_shares, 1, torch.device("cpu"), tmp_path)
    assert shares.pop("never trimmed")[0] > 1.2, "this model no longer shows the fault"
    assert all(0.7 < share <= 1.1 for share, _ in shares.values()), shares
    assert [name for name, (_, is_untaped) in shares.items() if is_untaped] == ["no tape"]


def test_a_step_far_below_its_budget_hands_nothing_back(monkeypatch):
    case, trims = zoo.chain(), []
    memory.fit(case.model, "64MiB")
    case.step()
    monkeypatch.setattr(heap, "malloc_trim", lambda: trims.append(0))
    case.step(), case.step()
    assert not trims or heap._statistics is None


def test_without_statistics_only_a_trim_tells_what_is_in_use(monkeypatch):
    monkeypatch.setattr(heap, "_statistics", None)
    trims = []
    monkeypatch.setattr(heap, "malloc_trim", lambda: trims.append(0))
    old = heap.Heap()
    assert old.base(0, 0) > 0 and old.base(0, 0) > 0
    assert old.used_bytes() is None and len(trims) == 2


def _keeping_memory(_):
    first = (own := heap.Heap()).base(0, _MIB)
    kept = torch.ones(8 * _MIB)
    assert own.base(0, _MIB) - first == pytest.approx(kept.nbytes, rel=0.1)
    del kept
    assert own.base(0, _MIB) - first < 3 * _MIB


@pytest.mark.skipif(heap._statistics is None, reason="it needs glibc 2.33")
def test_memory_that_the_program_keeps_raises_the_base():
    # In a new process, the tensor cannot take pages that earlier tests left resident.
    on_ranks(_keeping_memory, 1, torch.device("cpu"))
