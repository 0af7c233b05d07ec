"""A forward pass for BERT-like classifiers that computes the same logits as transformers with less work.

- Rows are concatenated, so nothing is computed for padding.
- Masked copies of a text share most of their tokens, and the first layer projects each distinct token once.
- Queries, keys and values come from one matrix product, and GELU is applied in place.
- The head reads only the first token, so the last layer is computed for that token alone.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hexp.models.backends import bert
from hexp.models.backends.batch import concatenate_rows, get_row_lengths
from hexp.models.backends.cpu_fast_path.linear import PackedLinear
from hexp.models.encodings.base import POSITIONS, TOKEN_IDS, TOKEN_TYPE_IDS, ZERO_EMBEDDING_ID, TokenRow

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKEN_COUNT_MULTIPLE = 16
"""With oneDNN, token counts are rounded up to a multiple of this, since it compiles a kernel for each new shape."""


class _FusedLayer:
    """One encoder layer. Matrix products are in `dtype`. The residual stream and the norms stay in float32."""

    def __init__(self, layer: bert.EncoderLayer, head_count: int, dtype: torch.dtype, is_last: bool) -> None:
        self.layer = layer
        self.head_count = head_count
        input_projections = [layer.query] if is_last else [layer.query, layer.key, layer.value]
        self.input_projection = PackedLinear(*input_projections, dtype=dtype)
        self.attention_output = PackedLinear(layer.output, dtype=dtype)
        self.intermediate_projection = PackedLinear(layer.intermediate_projection, dtype=dtype)
        self.output_projection = PackedLinear(layer.output_projection, dtype=dtype)
        self.has_gelu = type(layer.activation).__name__ == "GELUActivation"

    def compute_attention(self, projected: Tensor, lengths: Sequence[int]) -> Tensor:
        """From queries, keys and values of shape (tokens, 3 * width) to context vectors of shape (tokens, width)."""
        context = projected.new_zeros(len(projected), projected.shape[1] // 3)
        for source, destination in zip(_split_by_length(projected, lengths), _split_by_length(context, lengths)):
            queries, keys, values = source.unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            destination.unflatten(-1, (self.head_count, -1)).copy_(attended.transpose(1, 2))
        return context

    def compute_first_token_attention(self, first_hidden: Tensor, hidden: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return the context vector of each row's first token, of shape (rows, width).

        No key or value is computed. The query is multiplied into the key weights, and the value weights are applied
        after the weighted sum. The key bias is constant across tokens, so it cancels in the softmax.
        """
        key_weights = self.layer.key.weight.unflatten(0, (self.head_count, -1))  # (heads, head width, width)
        value_weights = self.layer.value.weight.unflatten(0, (self.head_count, -1))
        queries = self.input_projection(first_hidden).float().unflatten(-1, (self.head_count, -1)).transpose(0, 1)
        hidden_queries = (queries @ key_weights).transpose(0, 1) / queries.shape[-1] ** 0.5  # (rows, heads, width)
        groups = list(_split_by_length(hidden, lengths))
        group_queries = hidden_queries.split([len(group) for group in groups])
        pooled = torch.cat([(query @ group.mT).softmax(-1) @ group for query, group in zip(group_queries, groups)])
        return (pooled.transpose(0, 1) @ value_weights.mT).transpose(0, 1).flatten(1) + self.layer.value.bias

    def apply_feed_forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        """Apply everything in the layer that follows attention. `hidden` is overwritten."""
        hidden = self.layer.first_norm(hidden.add_(self.attention_output(context)))
        intermediate = self.intermediate_projection(hidden, gelu=self.has_gelu)
        if not self.has_gelu:
            intermediate = self.layer.activation(intermediate)
        return self.layer.second_norm(hidden.add_(self.output_projection(intermediate)))


def _split_by_length(vectors: Tensor, lengths: Sequence[int]) -> Iterator[Tensor]:
    """Yield a view of shape (rows, length, width) for each run of rows that have the same length."""
    start = 0
    for length, run in groupby(lengths):
        stop = start + length * len(list(run))
        yield vectors[start:stop].unflatten(0, (-1, length))
        start = stop


class FusedBert:
    """A `ForwardFunction` for a module for which `bert.has_fused_pass` is true.

    Args:
        module: The classifier.
        first_position: The position id of a row's first token.
        uses_token_types: Whether the module is given the token type ids. Otherwise they are 0.
        dtype: The type of the encoder's matrix products.
    """

    def __init__(
        self, module: PreTrainedModel, *, first_position: int, uses_token_types: bool, dtype: torch.dtype
    ) -> None:
        self.module = module
        self.first_position = first_position
        self.uses_token_types = uses_token_types
        layers = bert.get_encoder_layers(module)
        head_count = module.config.num_attention_heads
        self.layers = [_FusedLayer(layer, head_count, dtype, is_last=layer is layers[-1]) for layer in layers]

    def _pad_to_multiple(self, indices: np.ndarray) -> np.ndarray:
        uses_onednn = self.layers[0].input_projection.weight.is_mkldnn
        return np.pad(indices, (0, -len(indices) % _TOKEN_COUNT_MULTIPLE), mode="edge") if uses_onednn else indices

    def _embed_distinct_tokens(self, tokens: TokenRow, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the embedding of each distinct (id, position, type), and each token's index into them."""
        ids = tokens[TOKEN_IDS].astype(np.int64)
        types = tokens[TOKEN_TYPE_IDS]
        if len(tokens) > POSITIONS:
            positions = tokens[POSITIONS]
        else:
            positions = np.arange(len(ids)) - (lengths.cumsum() - lengths).repeat(lengths)
        keys = (ids * (np.ptp(positions) + 1) + positions) * (types.max() + 1) + types
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        distinct = np.stack([ids, types, positions])[:, None, self._pad_to_multiple(first_indices)]
        distinct_ids, distinct_types, distinct_positions = torch.from_numpy(distinct)

        embeddings = self.module.base_model.embeddings
        arguments = {"position_ids": distinct_positions + self.first_position}
        if hasattr(embeddings, "token_type_embeddings"):
            arguments["token_type_ids"] = distinct_types if self.uses_token_types else torch.zeros_like(distinct_types)
        vectors = embeddings.word_embeddings(distinct_ids.clamp(min=0)) * (distinct_ids != ZERO_EMBEDDING_ID)[..., None]
        embedded = embeddings(input_ids=None, inputs_embeds=vectors, **arguments)
        return embedded[0], torch.from_numpy(self._pad_to_multiple(inverse))

    def __call__(self, rows: Sequence[TokenRow]) -> Tensor:
        row_lengths = get_row_lengths(rows)
        lengths = row_lengths.tolist()
        distinct_hidden, token_indices = self._embed_distinct_tokens(concatenate_rows(rows), row_lengths)
        hidden = distinct_hidden[token_indices]
        *inner_layers, last_layer = self.layers
        for layer in inner_layers:
            if layer is inner_layers[0]:
                projected = layer.input_projection(distinct_hidden)[token_indices]
            else:
                projected = layer.input_projection(hidden)
            hidden = layer.apply_feed_forward(hidden, layer.compute_attention(projected, lengths))
        first_hidden = hidden[row_lengths.cumsum() - row_lengths]
        context = last_layer.compute_first_token_attention(first_hidden, hidden, lengths)
        dense, activation, output = bert.get_classification_head(self.module)
        return output(activation(dense(last_layer.apply_feed_forward(first_hidden, context))))
