"""The ops check their own operands, whatever Python did before, and then write nothing."""

import pytest
import torch

from scrimp import _C, _ops
from tests.support.tensors import assert_equal

pytestmark = pytest.mark.kernels


def packet(device, length=80):
    return torch.zeros(length, dtype=torch.uint8, device=device)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, r, p: (x.double(), r, p), "input 1 has dtype float64"),
        (lambda x, r, p: (x, r.int(), p), "residual 1 has dtype int32"),
        (lambda x, r, p: (x, r[:299], p), "residual 1 has 299 elements, but must have 300"),
        (lambda x, r, p: (x.view(15, 20).t(), r, p), "input 1 is not contiguous"),
        (
            lambda x, r, p: (x, r, p[:79]),
            "packet 1 has 79 bytes, but 300 elements in onebit take 80",
        ),
        (lambda x, r, p: (x, r, p.char()), "packet 1 has dtype"),
        (lambda x, r, p: (x, r, p.repeat(2)[1:81]), "multiple of 4 bytes"),
        (lambda x, r, p: (x, x[:], p), "residual 1 shares memory with input 1"),
        (lambda x, r, p: (x.untyped_storage().resize_(0).size() or x, r, p), "has been freed"),
    ],
)
def test_encode_refuses_before_it_writes_the_first_tensor(device, spoil, message):
    good = [torch.randn(300, device=device), torch.ones(300, device=device), packet(device)]
    bad = spoil(*(tensor.clone() for tensor in good))
    with pytest.raises(ValueError, match=message):
        _ops.encode(_ops.EncodeCall(*map(list, zip(good, bad, strict=True))), "onebit")
    assert_equal(good[1:], [torch.ones(300), packet("cpu")])


WRONG_PACKETS = {
    "unknown packet format 'twobit'": lambda device: ([packet(device)], "twobit"),
    "80 bytes, but 300 elements in float32 take 1200": lambda device: ([packet(device)], "float32"),
    "got 2 packets for 1 tensors": lambda device: ([packet(device)] * 2, "onebit"),
    "3 dimensions": lambda device: ([packet(device).view(1, 1, 80)], "onebit"),
    "0 rows": lambda device: ([packet(device).expand(0, 80)], "onebit"),
    "rows of stride 2": lambda device: ([packet(device, 160).view(80, 2).t()], "onebit"),
    "multiple of 4 bytes": lambda device: ([packet(device, 162).view(2, 81)[:, :80]], "onebit"),
}


@pytest.mark.parametrize("message", WRONG_PACKETS)
def test_decode_refusals(device, message):
    output, (packets, codec) = torch.ones(300, device=device), WRONG_PACKETS[message](device)
    with pytest.raises(ValueError, match=message):
        _ops.decode(packets, [output], codec)
    assert_equal(output, torch.ones(300))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda t: {"rule": "unheard"}, "unknown rule 'unheard'"),
        (lambda t: {"hyper": [0.1] * 3}, "takes 8 hyperparameters, but got 3"),
        (lambda t: {"hyper": [0.1] * 8}, "grad_norm must be given"),
        (lambda t: {"state_bits": 7}, "state_bits is 7"),
        (lambda t: {"state_bits": 8}, "state 0 has dtype float32, but must be uint8"),
        (lambda t: {"state": ([t[:9]], [], [])}, "state 0 has 9 elements, but must have 10"),
        (lambda t: {"state": ([t], [t], [])}, "shares memory"),
        (lambda t: {"keys": [1, 2]}, "got 2 keys for 1 tensors"),
    ],
)
def test_step_refusals(device, changes, message):
    weights, buffer, gradient = torch.ones(3, 10, device=device)
    counter = torch.zeros((), device=device)
    call = _ops.RuleCall(
        "sgd", [0.1, 0, 0, 0, 0, 0.9, 0, 0], 32, [weights], ([buffer], [], []), [0], [0]
    )
    vars(call).update(changes(buffer))
    with pytest.raises(ValueError, match=message):
        _ops.step(call, [gradient], [counter])
    assert_equal([weights, buffer, counter], [torch.ones(10), torch.ones(10), torch.tensor(0.0)])


def test_a_meta_tensor_does_not_silence_a_call():
    with pytest.raises(ValueError, match=r"\['cpu', 'meta'\]"):
        _ops.decode([packet("meta")], [torch.ones(300)], "onebit")


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="'sve'; choose from baseline"):
        _C.use_instruction_set("sve")
