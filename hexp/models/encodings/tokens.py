"""Masking at the level of token ids: a text is tokenized once, so removing a word changes no other word's ids."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple, override

import numpy as np

from hexp.errors import InputError
from hexp.models.encodings.base import (
    NO_SEGMENT,
    POSITIONS,
    SEGMENT_INDICES,
    TOKEN_IDS,
    ZERO_EMBEDDING_ID,
    EncodedText,
    Encoding,
    TokenRow,
    build_token_row,
    renumber_positions,
)
from hexp.text import SEPARATORS, Document, Span, Text, find_word_spans, get_segments, join_segments

_NO_TOKEN = -1


class Tokens(NamedTuple):
    """A tokenizer's output. Each field has one item for each token, and `spans` are offsets in the token's segment."""

    ids: Sequence[int]
    token_type_ids: Sequence[int]
    segment_indices: Sequence[int]
    spans: Sequence[Span]

    def to_row(self, uncounted_id: int | None = None) -> TokenRow:
        return build_token_row(self.ids, self.token_type_ids, self.segment_indices, uncounted_id)


@dataclass(frozen=True)
class WordWindow:
    """The words of each text that a trained model reads: the ``first`` or ``last`` `max_words`, or else all."""

    max_words: int | None = None
    keep: str = "first"

    def select_words[T](self, words: list[T]) -> list[T]:
        """Return the items of `words`, one for each word of a text, that are inside the window."""
        if self.max_words is None:
            return words
        return words[: self.max_words] if self.keep == "first" else words[-self.max_words :]

    def find_span(self, text: str) -> Span:
        """Return the character offsets of the window in `text`."""
        if self.max_words is None or len(spans := find_word_spans(text)) <= self.max_words:
            return 0, len(text)
        selected = self.select_words(spans)
        return (0, selected[-1][1]) if self.keep == "first" else (selected[0][0], len(text))


class EncodedTokens(EncodedText):
    """A text's tokens, aligned with its words.

    Attributes:
        row: The unmasked row.
        word_starts, word_stops: The range of word positions that each token overlaps. It usually has one word, and
            is empty for a special token.
        first_tokens: The index of each word's first token, or -1 if it has none.
    """

    def __init__(self, encoding: TokenEncoding, document: Document) -> None:
        self.encoding = encoding
        self.word_count = len(document.words)
        tokens = encoding.tokenize(encoding.apply_window(document.text))
        self.row = tokens.to_row(encoding.uncounted_id)
        self._align_tokens(document, np.array(tokens.spans, dtype=int).reshape(-1, 2))
        self._index_words()

        # A word that the tokenizer drops, such as a zero-width space, is not truncated: it is seen and has no effect.
        tokenless_positions: list[int] = []
        for start, stop in document.segment_ranges:
            candidates = (start + np.flatnonzero(self.first_tokens[start:stop] == _NO_TOKEN)).tolist()
            tokenless_positions += takewhile(
                lambda index: not encoding.tokenize_word(document.words[index]), candidates
            )
        self.tokenless_positions = tokenless_positions
        self.seen = np.union1d(self.seen, tokenless_positions).astype(int)

    def _align_tokens(self, document: Document, token_spans: np.ndarray) -> None:
        """Set `word_starts` and `word_stops`. `token_spans` are relative to the word window."""
        word_spans = np.array(document.offsets)
        self.word_starts = np.zeros(len(token_spans), dtype=int)
        self.word_stops = np.zeros(len(token_spans), dtype=int)
        for segment_index, text in enumerate(get_segments(document.text)):
            first_word, stop_word = document.segment_ranges[segment_index]
            in_segment = self.row[SEGMENT_INDICES] == segment_index
            window_start, _ = self.encoding.find_window_span(text)
            spans = token_spans[in_segment] + window_start
            starts = first_word + np.searchsorted(word_spans[first_word:stop_word, 1], spans[:, 0], side="right")
            stops = first_word + np.searchsorted(word_spans[first_word:stop_word, 0], spans[:, 1], side="left")
            # A token of spaces belongs to the next word, unless that word is truncated. A separator belongs to none.
            token_texts = [text[start:end] for start, end in spans.tolist()]
            is_space = np.array([not token_text.strip() for token_text in token_texts], dtype=bool)
            has_word = np.array(list(map(SEPARATORS.isdisjoint, token_texts)), dtype=bool)
            has_word &= starts < stops[~is_space].max(initial=first_word)
            stops[is_space] = np.where(has_word, starts + 1, starts)[is_space]
            self.word_starts[in_segment] = starts
            self.word_stops[in_segment] = np.maximum(starts, stops)

    def _index_words(self) -> None:
        """Set `first_tokens`, `seen` and the lookup tables for masking."""
        self.first_tokens = np.full(self.word_count, _NO_TOKEN)
        for token_index in reversed(range(len(self.word_starts))):
            self.first_tokens[self.word_starts[token_index] : self.word_stops[token_index]] = token_index
        self.seen = np.union1d(np.flatnonzero(self.first_tokens != _NO_TOKEN), self.tokenless_positions).astype(int)
        # These have shape (k, tokens), where k is the maximum number of words that a token overlaps. It is usually 1.
        words = self.word_starts + np.arange((self.word_stops - self.word_starts).max(initial=1))[:, None]
        self._is_overlap = words < self.word_stops
        self._overlapped_words = np.where(self._is_overlap, words, 0)
        is_first_token = self.first_tokens[self._overlapped_words] == np.arange(words.shape[1])
        self._is_first_token = self._is_overlap & is_first_token
        self._has_continuation_tokens = not np.array_equal(self._is_overlap, self._is_first_token)

    def select_tokens(self, token_indices: np.ndarray) -> EncodedTokens:
        """Return a copy that has only the tokens at `token_indices`."""
        selection = copy.copy(self)
        selection.row = renumber_positions(self.row[:, token_indices])
        selection.word_starts = self.word_starts[token_indices]
        selection.word_stops = self.word_stops[token_indices]
        selection._index_words()
        return selection

    def get_token_coverage(self) -> np.ndarray:
        """Return booleans of shape (seen words, tokens), true where the token overlaps the word."""
        return (self.word_starts <= self.seen[:, None]) & (self.seen[:, None] < self.word_stops)

    @override
    def build_masked_rows(self, dropped: np.ndarray, mask: str, replacement: str | None) -> list[TokenRow]:
        row = self.row
        if len(row) > POSITIONS:
            rows = self._mask_row(row, dropped, mask, replacement)
            return rows if mask == "pad-hidden" else list(map(renumber_positions, rows))
        if mask == "pad-hidden":
            # A token that nothing attends to can be deleted, as long as the others keep their positions.
            row = np.vstack([row, np.arange(row.shape[1], dtype=row.dtype)])
        return self._mask_row(row, dropped, mask, replacement)

    def _mask_row(self, row: TokenRow, dropped: np.ndarray, mask: str, replacement: str | None) -> list[TokenRow]:
        """The rows are in column-major order, so that each is one block of memory, which is fast to hash and copy."""
        is_dropped = dropped.take(self._overlapped_words, axis=1)
        is_replaced = (is_dropped & self._is_first_token).any(axis=1)  # (masks, tokens)
        replacement_ids = self.encoding.get_replacement_ids(mask, replacement)

        if len(replacement_ids) == 1 and not self._has_continuation_tokens:  # No row changes its length.
            rows = row.T[None].repeat(len(dropped), axis=0).mT
            # This puts the replacement id where `is_replaced` is true, and keeps the token's id elsewhere.
            rows[:, TOKEN_IDS] += is_replaced * (replacement_ids[0] - row[TOKEN_IDS])
            return list(rows)

        is_removed = (is_dropped & self._is_overlap).any(axis=1)
        # A kept token appears once, a removed word's first token once for each replacement id, and its others never.
        repeat_counts = ~is_removed + is_replaced * np.int32(len(replacement_ids))
        lengths = repeat_counts.sum(axis=1)
        if self.encoding.max_tokens is not None and lengths.max(initial=0) > self.encoding.max_tokens:
            raise InputError(
                f"With `replacement` {replacement!r} the text exceeds the model's limit of "
                f"{self.encoding.max_tokens:,} tokens. Use a replacement of one token."
            )
        sources = np.arange(is_removed.size).repeat(repeat_counts.ravel())  # Flat indices into (masks, tokens).
        concatenated = row.T.take(sources % row.shape[1], axis=0).T
        if replacement_ids:
            (targets,) = is_replaced.take(sources).nonzero()
            concatenated[TOKEN_IDS, targets.reshape(-1, len(replacement_ids))] = replacement_ids
        return [concatenated[:, start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]

    @override
    def build_reordered_rows(self, order: np.ndarray) -> list[TokenRow]:
        word_ranks = np.zeros(self.word_count, dtype=int)
        word_ranks[self.seen[order]] = np.arange(len(order))
        word_tokens = np.flatnonzero(self.word_stops > self.word_starts)
        token_order = np.argsort(word_ranks[self.word_starts[word_tokens]], kind="stable")
        row = self.row.copy()
        row[:, word_tokens] = self.row[:, word_tokens[token_order]]
        return [renumber_positions(row)]


class TokenEncoding(Encoding):
    """An encoding whose tokenizer reports the character offsets of its tokens.

    Attributes:
        pad_id: The id of the pad token, if there is one.
        uncounted_id: The id of the token that the model skips when it numbers positions, if there is one.
        max_tokens: The maximum length of a row, if there is one.
        window: The words that are tokenized.
    """

    pad_id: int | None
    uncounted_id: int | None = None
    max_tokens: int | None = None
    window = WordWindow()

    @property
    @override
    def settings(self) -> dict[str, object]:
        return {"max_tokens": self.max_tokens, "max_words": self.window.max_words, "keep": self.window.keep}

    @abstractmethod
    def tokenize(self, text: Text) -> Tokens:
        """Tokenize `text`, with its special tokens, and truncate it to `max_tokens`."""

    def tokenize_word(self, word: str) -> list[int]:
        """Return the ids of `word`, without special tokens."""
        tokens = self.tokenize(word)
        return [token_id for token_id, index in zip(tokens.ids, tokens.segment_indices) if index != NO_SEGMENT]

    def blank_markup(self, text: str) -> str:
        """Return `text` with white space of the same length in place of any markup that the model does not read."""
        return text

    def find_window_span(self, text: str) -> Span:
        """Return the character offsets of `window` in one segment."""
        return self.window.find_span(self.blank_markup(text))

    def apply_window(self, text: Text) -> Text:
        """Return each segment of `text` cut to `window`."""
        return join_segments([segment[slice(*self.find_window_span(segment))] for segment in get_segments(text)])

    def get_replacement_ids(self, mask: str, replacement: str | None) -> list[int]:
        """Return the ids that replace a removed word in the mode `mask`. The list is empty if the word is deleted."""
        if mask == "pad-hidden":
            return []
        if replacement is not None:
            return self.tokenize_word(replacement)
        if mask == "pad" and self.pad_id is not None:
            return [self.pad_id]
        return [ZERO_EMBEDDING_ID] if mask == "zero" else []

    @override
    def encode(self, document: Document) -> EncodedTokens:
        return EncodedTokens(self, document)

    @override
    def build_rows(self, text: Text) -> list[TokenRow]:
        return [self.tokenize(self.apply_window(text)).to_row(self.uncounted_id)]
