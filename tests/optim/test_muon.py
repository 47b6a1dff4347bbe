import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from scrimp import reference
from scrimp.integrations import export_checkpoint
from scrimp.optim import AdamW, Muon, _orthogonalize, muon_groups
from tests.optim.helpers import BITS, give_gradients, new_params, params_of, train
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

MATRICES = ((24, 40), (40, 24), (24, 40), (16, 16), (1, 9), (33, 17))
EXACT = {"ns_dtype": torch.float32}
ADAMW = {"betas": (0.9, 0.95), "weight_decay": 0.1}


def matrices(device="cpu", dtype=torch.float32, shapes=MATRICES):
    return new_params(device, dtype, shapes)


def mixed(device="cpu", dtype=torch.float32, **options):
    params = matrices(device, dtype, ((160, 130), (24, 40), (3, 8, 9), (50, 6), (7,)))
    groups = [{"params": params[:3]}, {"params": params[3:], "use_muon": False}]
    return Muon(groups, **{"lr": 0.02} | options)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_moves(actual, expected, start, share):
    """Elementwise, to within a share of the largest move in each matrix."""
    for a, b, first in zip(actual, expected, start, strict=True):
        most = float((b - first.detach()).abs().max())
        assert_close(a, b, rtol=0, atol=share * most, check_device=False)


