"""The chunked loss and the tied embedding, against torch's plain functions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from scrimp import memory
from scrimp.autograd import linear_cross_entropy, tied_embedding
from scrimp.memory._vocabulary import loss as loss_module
from tests.memory.fit.helpers import allocations


@pytest.fixture(params=["this torch", "torch 2.11"])
def torch_version(request, monkeypatch):
    if request.param == "torch 2.11":
        monkeypatch.setattr(loss_module, "TORCH_OPTIONS", None)
        monkeypatch.delattr(F, "linear_cross_entropy", raising=False)


def plain(input, weight, target, bias=None, *, scale=1.0, softcap=None, **options):
    logits = F.linear(input, weight, bias)
    logits = scale * logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def operands(classes=1003, shape=(3, 25), width=16, dtype=torch.float64):
    torch.manual_seed(0)
    sizes = (*shape, width), (classes, width), (classes,)
    input, weight, bias = (torch.randn(size, dtype=dtype, requires_grad=True) for size in sizes)
    target = torch.randint(classes, shape)
    target.view(-1)[:3] = torch.tensor([0, classes - 1, 1])[: target.numel()]
    return input, weight, target, bias


def results(function, input, weight, target, bias, **options):
    loss = function(input, weight, target, bias, **options)
    leaves = [each for each in (input, weight, bias) if each is not None and each.requires_grad]
    upstream = torch.linspace(2, 3, loss.numel(), dtype=loss.dtype).view(loss.shape)
    return loss, *torch.autograd.grad(loss, leaves, upstream)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [{}, {"scale": 0.3}, {"softcap": 2.0, "scale": -0.7}, {"label_smoothing": 0.1, "softcap": 5}],
    ids=str,
)
@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_it_matches_the_plain_loss(torch_version, reduction, options, ignore_index):
    input, weight, target, bias = operands()
    target[1, 4:9] = ignore_index
    options = options | {"reduction": reduction, "ignore_index": ignore_index}
    given = input, weight, target, bias
    expected = results(plain, *given, **options)
    assert_close(results(linear_cross_entropy, *given, **options), expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("classes", "shape"), [(2, (1, 5)), (9, (1, 1)), (8192, (2, 3)), (9, (0, 4))]
)
@pytest.mark.parametrize("frozen", [0, 1])
def test_odd_sizes_and_frozen_operands(torch_version, classes, shape, frozen):
    given = (*operands(classes, shape)[:3], None)
    given[frozen].requires_grad_(False)
    expected = results(plain, *given, reduction="sum")
    assert_close(results(linear_cross_entropy, *given, reduction="sum"), expected)


def test_with_every_target_ignored_the_mean_is_nan_and_gradients_are_zero(torch_version):
    input, weight, target, bias = operands()
    loss, *found = results(linear_cross_entropy, input, weight, target.fill_(-100), bias)
    assert loss.isnan()
    assert all(torch.equal(each, torch.zeros_like(each)) for each in found)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_the_plain_loss(autocast):
    input, weight, target, bias = operands(dtype=torch.bfloat16)

    def at(dtype, function):
        x, w, b = (each.detach().to(dtype).requires_grad_() for each in (input, weight, bias))
        with torch.autocast("cpu", torch.bfloat16, autocast and dtype == torch.float32):
            loss = function(x, w, target, b, reduction="none")
        return loss, *torch.autograd.grad(loss.sum(), (x, w, b))

    dtype = torch.float32 if autocast else torch.bfloat16
    runs = at(torch.float64, plain), at(dtype, plain), at(dtype, linear_cross_entropy)
    for true, theirs, ours in zip(*runs, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - true).abs().max() <= 1.5 * (theirs - true).abs().max()


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0}], ids=str)
def test_logits_are_never_whole(torch_version, options):
    given = operands(8192, (512,), dtype=torch.float32)
    logits = 512 * 8192 * 4
    assert allocations(lambda: plain(*given, **options).backward())[0] > 2 * logits
    assert allocations(lambda: linear_cross_entropy(*given, **options).backward())[0] < logits / 4


def test_an_offloaded_weight_is_never_whole(tmp_path):
    input, weight, target, _ = operands(8192, (8,), width=1024, dtype=torch.float32)
    head = nn.Linear(1024, 8192, bias=False).requires_grad_(False)
    weight = head.weight.clone()
    memory.offload_weights(head, tmp_path)
    found = []
    _, largest = allocations(
        lambda: found.extend(results(linear_cross_entropy, input, head.weight, target, None))
    )
    assert largest < weight.nbytes / 16
    assert_close(found, results(plain, input, weight, target, None))


def plain_embedding(ids, weight, padding_idx):
    return F.embedding(ids, weight, padding_idx), weight


def tied_loss(look_up, loss_of, weight, ids, padding_idx=None):
    rows, head = look_up(ids, weight, padding_idx)
    return loss_of(rows.mul_(2).tanh(), head, ids.roll(1).long())


@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_tied_embedding_gives_torchs_bits(torch_version, padding_idx, dtype):
    weight = operands(20, dtype=torch.float32)[1]
    ids = torch.randint(20, (4, 30), dtype=dtype)
    found, expected = (
        torch.autograd.grad(tied_loss(f, linear_cross_entropy, weight, ids, padding_idx), weight)
        for f in (tied_embedding, plain_embedding)
    )
    assert_close(found, expected, rtol=0, atol=0)


def test_a_tied_embedding_has_one_dense_gradient(torch_version):
    weight = operands(8192, width=256, dtype=torch.float32)[1]
    ids = torch.randint(8192, (2, 8))

    def peak(*functions):
        weight.grad = None
        return allocations(lambda: tied_loss(*functions, weight, ids).backward())[0] / weight.nbytes

    assert peak(plain_embedding, plain) >= 3
    assert peak(tied_embedding, linear_cross_entropy) < 1.15


def test_other_backwards_through_a_tied_embedding(torch_version):
    weight, ids = operands(20)[1], torch.tensor([[1, 3, 1]])
    other = torch.zeros_like(weight, requires_grad=True)

    def backwards(look_up):
        more, head = look_up(ids, weight, 3)
        rows, head = look_up(ids + 1, head, 3)
        loss, shared = linear_cross_entropy(rows * more, head, ids), (head + other).sin().sum()
        losses = loss, 2 * loss, rows.sum(), shared, shared + rows.sum() + more.sum(), shared + loss
        return [
            torch.autograd.grad(each, (weight, other), retain_graph=True, materialize_grads=True)
            for each in losses
        ]

    assert_close(backwards(tied_embedding), backwards(plain_embedding))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.full((3, 25), 1003)}, IndexError, "1003 is not one of the 1003"),
        ({"target": torch.full((3, 25), -1)}, IndexError, "-1 is not one"),
        ({"target": torch.zeros(3, 25)}, TypeError, "class indices"),
        ({"target": torch.zeros(75, dtype=torch.int64)}, ValueError, r"target \(75,\)"),
        ({"weight": torch.zeros(1003, 16)}, TypeError, "cast one"),
        ({"bias": torch.zeros(1)}, ValueError, r"shape \(1003,\)"),
        ({"reduction": "max"}, ValueError, "'max'"),
        ({"softcap": 0}, ValueError, "softcap is 0"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing is 2"),
    ],
)
def test_bad_arguments(change, error, message):
    given = dict(zip(("input", "weight", "target", "bias"), operands(), strict=True))
    with pytest.raises(error, match=message):
        linear_cross_entropy(**given | change)


def test_a_second_derivative_is_refused(torch_version):
    input, weight, target, _ = operands()
    loss = linear_cross_entropy(input, weight, target)
    with pytest.raises(RuntimeError):
        torch.autograd.grad(loss, input, create_graph=True)[0].square().sum().backward()


def test_an_offloaded_embedding_is_read_in_windows_and_keeps_its_bits(tmp_path):
    table = nn.Embedding(10_001, 1024, padding_idx=5)
    ids = torch.tensor([[10_000, 5, 1023], [1024, 0, 10_000]])
    expected, found = table(ids).detach(), []
    nbytes = table.weight.nbytes
    # A hook that has come and gone must not keep gradients from being offloaded.
    table.weight.register_post_accumulate_grad_hook(print).remove()
    memory.offload_weights(table, tmp_path)
    assert allocations(lambda: found.append(table(ids)))[1] < nbytes / 8
    assert torch.equal(found[0], expected)
    found[0].sum().backward()
    assert type(table.weight.grad) is type(table.weight)
    assert table(ids[:0]).shape == (0, 3, 1024)
    for wrong in (-1, 10_001):
        with pytest.raises(IndexError, match="10001 rows"):
            table(torch.tensor([wrong]))
