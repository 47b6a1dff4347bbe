import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from scrimp.codecs import Exact
from tests.distributed.local.helpers import assert_all_equal, network, start, train, weights
from tests.support.backends import ROOT
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree

SMALL = {"anchor_dtype": torch.bfloat16, "residual_dtype": torch.bfloat16, "state_bits": 8}


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resume(_, options, folder):
    options = options | ({"offload": folder} if "offload" in options else {})
    model, optimizer = start(6, **options)
    saved = []
    for step in range(9):
        saved.append(through_a_file(optimizer.state_dict()))
        train(model, optimizer, [step])
    optimizer.flush()
    expected = weights(model), through_a_file(optimizer.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_tree(through_a_file(optimizer.state_dict()), expected[1])
    for first, state in enumerate(saved):
        # Every other time it goes into one that has been used, and is in mid-round.
        if first % 2 == 0:
            model, optimizer = start(6, seed=1, **options)
        else:
            train(model, optimizer, range(3))
        optimizer.load_state_dict(state)
        assert_same_tree(through_a_file(optimizer.state_dict()), state)
        train(model, optimizer, range(first, 9))
        optimizer.flush()
        assert_equal(weights(model), expected[0])
        assert_same_tree(through_a_file(optimizer.state_dict()), expected[1])


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": True, "fragments": 3}, {"overlap": True, "offload": 1, **SMALL}],
    ids=str,
)
def test_a_run_resumes_from_any_step_to_the_same_bits(options, tmp_path):
    on_ranks(resume, 2, options, tmp_path)


def save_all_forms(_, options):
    model, optimizer = start(**options)
    train(model, optimizer, range(7))
    unflushed, full = through_a_file(optimizer.state_dict()), optimizer.full_state_dict()
    flushed = through_a_file(optimizer.state_dict())
    train(model, optimizer, range(7, 15), rank=0)
    return unflushed, flushed, through_a_file(full), weights(model)


def go_on(_, saved, options):
    model, optimizer = start(seed=3, **options)
    optimizer.load_state_dict(saved)
    assert optimizer.rounds == 2
    train(model, optimizer, range(7, 15), rank=0)
    optimizer.flush()
    return weights(model)


def one_rank_twice(_):
    """With the same data, any number of ranks is one rank."""
    model, optimizer = start(codec=Exact())
    train(model, optimizer, range(7), rank=0)
    full, flushed = (
        through_a_file(optimizer.full_state_dict()),
        through_a_file(optimizer.state_dict()),
    )
    train(model, optimizer, range(7, 15), rank=0)
    return full, flushed, weights(model)


def test_another_world_size():
    *forms, expected = on_ranks(one_rank_twice, 2)[1]
    for saved in forms:
        found = on_ranks(go_on, 3, saved, {"codec": Exact()})
        assert_all_equal(found)
        assert_close(found[0], expected, rtol=0, atol=1e-5)


def test_a_full_state_owes_what_the_ranks_did_and_takes_other_settings():
    parts = on_ranks(save_all_forms, 2, {})
    full = parts[0][2]
    assert_same_tree(parts[1][2]["local_steps"], full["local_steps"])
    for number, whole in full["local_steps"]["full"]["params"].items():
        own = [part[1]["local_steps"]["own"]["params"][number] for part in parts]
        owners = torch.cat([each["owner_residual"] for each in own])
        expected = (own[0]["residual"] + own[1]["residual"]) / 2 + owners
        assert_close(whole["residual"].flatten(), expected)
    assert_all_equal(on_ranks(go_on, 3, full, {"overlap": True, **SMALL}))


def refused(_, other_ranks):
    model, optimizer = start()
    train(model, optimizer, range(2))
    before = through_a_file(optimizer.state_dict())

    def edited(change):
        saved = copy.deepcopy(before)
        change(saved["local_steps"])
        return saved

    for saved, message in [
        (other_ranks, "middle of a round on rank 1 of 2"),
        (start(overlap=True)[1].state_dict(), "6 fragments"),
        (start(state_bits=8)[1].state_dict(), "these settings need"),
        (edited(lambda ours: ours.update(format_version=2)), "upgrade scrimp"),
        (edited(lambda ours: ours.pop("own")), "damaged"),
        (edited(lambda ours: ours["own"]["params"][5].pop("weights")), "parameter 5"),
        (before | {"param_groups": []}, "group"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
        assert_same_tree(through_a_file(optimizer.state_dict()), before)


def test_what_does_not_fit_changes_nothing():
    on_ranks(refused, 1, on_ranks(save_all_forms, 2, {})[1][0])


def from_plain(_):
    model = network(2)
    train(model, plain := torch.optim.AdamW(model.parameters(), lr=0.01), range(3), rank=0)
    ours, optimizer = start(codec=Exact(), outer_momentum=0)
    train(ours, optimizer, range(5))
    optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    ours.load_state_dict(model.state_dict())
    for pair in ((model, plain), (ours, optimizer)):
        train(*pair, range(3, 11), rank=0)
    assert_close(weights(ours), weights(model), rtol=0, atol=1e-5)


def test_a_plain_optimizers_state():
    on_ranks(from_plain, 2)


def from_the_fixture(_):
    fixture = torch.load(ROOT / "tests/fixtures/local_steps_v1.pt", weights_only=True)
    found = []
    for saved in fixture[dist.get_rank()]:
        model, optimizer = start(seed=3, overlap=True, fragments=2)
        optimizer.load_state_dict(saved)
        optimizer.flush()
        found.append(weights(model))
    return found


def test_version_1_loads():
    """One state in mid-round, and the two that were saved once that round had been flushed."""
    for found in on_ranks(from_the_fixture, 2):
        assert_all_equal(found)
