"""`partition`: what it chooses, and that its stages are the model."""

import copy
import gc
import itertools
import re
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from scrimp.codecs import Exact
from scrimp.distributed import LinkSpeed
from scrimp.pipeline import Chimera, _profile, partition
from scrimp.pipeline._machines import Machines
from tests.memory.fit.helpers import profiled_peak
from tests.pipeline.helpers import WIDTH, backward_in_one_process, batch, blocks, gradients, step
from tests.support.ranks import on_ranks


class Clock:
    """Time passes only when a layer says so."""

    now = 0.0


class Timed(nn.Linear):
    def __init__(self, seconds=1.0, inputs=WIDTH, outputs=WIDTH):
        super().__init__(inputs, outputs)
        self.seconds = seconds

    def forward(self, x):
        Clock.now += self.seconds
        return super().forward(x)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    monkeypatch.setattr(_profile, "_now", lambda _: Clock.now)


def chain(*seconds):
    return nn.Sequential(*map(Timed, seconds))


def spans(cuts):
    return [(stage.device, stage.start, stage.stop) for stage in cuts.stages]


X = torch.ones(64, WIDTH)


def test_it_balances_time_and_predicts_the_step():
    cuts = partition(chain(3, 1, 1, 1, 2, 1), X, 3, microbatches=5)
    assert spans(cuts) == [(0, 0, 1), (1, 1, 4), (2, 4, 6)]
    assert [stage.seconds for stage in cuts.stages] == [3, 3, 3]
    assert cuts.step_seconds == pytest.approx(3 * (5 + 2))
    assert re.search(r"\n1 +1 +1 to 3 +3000.0 +[\d.]+ KiB +[\d.]+ KiB\n", str(cuts))


def test_a_faster_device_gets_more_and_a_slow_one_is_left_out():
    assert spans(partition(chain(*[1] * 8), X, 2, speeds=[3, 1])) == [(0, 0, 6), (1, 6, 8)]
    cuts = partition(chain(*[1] * 8), X, 3, speeds=[1, 0.01, 1])
    assert spans(cuts) == [(0, 0, 4), (2, 4, 8)]
    assert cuts.left_out == [1]
    assert "devices [1]" in str(cuts)
    assert len(partition(chain(*[1] * 8), X, 3, speeds=[1, 0.01, 1], use_all=True)) == 3


def test_a_slow_link_moves_the_cut_to_a_narrow_place_or_is_avoided():
    widths = [WIDTH, 512, 8, 512, 512, 512, WIDTH]
    model = nn.Sequential(*map(Timed, [1] * 6, widths, widths[1:]))
    assert partition(model, X, 2).stages[1].start == 3
    assert partition(model, X, 2, links=5000).stages[1].start == 2
    assert len(partition(model, X, 2, links="8 bit/s")) == 1
    assert partition(model, X, 3, links=["1Gbit", 1]).left_out == [2]
    table = [[0, 1, "1Gbit"], [0, 0, 1], [0, 0, 0]]
    assert partition(model, X, 3, links=table).left_out == [1]


def test_a_tied_weights_traffic_is_counted():
    model = chain(1, 1)
    plain = partition(model, X, 2, links=1e4, codec=Exact(), use_all=True)
    model[1].weight = model[0].weight
    tied = partition(model, X, 2, links=1e4, codec=Exact(), use_all=True)
    extra = tied.stages[0].traffic - plain.stages[0].traffic
    assert 0 < extra - model[0].weight.nbytes < 128
    assert tied.step_seconds - plain.step_seconds == pytest.approx(extra / 1e4, rel=0.01)


def test_early_stages_get_fewer_layers_when_memory_is_short_and_the_refusal_says_what_fits():
    model, x = chain(*[1] * 12), torch.ones(4096, WIDTH)
    with pytest.raises(ValueError, match=r"does not fit in 3\.00 MiB") as caught:
        partition(model, x, 3, memory="3MiB")
    size, devices = re.search(
        r"fit in (\S+ MiB) on each(?:.* (\d+) devices of)?", str(caught.value)
    ).groups()
    assert devices is None  # Each further stage adds a micro-batch in flight.
    cuts = partition(model, x, 3, memory=size)
    assert cuts.stages[0].stop < 4 < 12 - cuts.stages[2].start
    assert max(stage.memory for stage in cuts.stages) <= float(size[:-4]) * 2**20
    with pytest.raises(ValueError, match=r"or in 6 devices of 40\.0 KiB"):
        partition(model, X[:1], 2, memory="40KiB")


def test_the_predicted_memory_is_near_a_real_stages():
    model, x = blocks(8), torch.ones(4096, WIDTH)
    cuts = partition(model, x, 4, optimizer_bytes=0, use_all=True)
    stage, module = cuts.stages[-1], cuts.module(3)

    def run():
        module(x.clone().requires_grad_()).backward(x)

    assert stage.memory == pytest.approx(profiled_peak(run), rel=0.2)


def test_saved_cuts_load_into_another_run():
    cuts, saved = (partition(chain(*times), X, 2) for times in ([3, 1, 1, 1], [1, 1, 1, 3]))
    for change in ({"format_version": 2}, {"starts": ["0", "9"]}, {"devices": [1, 0]}):
        with pytest.raises(ValueError, match=next(iter(change)).rstrip("s")):
            cuts.load_state_dict(saved.state_dict() | change)
    assert spans(cuts) == [(0, 0, 1), (1, 1, 4)]
    cuts.load_state_dict(saved.state_dict())
    assert spans(cuts) == spans(saved) == [(0, 0, 3), (1, 3, 4)]
    assert [stage.seconds for stage in cuts.stages] == [5, 1]


