"""The interface of an encoding: it turns a text and a mask into rows for a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import override

import numpy as np
from numpy.typing import NDArray

from hexp.text import Document, Text

type TokenRow = NDArray[np.int32]
"""One tokenized input, of shape (3, tokens). A fourth line holds the positions, if they are not 0, 1, 2, ..."""
type Row = Text | TokenRow
"""One model input, in the form that its back end reads."""

TOKEN_IDS, TOKEN_TYPE_IDS, SEGMENT_INDICES, POSITIONS = range(4)
"""The lines of a `TokenRow`. A segment index is 0 or 1 for the two texts of a pair, or `NO_SEGMENT`."""
NO_SEGMENT = -1
"""The segment index of a special token, and of padding."""
ZERO_EMBEDDING_ID = -1
"""The id of a token whose embedding is replaced by zeros."""
PAD_POSITION = -1
"""The position that a RoBERTa-like model gives a pad token in the text itself. The next token's does not count it."""


def renumber_positions(row: TokenRow) -> TokenRow:
    """Return `row` with consecutive positions, apart from those that are `PAD_POSITION`."""
    if len(row) <= POSITIONS:
        return row
    is_counted = row[POSITIONS] != PAD_POSITION
    return np.vstack([row[:POSITIONS], np.where(is_counted, is_counted.cumsum() - 1, PAD_POSITION)], dtype=row.dtype)


def build_token_row(
    token_ids: Sequence[int], token_type_ids: Sequence[int], segment_indices: Sequence[int], uncounted_id: int | None
) -> TokenRow:
    """Return the row that a back end reads. Any token with `uncounted_id` gets `PAD_POSITION`."""
    lines = [token_ids, token_type_ids, segment_indices]
    if uncounted_id is not None and uncounted_id in token_ids:
        lines.append([PAD_POSITION if token_id == uncounted_id else 0 for token_id in token_ids])
    return renumber_positions(np.array(lines, dtype=np.int32).reshape(len(lines), -1))


class EncodedText(ABC):
    """A text that is prepared once for one model, from which perturbed rows are built.

    Attributes:
        seen: The positions of the words that are not truncated.
        tokenless_positions: The positions in `seen` of words for which the tokenizer yields no token.
        rows_per_mask: The number of consecutive rows that one mask becomes.
    """

    seen: np.ndarray
    tokenless_positions: Sequence[int] = ()
    rows_per_mask = 1

    @abstractmethod
    def build_masked_rows(self, dropped: np.ndarray, mask: str, replacement: str | None) -> Sequence[Row]:
        """Build the rows for several masks.

        Args:
            dropped: Booleans of shape (masks, all words of the document), true where a word is removed.
            mask: The mask mode.
            replacement: The word that replaces each removed word, if any.

        Returns:
            `rows_per_mask` rows for each mask.
        """

    @abstractmethod
    def build_reordered_rows(self, order: np.ndarray) -> Sequence[Row]:
        """Build the rows with the seen words permuted by `order`. No word may move to the other text of a pair."""


class MultiRowEncodedText(EncodedText):
    """Several encodings of one document, each of which yields a row. A word is seen if any of them sees it."""

    def __init__(self, encoded_texts: Sequence[EncodedText]) -> None:
        self.encoded_texts = encoded_texts
        self.rows_per_mask = len(encoded_texts)
        self.seen = reduce(np.union1d, [encoded.seen for encoded in encoded_texts])

    @override
    def build_masked_rows(self, dropped: np.ndarray, mask: str, replacement: str | None) -> list[Row]:
        row_lists = [encoded.build_masked_rows(dropped, mask, replacement) for encoded in self.encoded_texts]
        return [row for mask_rows in zip(*row_lists) for row in mask_rows]

    @override
    def build_reordered_rows(self, order: np.ndarray) -> list[Row]:
        positions = self.seen[order]
        rows: list[Row] = []
        for encoded in self.encoded_texts:
            seen_positions = positions[np.isin(positions, encoded.seen)]
            rows += encoded.build_reordered_rows(np.searchsorted(encoded.seen, seen_positions))
        return rows


class Encoding(ABC):
    """Turns texts into rows.

    Attributes:
        masks: The mask modes that work without a replacement string, the default first.
    """

    masks: tuple[str, ...] = ("del",)

    @property
    def settings(self) -> dict[str, object]:
        """The settings that affect outputs but not a short text's rows. They are hashed, so the keys are stored."""
        return {}

    @abstractmethod
    def encode(self, document: Document) -> EncodedText:
        """Prepare `document` for masking."""

    @abstractmethod
    def build_rows(self, text: Text) -> Sequence[Row]:
        """Build the rows of the unmasked `text`."""

    def is_truncated(self, text: Text) -> bool:
        """Return whether the model's limit on tokens cuts off any of `text`."""
        return False

    def reduce(self, outputs: np.ndarray) -> np.ndarray:
        """Reduce the back end's outputs, of shape (masks, rows per mask, width), to shape (masks, classes)."""
        return outputs[:, 0]