def test_the_signature_extends_torchs():
    own, theirs = (inspect.signature(k).parameters.values() for k in (Muon, torch.optim.Muon))
    own, theirs = ([(p.name, p.kind, p.default) for p in ps] for ps in (own, theirs))
    assert own[: len(theirs)] == theirs
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in own[len(theirs) :])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": torch.tensor(0.01), "weight_decay": 0.5},
        {"momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"momentum": 0, "ns_steps": 2, "adjust_lr_fn": "original"},
        {"ns_steps": 0, "eps": 100.0, "weight_decay": 0},
        {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 6},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_gives_torchs_results(device, options, dtype):
    options = {"lr": 0.02} | options
    ours = Muon(matrices(device, dtype), **options, ns_dtype=torch.bfloat16)
    theirs = torch.optim.Muon(matrices("cpu", dtype), **options)
    # One rounding of a bf16 product grows, in the iteration, to a few percent of an element.
    assert_same_moves(train(ours, range(4)), train(theirs, range(4)), matrices("cpu", dtype), 0.05)
    for own, other in zip(ours.state.values(), theirs.state.values(), strict=True):
        assert_close(own["momentum_buffer"], other["momentum_buffer"], check_device=False)


@pytest.mark.parametrize(
    ("shape", "options", "as_matrices", "factor"),
    [
        ((40, 10), {}, (40, 10), 2),
        ((10, 40), {}, (10, 40), 1),
        ((10, 40), {"transposed": True}, (10, 40), 2),
        ((10, 40), {"adjust_lr_fn": "spectral_unclamped"}, (10, 40), 0.5),
        ((5, 36, 4), {}, (5, 36, 4), 3),
        ((5, 4, 25), {"adjust_lr_fn": "match_rms_adamw"}, (5, 4, 25), 1),
        ((32, 4, 2), {"flatten": True}, (32, 8), 2),
        ((8, 4, 5, 5), {"adjust_lr_fn": "match_rms_adamw"}, (8, 100), 2),
        ((2, 3, 16, 4), {"flatten": False}, (6, 16, 4), 2),
    ],
)
def test_shapes_against_the_singular_value_decomposition(
    device, shape, options, as_matrices, factor
):
    params = matrices(device, shapes=[shape] * 2)
    optimizer = Muon(params, lr=0.1, **options, **EXACT)
    expected = [p.detach().cpu().double().view(as_matrices) for p in params]
    buffers = list(map(torch.zeros_like, expected))
    for step in range(3):
        train(optimizer, [step])
        for param, weights, buffer in zip(params, expected, buffers, strict=True):
            gradient = param.grad.cpu().view(as_matrices)
            reference.muon_step(weights, gradient, buffer, 0.1, 0.1 * factor)
            assert_close(param.cpu().view(as_matrices), weights.float())


def test_batches_are_bounded_and_change_nothing(monkeypatch):
    shapes = [(12, 20)] * 5 + [(7, 12, 20), (0, 4), (4, 0)]
    expected, sizes = train(Muon(matrices(shapes=shapes), lr=0.1, **EXACT), range(2)), []
    iterate = _orthogonalize._iterate
    monkeypatch.setitem(_orthogonalize._BATCH_ELEMENTS, "cpu", 500)
    monkeypatch.setattr(
        _orthogonalize, "_iterate", lambda x, group: (sizes.append(len(x)), iterate(x, group))
    )
    assert_close(train(Muon(matrices(shapes=shapes), lr=0.1, **EXACT), range(2)), expected)
    assert sizes == [2, 2, 1, 2, 2, 2, 1] * 2


def test_a_processor_without_bf16_multiplies_in_fp32(monkeypatch):
    for has_bf16, dtype in ((False, torch.float32), (True, torch.bfloat16)):
        capabilities = {"avx512_bf16": has_bf16}
        monkeypatch.setattr(torch.cpu, "get_capabilities", capabilities.copy)
        assert_equal(train(mixed(), [0]), train(mixed(ns_dtype=dtype), [0]))


def test_autocast_changes_nothing():
    with torch.autocast("cpu", torch.float16):
        inside = train(mixed(**EXACT), [0])
    assert_equal(inside, train(mixed(**EXACT), [0]))


@pytest.mark.parametrize(
    "relay",
    [
        lambda w: w.contiguous(memory_format=torch.channels_last),
        lambda w: w.transpose(0, 2).contiguous().transpose(0, 2),
        lambda w: w.repeat(1, 1, 1, 2)[..., :3],
    ],
)
def test_the_layout_changes_nothing(device, relay):
    [plain] = matrices(device, shapes=[(8, 6, 3, 3)])
    other = relay(plain.detach()).requires_grad_()
    assert_equal(*(train(Muon([p], lr=0.1), range(3)) for p in (other, plain)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scheduler", [None, "OneCycleLR", "CyclicLR"])
def test_one_scheduler_drives_both_rules(scheduler, dtype):
    both, params = mixed(dtype=dtype, **EXACT), params_of(mixed(dtype=dtype))
    optimizers = [
        both,
        Muon(params[:3], 0.02, **EXACT),
        torch.optim.AdamW(params[3:], 0.02, **ADAMW),
    ]
    arguments = {"OneCycleLR": (0.05, 10), "CyclicLR": (0.01, 0.05, 3)}.get(scheduler)
    kind = getattr(torch.optim.lr_scheduler, str(scheduler), None)
    schedulers = [kind(optimizer, *arguments) for optimizer in optimizers if kind]
    for step in range(6):
        give_gradients(params_of(both), step), give_gradients(params, step)
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    assert_close(params_of(both), params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clipping_maximizing_and_a_grad_scaler(device, dtype):
    ours = mixed(device, dtype, max_grad_norm=0.5, maximize=True, **EXACT)
    plain, scaler = mixed(device, dtype, **EXACT), torch.amp.GradScaler(device.type, 256.0)
    for step in range(4):
        give_gradients(params_of(plain), step)
        factor = torch.inf if step == 1 else -(10.0**step)
        loss = sum((a * b.grad).sum() for a, b in zip(*map(params_of, (ours, plain)), strict=True))
        ours.zero_grad(), scaler.scale(loss * factor).backward()
        scaler.step(ours), scaler.update()
        if step != 1:
            norm = nn.utils.clip_grad_norm_(params_of(plain), 0.5)
            assert_close(ours.grad_norm, -factor * norm.float(), rtol=1e-5, atol=0)
            plain.step()
        assert_close(params_of(ours), params_of(plain), rtol=1e-5, atol=1e-5)
    assert [state["step"].item() for state in ours.state.values()] == [3] * 5


@pytest.mark.parametrize(("bits", "share"), [(16, 0.02), (8, 0.1), (4, 0.6)])
def test_small_state_follows_fp32(bits, share):
    small, start = mixed(state_bits=bits, **EXACT), params_of(mixed())
    assert_same_moves(
        train(small, range(5))[:3], train(mixed(**EXACT), range(5))[:3], start[:3], share
    )
    assert small.state[params_of(small)[0]]["momentum_buffer"].nbytes < 160 * 130 * (bits + 1) / 8


def test_small_steps_of_bf16_weights_add_up(device):
    def mean_move(**options):
        param = torch.ones(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        optimizer, param.grad = Muon([param], 1e-4, weight_decay=1, **options), param.detach() * 0
        for _ in range(50):
            optimizer.step()
        return 1 - param.float().mean().item()

    assert mean_move() == pytest.approx(0.005, rel=0.1)
    assert mean_move(stochastic_rounding=False) == 0


@pytest.mark.parametrize("bits", BITS)
def test_offloading_changes_no_bit(route, bits):
    expected = train(mixed(route.device, state_bits=bits), range(3))
    assert_equal(train(mixed(route.device, state_bits=bits, offload=route.to), range(3)), expected)


def new_model():
    torch.manual_seed(0)
    layers = (
        nn.Linear(*sides) for sides in ((30, 37), (37, 37), (37, 37), (37, 37), (37, 2), (2, 9))
    )
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


def fit(model, optimizer, steps):
    for step in steps:
        x = torch.randn(64, 30, generator=torch.Generator().manual_seed(step))
        (model(x) - x[:, :9]).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def built(mesh=None, **options):
    model = new_model() if mesh is None else fully_shard(new_model(), mesh=mesh)
    return model, Muon(muon_groups(model), lr=0.02, ns_steps=3, **EXACT, **options)


def test_stepping_in_the_backward():
    assert_close(fit(*built(step_in_backward=True), range(3)), fit(*built(), range(3)))


@pytest.mark.parametrize("bits", BITS)
def test_a_resumed_run_and_a_copy_keep_their_bits(bits):
    first, second = mixed(state_bits=bits), mixed(state_bits=bits, lr=1, momentum=0.1)
    for param, weights in zip(params_of(second), train(first, range(2)), strict=True):
        param.data.copy_(weights)
    second.load_state_dict(through_a_file(first.state_dict()))
    others = second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    assert_equal([train(other, [2, 3]) for other in others], [train(first, [2, 3])] * 3)


@pytest.mark.parametrize("bits", [32, 8])
def test_checkpoints_pass_to_and_from_torch(bits):
    theirs, ours = torch.optim.Muon(matrices(), lr=0.03), Muon(matrices(), state_bits=bits)
    train(theirs, range(2))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    train(theirs, [2]), train(ours, [2])
    for saved in [ours.export_state_dict()] + [ours.state_dict()] * (bits == 32):
        back = torch.optim.Muon(matrices())
        back.load_state_dict(through_a_file(saved))
        assert back.param_groups[0]["lr"] == 0.03
        buffers = ([s["momentum_buffer"] for s in o.state.values()] for o in (back, theirs))
        assert_close(*buffers, rtol=0, atol=1e-6 if bits == 32 else 0.03)
        assert all(weights.isfinite().all() for weights in train(back, [3]))


def test_a_trainers_packed_checkpoint_is_exported(tmp_path):
    optimizer = mixed(state_bits=8)
    train(optimizer, range(2))
    (tmp_path / "a").mkdir()
    torch.save(optimizer.state_dict(), tmp_path / "a/optimizer.pt")
    export_checkpoint(tmp_path / "a", tmp_path / "b")
    exported = torch.load(tmp_path / "b/optimizer.pt")
    assert_equal(exported["state"], optimizer.export_state_dict()["state"])
    mixed().load_state_dict(exported)


def test_another_rules_checkpoint_is_refused():
    muon, adamw = Muon(matrices()), AdamW(matrices())
    inner = Muon([{"params": matrices(), "use_muon": False}])
    for saver, loader in ((muon, adamw), (adamw, muon), (muon, inner), (inner, muon)):
        train(saver, [0])
        with pytest.raises(ValueError, match="rule"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("bits", [32, 8])
def test_edited_state(bits):
    edited, fresh = mixed(state_bits=bits), mixed(state_bits=bits)
    a, b, c, d, e = params_of(edited)
    for param, weights in zip(params_of(fresh), train(edited, range(2)), strict=True):
        param.data.copy_(weights)
    edited.state[a]["momentum_buffer"].zero_()
    edited.state[b]["momentum_buffer"] = torch.zeros_like(b)
    edited.unpack_state(c)["momentum_buffer"][:] = 0
    del edited.state[d], edited.state[e]
    assert_equal(train(edited, [2]), train(fresh, [2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "Learning rate should be >= 0 but is: -1"),
        ({"lr": torch.ones(2)}, "Tensor lr must be 1-element"),
        ({"momentum": -1}, "momentum should be >= 0"),
        ({"weight_decay": -1}, "weight decay should be >= 0"),
        ({"adjust_lr_fn": "other"}, "Adjust learning rate function other is not supported"),
        ({"ns_steps": 100}, "must be less than 100"),
        ({"ns_coefficients": (1, 2)}, "exactly 3 values"),
        ({"ns_dtype": torch.float16}, "Invalid ns_dtype"),
        ({"betas": (0.9, 0.9)}, "only AdamW reads"),
        ({"differentiable": True}, "not differentiable"),
        ({"use_muon": False, "betas": (0.9, 1.0)}, "Invalid beta"),
        ({"params": [torch.ones(3)]}, "only supports 2D parameters.*muon_groups"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(options, message):
    optimizer = Muon(matrices())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": matrices()} | options)
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("kind", ["complex", "sparse"])
def test_a_bad_gradient_moves_no_weight(kind):
    [good], bad = matrices(shapes=[(4, 4)]), torch.ones(4, 4) * (1j if kind == "complex" else 1)
    good.grad, bad.grad = torch.ones(4, 4), bad.to_sparse() if kind == "sparse" else bad.clone()
    with pytest.raises(RuntimeError, match=f"Muon does not support {kind}"):
        Muon([good, bad]).step()
    assert_equal([good], matrices(shapes=[(4, 4)]))


def new_mesh():
    if dist.get_world_size() == 4:
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh("cpu", (dist.get_world_size(),))


def under_fsdp(_, options):
    sizes, iterate = [], _orthogonalize._iterate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            _orthogonalize, "_iterate", lambda x, g: (sizes.append(len(x)), iterate(x, g))
        )
        return fit(*built(new_mesh(), **options), range(3)), sum(sizes)


@pytest.mark.parametrize(
    ("ranks", "options"), [(3, {"max_grad_norm": 0.1}), (4, {}), (2, {"step_in_backward": True})]
)
def test_fsdp_orthogonalises_each_matrix_once(ranks, options):
    weights, counts = zip(*on_ranks(under_fsdp, ranks, options), strict=True)
    assert_close(weights, (fit(*built(**options), range(3)),) * ranks)
    assert sum(counts) == 3 * 5 * (2 if ranks == 4 else 1)


LAYOUTS = {
    (5, 6, 7): [Replicate(), Shard(0)],
    (3, 9, 4): [Shard(0), Shard(1)],
    (9, 11): [Shard(1), Shard(0)],
    (6, 11): [Replicate(), Replicate()],
    (7, 3, 2, 2): [Shard(0), Replicate()],
}


def in_any_layout(_, dtype):
    mesh, wholes = new_mesh(), matrices(dtype=dtype, shapes=LAYOUTS)

    def spread(tensor):
        return distribute_tensor(tensor.detach().clone(), mesh, LAYOUTS[tuple(tensor.shape)])

    params = [nn.Parameter(spread(whole)) for whole in wholes]
    sharded, plain = Muon(params, 0.1, **EXACT), Muon(wholes, 0.1, **EXACT)
    for step in range(2):
        train(plain, [step])
        for param, whole in zip(params, wholes, strict=True):
            param.grad = spread(whole.grad)
        sharded.step()
    assert_close([param.full_tensor() for param in params], wholes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_experts_convolutions_and_tensor_parallel_shards(dtype):
    on_ranks(in_any_layout, 4, dtype)


def resumed_under_fsdp(_, folder):
    mesh = new_mesh()
    first, second = built(mesh, state_bits=8), built(mesh, state_bits=8)
    fit(*first, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    loaded = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    assert_equal(fit(*second, [2, 3]), fit(*first, [2, 3]))


def test_distributed_checkpoint_resumes_bit_for_bit(tmp_path):
    on_ranks(resumed_under_fsdp, 3, tmp_path)
