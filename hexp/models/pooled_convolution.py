"""A convolution with ReLU and max pooling over the tokens, whose gradient costs a fraction of the dense one.

Max pooling selects one window for each row and filter, so the gradient is zero at every other window. torch's own
backward pass multiplies those zeros too, and takes twice as long as the forward pass.
"""

from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional


def pad_for_convolution(vectors: Tensor, size: int) -> Tensor:
    """Return `vectors` with channels first, and zeros appended so that a kernel of `size` starts at every token."""
    return functional.pad(vectors.transpose(1, 2), (0, size - 1))


def _find_maxima(features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return each filter's maximum after ReLU and the index of its window, both of shape (rows, filters)."""
    return (features.relu() * mask[:, None]).max(-1)


class _SparseGradient(torch.autograd.Function):
    """`convolve_and_pool`, with a backward pass that sums over the selected windows by `embedding_bag`."""

    @staticmethod
    @override
    def forward(context: Any, vectors: Tensor, mask: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        features = functional.conv1d(pad_for_convolution(vectors, weight.shape[-1]), weight, bias)
        maxima, window_indices = _find_maxima(features, mask)
        context.save_for_backward(vectors, weight, maxima, window_indices)
        return maxima

    @staticmethod
    @override
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        vectors, weight, maxima, window_indices = context.saved_tensors
        filter_count, width, size = weight.shape
        gradient = (gradient * (maxima > 0)).to(weight.dtype)
        padded = functional.pad(vectors, (0, 0, 0, size - 1))
        tokens = padded.reshape(-1, width)
        starts = window_indices + padded.shape[1] * torch.arange(len(padded))[:, None]  # Indices into `tokens`.

        # A filter's gradient is the weighted sum of the windows that it selected.
        offsets = torch.arange(size)[:, None]
        weight_gradient = functional.embedding_bag(
            (starts.T[:, None] + offsets).flatten(0, 1),
            tokens,
            mode="sum",
            per_sample_weights=gradient.T.repeat_interleave(size, dim=0),
        )

        # A token's gradient is the weighted sum of the filters' slices that were applied to it.
        token_indices, order = (starts[..., None] + offsets.T).flatten().sort(stable=True)
        token_gradient = functional.embedding_bag(
            order % (filter_count * size),
            weight.transpose(1, 2).reshape(-1, width),
            offsets=torch.searchsorted(token_indices, torch.arange(len(tokens))),
            mode="sum",
            per_sample_weights=gradient.flatten()[order // size],
        )
        return (
            token_gradient.view_as(padded)[:, : vectors.shape[1]],
            None,
            weight_gradient.view(filter_count, size, width).transpose(1, 2),
            gradient.sum(0),
        )


def convolve_and_pool(convolution: nn.Module, vectors: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum over the tokens of ReLU(`convolution`), of shape (rows, filters).

    Args:
        convolution: The filters, an `nn.Conv1d`. A window starts at every token.
        vectors: The input, of shape (rows, tokens, width).
        mask: 1 for a token and 0 for padding, of shape (rows, tokens).
    """
    assert isinstance(convolution, nn.Conv1d)
    # Only training takes this path, since it calls no hook of the layer and has no second derivative.
    if convolution.training and vectors.is_cpu:
        return _SparseGradient.apply(vectors, mask, convolution.weight, convolution.bias)
    return _find_maxima(convolution(pad_for_convolution(vectors, convolution.kernel_size[0])), mask)[0]