def test_it_changes_nothing():
    model = nn.Sequential(Timed(), nn.BatchNorm1d(WIDTH), nn.Dropout(), Timed())
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    partition(model, torch.arange(2.0 * WIDTH).view(2, -1), 2)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(param.grad is None for param in model.parameters())


class InPlace(Timed):
    def forward(self, x):
        return super().forward(x.mul_(2))


def test_a_sequence_is_cut_only_where_it_can_be():
    norm = nn.BatchNorm1d(WIDTH)
    inner = nn.Sequential(Timed(), InPlace(), nn.ReLU(inplace=True))
    model = nn.Sequential(nn.Flatten(), Timed(), inner, norm, Timed(), norm, Timed()).eval()
    cuts = partition(model, X, 4, use_all=True)
    assert cuts.layers == ["0", "2.0", "3", "6"]
    pieces = list(map(cuts.module, range(4)))
    assert_close(nn.Sequential(*pieces)(X), model(X), rtol=0, atol=0)
    assert [name for piece in pieces for name in piece.state_dict()] == list(model.state_dict())


@pytest.mark.parametrize(
    ("link", "speed"),
    [
        ("100Mbit", 12.5e6),
        ("100 mbit", 12.5e6),
        ("1 Gbit/s", 125e6),
        ("2.5Gbps", 312.5e6),
        ("12 MB/s", 12e6),
        (" 50 Mb/s ", 6.25e6),
        (1e6, 1e6),
        (LinkSpeed(5, 1), 5),
    ],
)
def test_links_are_read_as_people_write_them(link, speed):
    assert Machines.of(2, None, link, None).link(0, 1).bytes_per_second == speed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": 0}, "stages is 0"),
        ({"stages": 10**9}, "64 at most"),
        ({"stages": 3, "use_all": True}, "too few layers for 3 stages"),
        ({"speeds": [1]}, "speeds has 1 entries"),
        ({"speeds": [1, -1]}, r"speeds\[1\] is -1"),
        ({"links": "fast"}, "cannot read the link 'fast'"),
        ({"links": float("nan")}, "cannot read the link nan"),
        ({"links": [1, 2]}, "one for each pair of neighbours"),
        ({"memory": "50%"}, "memory is '50%'"),
        ({"microbatches": 0}, "microbatches is 0"),
        ({"optimizer_bytes": -1}, "optimizer_bytes is -1"),
        ({"target": X}, "no loss_fn"),
        ({"example": "text"}, "example is a str"),
        ({"example": ([X],)}, "flat tuple"),
        ({"model": nn.ReLU()}, "has parameters"),
        ({"model": nn.Linear(2, 2, device="meta")}, "meta device"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        partition(**{"model": chain(1, 1), "example": X, "stages": 2} | options)


def built(device, speeds, is_mirrored):
    def tied():
        model = blocks(8)
        model[7][0].weight = model[0][0].weight
        return model

    model, (x, y) = tied(), batch(0)
    # Only the first rank's cuts count.
    speeds, ticks = speeds if dist.get_rank() == 0 else None, itertools.count()
    # All layers take equally long. On a busy machine, one could seem to make a device useless.
    with mock.patch.object(_profile, "_now", lambda _: next(ticks)):
        cuts = partition(model, x[:16], 4, speeds=speeds, codec=Exact(), use_all=is_mirrored)
    if is_mirrored:
        schedule = Chimera(stages := cuts.build_mirrored(device), 4, mse_loss)
    elif stage := cuts.build(device):
        schedule, stages = Schedule1F1B(stage, 4, mse_loss), [stage]
    else:
        return None
    others = [weakref.ref(block[0].bias) for block in model]
    del model, cuts
    gc.collect()
    step(schedule, stages, x, y)
    expected = gradients(backward_in_one_process(tied(), x, y))
    expected["7.0.weight"] = expected["0.0.weight"]
    got = {name: value for stage in stages for name, value in gradients(stage.submod).items()}
    assert_close(got, {name: expected[name] for name in got})
    assert sum(bias() is not None for bias in others) == sum("bias" in name for name in got)
    return sorted(got)


@pytest.mark.parametrize(
    ("speeds", "is_mirrored"), [(None, True), ([1, 1e-6, 1, 1], False)], ids=["chimera", "left out"]
)
def test_the_built_stages_have_the_models_gradients(speeds, is_mirrored):
    names = on_ranks(built, 4, speeds, is_mirrored)
    assert [own is None for own in names] == [False, speeds is not None, False, False]
    assert len({name for own in names for name in own or ()}) == 16


def mismatched(device):
    model = blocks(2)
    with pytest.raises(ValueError, match="cut for 3 devices, but the group has 2 ranks"):
        partition(model, X, 3).build(device)
    model[1][0].weight = nn.init.constant_(model[0][0].weight, dist.get_rank())
    with pytest.raises(ValueError, match="the same seed"):
        partition(model, X, 2, use_all=True).build(device)


def test_ranks_that_do_not_match_are_refused():
    on_ranks(mismatched, 2)
