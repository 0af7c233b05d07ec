import pytest
import torch
from torch import nn
from torch.nn import functional

from hexp.models.pooled_convolution import convolve_and_pool


def convolve_and_pool_each_row(convolution, vectors, mask):
    """The definition, on each row without its padding, differentiated by torch."""
    size = convolution.kernel_size[0]
    maxima = []
    for row, length in zip(vectors, mask.sum(1)):
        features = convolution(functional.pad(row.T, (0, size - 1)))
        maxima.append(features[:, :length].relu().max(-1).values)
    return torch.stack(maxima)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("lengths", [[1], [2, 1], [7, 3, 1, 7, 5]])
def test_outputs_and_gradients_equal_those_of_dense_autograd(size, lengths):
    torch.manual_seed(size)
    convolution = nn.Conv1d(5, 11, size).double()
    vectors = torch.randn(len(lengths), max(lengths), 5, dtype=torch.float64, requires_grad=True)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    output_gradient = torch.randn(len(lengths), 11, dtype=torch.float64)
    inputs = (vectors, convolution.weight, convolution.bias)

    actual = convolve_and_pool(convolution, vectors, mask)
    expected = convolve_and_pool_each_row(convolution, vectors, mask)

    assert (expected == 0).any() and (expected > 0).any(), "both branches of the ReLU must be tested"
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient), torch.autograd.grad(expected, inputs, output_gradient)
    )


def test_gradients_are_float32_under_autocast():
    convolution = nn.Conv1d(2, 1, 2)
    with torch.no_grad():
        convolution.weight.copy_(torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]))
        convolution.bias.zero_()
    vectors = torch.tensor([[[0.0, 0.0], [1.0, 1.0], [1.0, 2.0]]], requires_grad=True)

    with torch.autocast("cpu", torch.bfloat16):
        maximum = convolve_and_pool(convolution, vectors, torch.ones(1, 3, dtype=torch.long))
    maximum.sum().backward()

    assert maximum.item() == 14  # The window of the last two tokens: 1 + 3 + 2 + 8.
    torch.testing.assert_close(vectors.grad, torch.tensor([[[0.0, 0.0], [1.0, 3.0], [2.0, 4.0]]]))
    torch.testing.assert_close(convolution.weight.grad, torch.tensor([[[1.0, 1.0], [1.0, 2.0]]]))


def test_evaluation_mode_calls_the_hooks_of_the_layer():
    convolution = nn.Conv1d(2, 3, 2).eval()
    shapes = []
    convolution.register_forward_hook(lambda layer, inputs, features: shapes.append(features.shape))
    convolve_and_pool(convolution, torch.ones(1, 4, 2), torch.ones(1, 4, dtype=torch.long))
    assert shapes == [(1, 3, 4)]
