import pytest
import torch
from torch.testing import assert_close

from scrimp import reference
from scrimp.autograd import compress_grad
from scrimp.codecs import OneBit
from tests.support.tensors import assert_equal

pytestmark = pytest.mark.kernels


def test_the_gradient_goes_through_the_codec_and_the_residual_carries_on(device):
    x = torch.randn(20, 30, device=device, requires_grad=True)
    residual, expected_residual = torch.zeros(2, 20, 30, device=device)
    for _ in range(3):
        gradient, y = torch.randn_like(x), compress_grad(x, OneBit(), residual)
        assert_equal(y, x)
        packet = reference.encode(gradient, expected_residual, "onebit")
        [actual] = torch.autograd.grad(y, x, gradient)
        assert_close(actual, reference.decode(packet, 600, "onebit").view(20, 30))
        assert_close(residual, expected_residual)


def test_an_in_place_op_may_follow(device):
    x = torch.tensor([1.0, -1.0, 2.0, 3.0], device=device, requires_grad=True)
    compress_grad(x * 1, OneBit()).relu_().sum().backward()
    assert x.grad.tolist() == [0.75] * 4


def test_bad_arguments_are_refused_in_the_forward():
    with pytest.raises(ValueError, match=r"residual has shape \(3,\)"):
        compress_grad(torch.ones(4), OneBit(), torch.zeros(3))
    with pytest.raises(TypeError, match="pass an instance"):
        compress_grad(torch.ones(4), OneBit)
