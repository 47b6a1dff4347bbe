"""What users saved with format version 1 loads, and training goes on to the same bits."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from scrimp.distributed import merge_state_dicts
from scrimp.distributed._recipe import DEFAULT
from scrimp.integrations import _rank_files
from tests.fixtures import make_exchanges_v1 as v1
from tests.fixtures import make_meshes_v1 as meshes
from tests.fixtures.make_v1 import continued
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree

CASES = torch.load(v1.EXCHANGES, weights_only=True)
MESHES = torch.load(meshes.MESHES, weights_only=True)
PICKLES = torch.load(v1.PICKLES, weights_only=True)
# FSDP's exchange changes its world size through the full form alone.
WHOLE_FORMS = [(name, form) for name in v1.RUNS for form in ("full", "merged")]
WHOLE_FORMS.remove(("compress_fsdp", "merged"))


def from_rank_files():
    run = v1.RUNS[v1.WITH_RANK_FILES](CASES[v1.WITH_RANK_FILES]["weights"])
    note = {"scrimp_rank_files": {"format_version": 1, "world_size": v1.SAVED_RANKS}}
    with _rank_files.following_notes(run.saver, lambda: v1.RANK_FILES):
        run.saver.load_state_dict(note)
    return run.last_steps()


def resume_all(_):
    results = {"rank files": from_rank_files()}
    for name, case in CASES.items():
        if dist.get_world_size() == v1.SAVED_RANKS:
            forms = {"part": case["parts"][dist.get_rank()]}
        else:
            forms = {"full": case["full"]}
            if (name, "merged") in WHOLE_FORMS:
                forms["merged"] = merge_state_dicts(case["parts"])
        results[name] = {k: v1.resumed(name, case["weights"], saved) for k, saved in forms.items()}
    return results


@pytest.fixture(scope="module")
def same_ranks():
    return on_ranks(resume_all, v1.SAVED_RANKS)


@pytest.fixture(scope="module")
def other_ranks():
    return on_ranks(resume_all, v1.OTHER_RANKS)


def comparison(name):
    return assert_close if name in v1.INEXACT else assert_equal


@pytest.mark.parametrize("name", v1.RUNS)
def test_a_part_resumes_on_its_own_rank(same_ranks, name):
    for results in same_ranks:
        comparison(name)(results[name]["part"], CASES[name]["from parts"])


@pytest.mark.parametrize(("name", "form"), WHOLE_FORMS)
def test_the_whole_state_resumes_at_another_world_size(other_ranks, name, form):
    for results in other_ranks:
        comparison(name)(results[name][form], CASES[name]["from full"])


def test_a_trainers_rank_files_resume_at_both_world_sizes(same_ranks, other_ranks):
    assert_equal(same_ranks[0]["rank files"], CASES[v1.WITH_RANK_FILES]["from parts"])
    assert_equal(other_ranks[0]["rank files"], CASES[v1.WITH_RANK_FILES]["from full"])


def resume_under_todays_default(_, name):
    case, rank = CASES[name], dist.get_rank()
    old, new = v1.RUNS[name](case["weights"]), v1.RUNS[name](case["weights"], codec=DEFAULT)
    for saved in (case["full"], case["parts"][rank]):
        for run in (old, new):
            run.saver.load_state_dict(copy.deepcopy(saved))
        assert_same_tree(new.saver.full_state_dict(), old.saver.full_state_dict())
    # The two codecs' errors differ, but are no larger than what they carry.
    for ours, theirs in zip(new.last_steps()[-1], case["from parts"][-1], strict=True):
        assert 0 < (ours - theirs).norm() < 2 * theirs.norm()


@pytest.mark.parametrize(
    "name", ["32 bits", "4 bits", "bf16", "double_buffer", "compress", "compress_fsdp"]
)
def test_what_the_first_default_saved_loads_whole_under_todays(name):
    on_ranks(resume_under_todays_default, v1.SAVED_RANKS, name)


def resume_on_a_mesh(_):
    case = MESHES["ranks"][dist.get_rank()]
    meshes.on_a_mesh(case["weights"], DEFAULT).saver.load_state_dict(copy.deepcopy(case["part"]))
    for form in ("part", "full"):
        assert_equal(meshes.resumed(case["weights"], case[form]), case[f"from {form}"])


def test_shards_on_a_mesh_resume_from_either_form():
    on_ranks(resume_on_a_mesh, 4)


def test_pickled_forecasts_trials_and_scalings_load():
    assert pickle.loads(MESHES["results"]) == meshes.results_of_tools()
    assert pickle.loads(MESHES["scaling"]).factor == 1.25


def test_a_pickled_batch_size_searches_on():
    search = pickle.loads(MESHES["batch size"])

    def backward(rows):
        (loss := search._model(rows).square().mean()).backward()
        return loss

    assert search.size == 4 and search.search(backward, torch.ones(16, 2)) == 8


@pytest.mark.parametrize("name", PICKLES["optimizers"])
def test_a_pickled_optimizer_steps_on(name):
    case = PICKLES["optimizers"][name]
    assert_equal(continued(pickle.loads(case["pickle"])), case["continued"])


def test_pickled_codecs_keep_their_settings():
    assert repr(pickle.loads(PICKLES["codecs"]["pickle"])) == PICKLES["codecs"]["repr"]


def test_a_model_pickled_under_a_budget_trains_as_a_plain_one():
    loaded, x = pickle.loads(PICKLES["model"]["pickle"]), torch.randn(4, 8)
    plain = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    plain.load_state_dict(PICKLES["model"]["state_dict"])
    assert_equal(*(torch.autograd.grad(m(x).sum(), list(m.parameters())) for m in (loaded, plain)))
