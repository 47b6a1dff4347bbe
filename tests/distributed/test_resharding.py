import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact
from scrimp.distributed import merge_state_dicts
from tests.distributed.helpers import Net, gradients, new_params, sharded, train, weights_of
from tests.support.backends import ROOT
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree


def continued(device, options, weights, saved, steps):
    params = new_params() if weights is None else [w.clone().requires_grad_() for w in weights]
    params[4].data = params[4].data.to(memory_format=torch.channels_last)
    optimizer = sharded(params, **options)
    if saved is not None:
        optimizer.load_state_dict(saved)
    return train(optimizer, params, steps), optimizer.full_state_dict(), optimizer.state_dict()


@pytest.mark.parametrize(
    "options",
    [{"name": "AdamW"}, {"name": "RMSprop", "state_bits": 8}, {"name": torch.optim.NAdam}],
    ids=str,
)
def test_another_world_size_takes_over_all_state(options):
    results = on_ranks(continued, 3, options, None, None, range(3))
    weights, whole, _ = results[0]
    merged = merge_state_dicts([part for *_, part in reversed(results)])
    assert_close([merged["state"], merged["pending"]], [whole["state"], whole["pending"]])
    with pytest.raises(ValueError, match="pass that of each of the 3 ranks once"):
        merge_state_dicts([part for *_, part in results[:2]])
    for _, again, _ in on_ranks(continued, 2, options, weights, whole, []):
        assert_close([again["state"], again["pending"]], [whole["state"], whole["pending"]])
        assert_same_tree(again["param_groups"], whole["param_groups"])


def test_no_pending_correction_is_lost_between_world_sizes():
    weights, whole, _ = on_ranks(continued, 3, {"name": "SGD"}, None, None, range(3))[0]
    weights, whole, _ = on_ranks(continued, 2, {"name": "SGD"}, weights, whole, range(3, 5))[0]
    for i, start in enumerate(new_params()):
        total = sum(gradients(s, r)[i] / k for s, k in enumerate([3, 3, 3, 2, 2]) for r in range(k))
        owed = whole["pending"]["params"][i]
        assert_close(
            weights[i] + owed["owner_residual"] - 0.1 * owed["residual"], start - 0.1 * total
        )


@pytest.mark.parametrize("name", ["AdamW", torch.optim.AdamW], ids=str)
@pytest.mark.parametrize("plain_class", [scrimp.optim.AdamW, torch.optim.AdamW])
def test_training_moves_to_a_plain_optimizer_and_back(name, plain_class):
    def plain_steps(optimizer, params, steps):
        for step in steps:
            for param, a, b in zip(params, gradients(step, 0), gradients(step, 1), strict=True):
                param.grad = (a + b) / 2
            optimizer.step()
        return [param.detach() for param in params]

    options = {"name": name, "codec": Exact()}
    weights, whole, _ = on_ranks(continued, 2, options, None, None, range(2))[0]
    plain = plain_class(weights)
    plain.load_state_dict(whole)
    weights = plain_steps(plain, weights, range(2, 4))
    actual = on_ranks(continued, 2, options, weights, plain.state_dict(), range(4, 6))[0][0]
    params = new_params()
    assert_close(actual, plain_steps(torch.optim.AdamW(params, lr=0.1), params, range(6)))


def through_dcp(device, name, folder):
    def build():
        model = Net()
        return model, sharded(model.parameters(), name, lr=0.01)

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
        return weights_of(model)

    first, second = build(), build()
    run(*first, range(3))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder / "parts")
    whole = copy.deepcopy(first[1].full_state_dict())
    dcp.save(whole, checkpoint_id=folder / "whole")
    loaded, template = (
        dict(zip("mo", get_state_dict(*second), strict=True)),
        second[1].full_state_dict(),
    )
    dcp.load(loaded, checkpoint_id=folder / "parts")
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    assert_equal(run(*second, range(3, 6)), run(*first, range(3, 6)))
    dcp.load(template, checkpoint_id=folder / "whole")
    second[1].load_state_dict(template)
    assert_close(second[1].full_state_dict()["pending"], whole["pending"])
    dcp.save(first[1].state_dict(), checkpoint_id=folder / "direct")
    template = second[1].state_dict()
    dcp.load(template, checkpoint_id=folder / "direct")
    second[1].load_state_dict(template)
    assert_same_tree(second[1].state_dict(), first[1].state_dict())


@pytest.mark.parametrize("name", ["AdamW", torch.optim.Adam], ids=str)
def test_distributed_checkpoint(name, tmp_path):
    on_ranks(through_dcp, 3, name, tmp_path)


def test_a_killed_rank_is_an_error_and_a_restart_carries_on(tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    # The agent looks at its workers rarely enough for the survivor to notice by itself.
    options = ["--nproc-per-node", "2", "--max-restarts", "1", "--monitor-interval", "3"]
    command = [sys.executable, *launch, *options, "-m", "tests.distributed.restarting", tmp_path]
    subprocess.run(command, check=True, cwd=ROOT, timeout=180, capture_output=True)
    assert "RuntimeError" in (tmp_path / "survivor.txt").read_text()
    expected = on_ranks(continued, 2, {}, None, None, range(6))[0][0]
    for rank in range(2):
        saved = torch.load(tmp_path / f"{rank}.pt")
        assert saved["attempt"] == 1
        assert_equal(saved["weights"], expected)
