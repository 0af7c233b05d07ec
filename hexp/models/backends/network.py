"""The back end of the small networks of `hexp.train`, with a fused pass for the CNN."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from hexp.models.backends.batch import Batch
from hexp.models.backends.torch_backend import ForwardFactory, TorchBackend
from hexp.models.encodings.base import ZERO_EMBEDDING_ID, TokenRow
from hexp.models.encodings.vocabulary import PAD_ID
from hexp.models.networks import CNN, Network, compute_position_encodings


class NetworkBackend(TorchBackend):
    """Runs one of `hexp.models.networks.NETWORKS`."""

    module: Network
    masks = ("pad", "del", "zero")
    padding_id = PAD_ID
    max_cpu_batch_tokens = 8192
    max_gpu_batch_tokens = 131_072

    @property
    @override
    def embedding(self) -> nn.Embedding:
        return self.module.embedding

    @property
    @override
    def head(self) -> nn.Linear:
        return self.module.head

    @override
    def compute_logits(self, batch: Batch) -> Tensor:
        return self.module(batch)

    @override
    def get_fused_factory(self) -> ForwardFactory | None:
        network = self.module
        if not isinstance(network, CNN) or self.precision != "float32":
            return None

        def compute_fused_logits(rows: Sequence[TokenRow]) -> Tensor:
            return _convolve_distinct_ngrams(network, self.collate(rows))

        return lambda: compute_fused_logits


def _convolve_distinct_ngrams(network: CNN, batch: Batch) -> Tensor:
    """Return the CNN's logits. Masked copies of a text share most of their n-grams, so each is convolved once."""
    length = batch.ids.shape[1]
    is_token = batch.attention_mask.bool()
    row_starts = functional.pad(is_token.sum(1).cumsum(0), (1, -1))

    # Embed each distinct (id, position). One more vector, of zeros, stands for everything after the end of a row.
    keys, vector_indices = ((batch.ids - ZERO_EMBEDDING_ID) * length + batch.positions).unique(return_inverse=True)
    ids = keys // length + ZERO_EMBEDDING_ID
    embedded = network.embedding(ids.clamp(min=0)) * (ids != ZERO_EMBEDDING_ID)[:, None]
    vectors = (compute_position_encodings(length, embedded)[keys % length] + embedded) * embedded
    vectors = functional.pad(vectors, (0, 0, 0, 1))
    vector_count = len(vectors)
    end_index = vector_count - 1
    max_offset = max(CNN.KERNEL_SIZES) - 1
    vector_indices = functional.pad(vector_indices.where(is_token, end_index), (0, max_offset), value=end_index)

    # Each convolution is one token wider than the last, so its n-grams extend the previous ones by a token.
    ngrams = torch.arange(vector_count)[:, None]  # (distinct n-grams, n): indices into `vectors`.
    ngram_indices = vector_indices[:, :length][is_token]  # The n-gram that starts at each token.
    pooled = []
    for size, convolution in zip(CNN.KERNEL_SIZES, network.convolutions):
        assert isinstance(convolution, nn.Conv1d) and convolution.bias is not None
        last_tokens = vector_indices[:, size - 1 : size - 1 + length][is_token]
        keys, ngram_indices = (ngram_indices * vector_count + last_tokens).unique(return_inverse=True)
        ngrams = torch.column_stack([ngrams[keys // vector_count], keys % vector_count])
        products = (vectors @ convolution.weight.permute(2, 1, 0).contiguous()).flatten(0, 1)  # By offset, then vector.
        convolved = functional.embedding_bag(ngrams + torch.arange(size) * vector_count, products, mode="sum")
        maxima = functional.embedding_bag(ngram_indices, convolved, row_starts, mode="max")
        pooled.append((maxima + convolution.bias).relu())
    return network.head(network.dense(torch.cat(pooled, dim=1)).relu())
