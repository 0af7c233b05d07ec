"""Grouping token rows into batches, and collating a batch into padded tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hexp.models.devices import copy_to_device
from hexp.models.encodings.base import NO_SEGMENT, POSITIONS, TokenRow


class Batch(NamedTuple):
    """Int64 tensors of shape (rows, tokens), padded on the right.

    Attributes:
        ids: The token ids.
        token_type_ids: The tokenizer's token type ids.
        segment_indices: 0 or 1 for the two texts of a pair, and `NO_SEGMENT` for special tokens and padding.
        positions: Each token's position, from 0.
        attention_mask: 0 for padding, and 1 elsewhere.
    """

    ids: Tensor
    token_type_ids: Tensor
    segment_indices: Tensor
    positions: Tensor
    attention_mask: Tensor


def get_row_lengths(rows: Sequence[TokenRow]) -> np.ndarray:
    """Return the number of tokens in each row."""
    return np.array([row.shape[1] for row in rows], dtype=np.int64)


def group_by_length(lengths: np.ndarray, *, max_rows: int, max_tokens: int, max_padding: float) -> Iterator[list[int]]:
    """Sort rows by length and cut them into batches, each as large as the limits allow.

    Args:
        lengths: The number of tokens in each row.
        max_rows: The maximum number of rows in a batch.
        max_tokens: The maximum number of tokens in a batch, padding included. A longer row is a batch by itself.
        max_padding: The maximum number of padding tokens in a batch.

    Yields:
        The indices into `lengths` of each batch.
    """
    order = np.argsort(lengths, kind="stable")
    while len(order):
        candidate_lengths = lengths[order[:max_rows]]
        padded_sizes = np.arange(1, len(candidate_lengths) + 1) * candidate_lengths
        fits = (padded_sizes <= max_tokens) & (padded_sizes - candidate_lengths.cumsum() <= max_padding)
        row_count = max(1, int(fits.sum()))  # Both sizes only grow, so `fits` is true for a prefix.
        yield order[:row_count].tolist()
        order = order[row_count:]


def concatenate_rows(rows: Sequence[TokenRow]) -> TokenRow:
    """Join rows end to end. If any row has a line of positions, so does the result."""
    if len(set(map(len, rows))) > 1:
        rows = [row if len(row) > POSITIONS else np.vstack([row, np.arange(row.shape[1])]) for row in rows]
    return np.concatenate(rows, axis=1, dtype=np.int32)


def collate_tokens(tokens: TokenRow, lengths: np.ndarray, padding_id: int, device: torch.device) -> Batch:
    """Pad concatenated rows. Only the real tokens are copied to `device`, and nothing is read back.

    Args:
        tokens: The result of `concatenate_rows`.
        lengths: The number of tokens in each row.
        padding_id: The id of the padding. An empty row becomes one such token, which is attended to.
        device: The device of the batch.
    """
    padding_token = np.array([[padding_id], [0], [NO_SEGMENT], [0]], dtype=np.int32)[: len(tokens)]
    table = copy_to_device(np.hstack([padding_token, tokens]), device).long()
    row_lengths = copy_to_device(lengths, device)[:, None]
    row_starts = 1 + row_lengths.cumsum(dim=0) - row_lengths
    offsets = torch.arange(max(1, int(lengths.max())), device=device)
    is_token = offsets < row_lengths
    indices = (row_starts + offsets) * is_token
    lines = table.index_select(1, indices.flatten()).unflatten(1, indices.shape)
    positions = lines[POSITIONS].where(is_token, offsets) if len(lines) > POSITIONS else offsets.repeat(len(lengths), 1)
    ids, token_type_ids, segment_indices = lines[:POSITIONS]
    return Batch(ids, token_type_ids, segment_indices, positions, (is_token | (offsets == 0)).long())
