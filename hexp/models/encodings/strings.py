"""Encodings that mask the string itself: for a function, a prompt, or a tokenizer without offsets."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, cast, override

import numpy as np
from numpy.typing import ArrayLike

from hexp.errors import InputError, wrap_parse_errors
from hexp.models.encodings.base import EncodedText, Encoding, Row, TokenRow, build_token_row
from hexp.models.hub import suppress_transformers_logging
from hexp.text import SEPARATORS, Document, Span, Text, find_word_spans, get_segments, join_segments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class _StringSegment:
    """One text of a pair, or a single text, which is rebuilt around removed words with its own spacing.

    Attributes:
        positions: The positions of its words in the document.
        prefix, suffix: The characters before the first word and after the last.
        gaps: The characters between each word and the one before it.
    """

    def __init__(self, text: str, spans: Sequence[Span], first_position: int) -> None:
        self.positions = np.arange(first_position, first_position + len(spans))
        self.prefix = text[: spans[0][0]]
        self.suffix = text[spans[-1][1] :]
        gaps = ["", *(text[end:start] for (_, end), (start, _) in pairwise(spans))]
        self.gaps = np.array(gaps, dtype=object)
        self.words = np.array([text[start:end] for start, end in spans], dtype=object)
        self._spaces = "".join(filter(str.isspace, set("".join(gaps)) - SEPARATORS))
        # A deleted word's gap is deleted too, unless that would join its neighbours or lose more than spaces.
        keeps_gap = [bool(gap.strip(self._spaces)) or not next_gap for gap, next_gap in pairwise([*gaps, ""])]
        self.gaps_after_deletion = np.where(keeps_gap, self.gaps, "")

    def join_pieces(self, pieces: list[str]) -> str:
        body = "".join(pieces)
        return self.prefix + ("" if body.isspace() else body.strip(self._spaces)) + self.suffix

    def build_masked_strings(self, dropped: np.ndarray, replacement: str | None) -> list[str]:
        substitutes = self.gaps_after_deletion if replacement is None else self.gaps + replacement
        pieces = np.where(dropped[:, self.positions], substitutes, self.gaps + self.words)
        return list(map(self.join_pieces, pieces.tolist()))


class EncodedString(EncodedText):
    """A text whose rows are strings.

    Args:
        document: The text and its words.
        visible_text: The prefix of each segment that the model reads. Later words are unseen.
        convert: Turns each perturbed text into a row. By default the text is the row.
    """

    def __init__(self, document: Document, visible_text: Text, convert: Callable[[Text], Row] | None = None) -> None:
        self.convert = convert
        self.segments = []
        for text, (first, stop) in zip(get_segments(visible_text), document.segment_ranges):
            spans = [(start, min(end, len(text))) for start, end in document.offsets[first:stop] if start < len(text)]
            if not spans:
                raise InputError("The model's limit on tokens leaves no word of this text. Shorten it.")
            self.segments.append(_StringSegment(text, spans, first))
        self.seen = np.concatenate([segment.positions for segment in self.segments])

    @override
    def build_masked_rows(self, dropped: np.ndarray, mask: str, replacement: str | None) -> Sequence[Row]:
        return self._convert_strings([segment.build_masked_strings(dropped, replacement) for segment in self.segments])

    @override
    def build_reordered_rows(self, order: np.ndarray) -> Sequence[Row]:
        words = np.concatenate([segment.words for segment in self.segments])[order]
        segment_words = np.split(words, [len(self.segments[0].words)])
        return self._convert_strings(
            [
                [segment.join_pieces((segment.gaps + reordered_words).tolist())]
                for segment, reordered_words in zip(self.segments, segment_words)
            ]
        )

    def _convert_strings(self, strings_by_segment: list[list[str]]) -> Sequence[Row]:
        texts = list(map(join_segments, zip(*strings_by_segment)))
        return texts if self.convert is None else list(map(self.convert, texts))


def delete_words(document: Document, positions: Collection[int]) -> Text:
    """Return the text of `document` without the words at `positions`."""
    dropped = np.isin(np.arange(len(document.words)), list(positions))
    return cast(Text, EncodedString(document, document.text).build_masked_rows(dropped[None], "del", None)[0])


class StringEncoding(Encoding):
    """Rows are strings or pairs, for a model whose tokens are inaccessible.

    Args:
        truncate: Returns the prefix of each segment that the model reads, if it has a limit.
    """

    def __init__(self, truncate: Callable[[Text], Text] | None = None) -> None:
        self.truncate = truncate

    @override
    def encode(self, document: Document) -> EncodedString:
        return EncodedString(document, document.text if self.truncate is None else self.truncate(document.text))

    @override
    def build_rows(self, text: Text) -> list[Text]:
        return [text]

    @override
    def is_truncated(self, text: Text) -> bool:
        return self.truncate is not None and self.truncate(text) != text


def find_visible_prefix(text: Text, tokenize: Callable[[Text], ArrayLike]) -> Text:
    """Cut each segment after the last word that has a token.

    Args:
        text: A text or a pair.
        tokenize: Returns a text's token ids, after truncation.

    Returns:
        The shortest prefix of whole words of each segment for which `tokenize` returns the same as for `text`.
    """
    token_ids = tokenize(text)
    segments = list(get_segments(text))

    def has_same_tokens(index: int, end: int) -> bool:
        shortened = [*segments[:index], segments[index][:end], *segments[index + 1 :]]
        return np.array_equal(tokenize(join_segments(shortened)), token_ids)

    for index, segment in enumerate(segments):
        word_ends = [end for _, end in find_word_spans(segment)]
        last_word_index = bisect_left(word_ends, True, key=partial(has_same_tokens, index))
        if last_word_index < len(word_ends) - 1:
            segments[index] = segment[: word_ends[last_word_index]]
    return join_segments(segments)


class RetokenizedEncoding(Encoding):
    """Rows are token ids, from tokenizing and truncating each masked string.

    Args:
        tokenizer: A Hugging Face tokenizer that has no offsets.
        max_tokens: The maximum length of a row, if there is one.
        truncation: The tokenizer's strategy: ``longest_first``, ``only_first`` or ``only_second``.
        uncounted_id: As in `TokenEncoding`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_tokens: int | None,
        truncation: str = "longest_first",
        uncounted_id: int | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.truncation = truncation
        self.uncounted_id = uncounted_id

    @property
    @override
    def settings(self) -> dict[str, object]:
        side = self.tokenizer.truncation_side
        return {"max_tokens": self.max_tokens, "truncation": self.truncation, "truncation_side": side}

    def _tokenize(self, text: Text) -> TokenRow:
        truncation = False if self.max_tokens is None else self.truncation
        context = f"Cannot tokenize the text with truncation={truncation!r} and max_length={self.max_tokens}"
        with wrap_parse_errors(context), suppress_transformers_logging():  # It logs a warning for each truncated pair.
            tokens = self.tokenizer(*get_segments(text), truncation=truncation, max_length=self.max_tokens)
        token_ids = tokens["input_ids"]
        if self.max_tokens is not None and len(token_ids) > self.max_tokens:
            raise InputError(f"{context}: {len(token_ids):,} tokens remain. Shorten the other text of the pair.")
        zeros = [0] * len(token_ids)
        return build_token_row(token_ids, tokens.get("token_type_ids", zeros), zeros, self.uncounted_id)

    @override
    def is_truncated(self, text: Text) -> bool:
        if self.max_tokens is None:
            return False
        return len(self.tokenizer(*get_segments(text), verbose=False)["input_ids"]) > self.max_tokens

    @override
    def encode(self, document: Document) -> EncodedString:
        if not self.is_truncated(document.text):
            return EncodedString(document, document.text, self._tokenize)
        if self.tokenizer.truncation_side == "left":
            raise InputError(
                f"The text exceeds {self.max_tokens:,} tokens, and with truncation_side='left' the truncated words "
                "cannot be located without a fast tokenizer. Shorten the text."
            )
        return EncodedString(document, find_visible_prefix(document.text, self._tokenize), self._tokenize)

    @override
    def build_rows(self, text: Text) -> list[TokenRow]:
        return [self._tokenize(text)]
