"""The three networks of Babiker et al. that are trained from scratch.

Each reads the order-aware vectors of their Equation 1, and ends in a linear `head` that is as wide as the embeddings.
Outputs are independent of padding and of the other rows in the batch. The names of the layers are stored: they are the
keys of ``model.safetensors``.
"""

from abc import ABC, abstractmethod
from typing import override

import torch
from torch import Tensor, nn

from hexp.models.backends.batch import Batch
from hexp.models.encodings.base import NO_SEGMENT
from hexp.models.encodings.vocabulary import PAD_ID
from hexp.models.pooled_convolution import convolve_and_pool

_POSITION_ENCODING_BASE = 10_000.0
_INITIAL_EMBEDDING_RANGE = 0.15


def compute_position_encodings(length: int, like: Tensor) -> Tensor:
    """Return PE, the sinusoidal encoding, of shape (length, width). The width, type and device are those of `like`."""
    width = like.shape[-1]
    frequencies = _POSITION_ENCODING_BASE ** (-torch.arange(0, width, 2, device=like.device) / width)
    angles = torch.arange(length, device=like.device)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].to(like.dtype)


def compute_order_aware_vectors(embeddings: Tensor, segment_indices: Tensor) -> Tensor:
    """Compute t = (PE + x) * x, Equation 1 of Babiker et al. Each text of a pair counts its positions from 0.

    Args:
        embeddings: x, of shape (rows, tokens, width).
        segment_indices: The field of `Batch`, of shape (rows, tokens).

    Returns:
        t, of the same shape as `embeddings`.
    """
    in_second = segment_indices == 1
    token_counts = torch.where(in_second, in_second.cumsum(1), (segment_indices == 0).cumsum(1))
    positions = (token_counts - 1).clamp(min=0)
    return (compute_position_encodings(embeddings.shape[1], embeddings)[positions] + embeddings) * embeddings


def _compute_masked_softmax(scores: Tensor, is_allowed: Tensor) -> Tensor:
    """Return a softmax over the last axis that is 0 where `is_allowed` is false, even if that is everywhere."""
    return scores.masked_fill(~is_allowed, torch.finfo(scores.dtype).min).softmax(-1) * is_allowed


class Network(nn.Module, ABC):
    """An embedding, an encoder and a linear output layer.

    Args:
        vocabulary_size: The number of token ids.
        class_count: The number of logits.
        width: The size of the embeddings and of every hidden layer.
        dropout: The dropout rate before the output layer.
    """

    def __init__(self, vocabulary_size: int, class_count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width, padding_idx=PAD_ID)
        with torch.no_grad():
            self.embedding.weight[PAD_ID + 1 :].uniform_(-_INITIAL_EMBEDDING_RANGE, _INITIAL_EMBEDDING_RANGE)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, class_count)

    def embed(self, batch: Batch) -> Tensor:
        """Return the order-aware vectors, of shape (rows, tokens, width)."""
        return compute_order_aware_vectors(self.embedding(batch.ids), batch.segment_indices)

    @abstractmethod
    def encode(self, vectors: Tensor, batch: Batch) -> Tensor:
        """Reduce the result of `embed` to one vector for each row, of shape (rows, width)."""

    @override
    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.dropout(self.encode(self.embed(batch), batch)))


class CNN(Network):
    """The CNN of Kim (2014), with a dense layer, which gives the parameter count of Babiker et al."""

    KERNEL_SIZES = (2, 3, 4)

    def __init__(self, vocabulary_size: int, class_count: int, width: int, dropout: float) -> None:
        super().__init__(vocabulary_size, class_count, width, dropout)
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, size) for size in self.KERNEL_SIZES)
        self.dense = nn.Linear(len(self.KERNEL_SIZES) * width, width)

    @override
    def encode(self, vectors: Tensor, batch: Batch) -> Tensor:
        pooled = [convolve_and_pool(convolution, vectors, batch.attention_mask) for convolution in self.convolutions]
        return self.dense(torch.cat(pooled, dim=1)).relu()


class AttentionBiLSTM(Network):
    """The network of Zhou et al. (2016). It has two one-way LSTMs, since packed sequences are slow on a CPU."""

    def __init__(self, vocabulary_size: int, class_count: int, width: int, dropout: float) -> None:
        super().__init__(vocabulary_size, class_count, width, dropout)
        self.onward = nn.LSTM(width, width, batch_first=True)
        self.backward = nn.LSTM(width, width, batch_first=True)
        self.query = nn.Linear(width, 1, bias=False)

    @staticmethod
    def _reverse_tokens(vectors: Tensor, batch: Batch) -> Tensor:
        """Reverse each row's tokens, and leave its padding at the end."""
        length = vectors.shape[1]
        last_indices = batch.attention_mask.sum(1, keepdim=True) - 1
        indices = (last_indices - torch.arange(length, device=vectors.device)) % length
        return vectors.gather(1, indices[..., None].expand_as(vectors))

    def compute_attention_weights(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Return the attention weights, of shape (rows, tokens, 1), for `hidden` of shape (rows, tokens, width)."""
        return _compute_masked_softmax(self.query(hidden.tanh())[..., 0], batch.attention_mask.bool())[..., None]

    @override
    def encode(self, vectors: Tensor, batch: Batch) -> Tensor:
        forward_states, _ = self.onward(vectors)
        backward_states, _ = self.backward(self._reverse_tokens(vectors, batch))
        hidden = forward_states + self._reverse_tokens(backward_states, batch)
        return (self.compute_attention_weights(hidden, batch) * hidden).sum(1).tanh()


def _build_feed_forward(input_width: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


class DecomposableAttention(Network):
    """The network of Parikh et al. (2016). Both texts are in one row, and each token attends to the other text."""

    def __init__(self, vocabulary_size: int, class_count: int, width: int, dropout: float) -> None:
        super().__init__(vocabulary_size, class_count, width, dropout)
        self.attend = _build_feed_forward(width, width)
        self.compare = _build_feed_forward(2 * width, width)
        self.aggregate = _build_feed_forward(2 * width, width)

    @override
    def encode(self, vectors: Tensor, batch: Batch) -> Tensor:
        segments = batch.segment_indices
        is_word = segments != NO_SEGMENT
        in_other_text = (segments[:, :, None] != segments[:, None]) & is_word[:, :, None] & is_word[:, None]
        keys = self.attend(vectors)
        aligned = _compute_masked_softmax(keys @ keys.transpose(1, 2), in_other_text) @ vectors
        compared = self.compare(torch.cat([vectors, aligned], dim=-1))
        segment_sums = [(compared * (segments == index)[..., None]).sum(1) for index in (0, 1)]
        return self.aggregate(torch.cat(segment_sums, dim=-1))


NETWORKS: dict[str, type[Network]] = {
    "cnn": CNN,
    "attbilstm": AttentionBiLSTM,
    "decomposable-attention": DecomposableAttention,
}
