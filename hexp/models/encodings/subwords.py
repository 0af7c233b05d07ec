"""Encodings that use a fast Hugging Face tokenizer: truncated, in sliding windows, or with zero-shot hypotheses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

import numpy as np
from scipy.special import expit, softmax

from hexp.errors import InputError, check_choice, wrap_parse_errors
from hexp.models.encodings.base import (
    NO_SEGMENT,
    SEGMENT_INDICES,
    EncodedText,
    Encoding,
    MultiRowEncodedText,
    TokenRow,
    renumber_positions,
)
from hexp.models.encodings.tokens import TokenEncoding, Tokens
from hexp.text import Document, Pair, Text, get_segments

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

WINDOW_OVERLAP_FRACTION = 0.25
_MIN_SLIDING_FRACTION = 0.25
"""The fraction of a window that must be left for the text that slides."""


class SubwordEncoding(TokenEncoding):
    """One row for each text, truncated to the model's limit.

    Args:
        tokenizer: A fast tokenizer. Truncation changes its state, so pass a copy of the user's.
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
        self.pad_id = tokenizer.pad_token_id
        self.masks = ("del", "zero", "pad-hidden") if self.pad_id is None else ("pad", "del", "zero", "pad-hidden")

    @property
    @override
    def settings(self) -> dict[str, object]:
        return {**super().settings, "truncation": self.truncation, "truncation_side": self.tokenizer.truncation_side}

    def _call_tokenizer(self, text: Text, max_tokens: int | None) -> tokenizers.Encoding:
        batches = [[segment] for segment in get_segments(text)]  # Unbatched, an empty second text would be dropped.
        truncation = False if max_tokens is None else self.truncation
        with wrap_parse_errors(f"Cannot tokenize the text with truncation={truncation!r} and max_length={max_tokens}"):
            return self.tokenizer(*batches, truncation=truncation, max_length=max_tokens, verbose=False).encodings[0]

    @override
    def tokenize(self, text: Text) -> Tokens:
        tokens = self._call_tokenizer(text, self.max_tokens)
        segment_indices = [NO_SEGMENT if index is None else index for index in tokens.sequence_ids]
        return Tokens(tokens.ids, tokens.type_ids, segment_indices, tokens.offsets)

    @override
    def tokenize_word(self, word: str) -> list[int]:
        text = word if word in self.tokenizer.all_special_tokens else f" {word}"
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @override
    def is_truncated(self, text: Text) -> bool:
        return (
            self.max_tokens is not None and len(self._call_tokenizer(self.apply_window(text), None)) > self.max_tokens
        )


class WindowEncoding(Encoding):
    """One row for each overlapping window of a text that exceeds the model's limit.

    Args:
        encoding: The model's encoding of one window. Its `max_tokens` is the length of a window.
        pooling: ``mean`` or ``max``, over the windows' outputs.
        output: The model's output type. Pooled single-label probabilities are normalized.
    """

    def __init__(self, encoding: SubwordEncoding, pooling: str, output: str) -> None:
        check_choice("windows", pooling, ("mean", "max"))
        assert encoding.max_tokens is not None
        self.tokenizer = encoding.tokenizer
        self.max_tokens = encoding.max_tokens
        self.pooling = pooling
        self.output = output
        self._truncated = encoding
        self._untruncated = SubwordEncoding(self.tokenizer, None, uncounted_id=encoding.uncounted_id)
        self.masks = self._untruncated.masks

    @property
    @override
    def settings(self) -> dict[str, object]:
        return {"max_tokens": self.max_tokens, "pooling": self.pooling, "overlap": WINDOW_OVERLAP_FRACTION}

    def _split_into_windows(self, row: TokenRow) -> list[np.ndarray]:
        """Return each window's token indices. Special tokens and the shorter text of a pair are in every window."""
        if row.shape[1] <= self.max_tokens:
            return [np.arange(row.shape[1])]
        in_first = row[SEGMENT_INDICES] == 0
        in_second = row[SEGMENT_INDICES] == 1
        is_sliding = in_second if in_second.sum() > in_first.sum() else in_first
        fixed = np.flatnonzero(~is_sliding)
        sliding = np.flatnonzero(is_sliding)
        width = self.max_tokens - len(fixed)
        if width < int(_MIN_SLIDING_FRACTION * self.max_tokens):
            raise InputError(
                "Both texts of this pair are too long for `windows`, which slide over only the longer one."
            )
        overlap = int(WINDOW_OVERLAP_FRACTION * width)
        starts = range(0, len(sliding) - overlap, width - overlap)
        return [np.union1d(fixed, sliding[start : start + width]) for start in starts]

    @override
    def encode(self, document: Document) -> EncodedText:
        encoded = self._untruncated.encode(document)
        encoded.encoding = self._truncated  # It checks a masked row's length.
        windows = self._split_into_windows(encoded.row)
        if len(windows) == 1:
            return encoded
        return MultiRowEncodedText([encoded.select_tokens(window) for window in windows])

    @override
    def build_rows(self, text: Text) -> list[TokenRow]:
        (row,) = self._untruncated.build_rows(text)
        return [renumber_positions(row[:, window]) for window in self._split_into_windows(row)]

    @override
    def reduce(self, outputs: np.ndarray) -> np.ndarray:
        pooled = outputs.mean(axis=1) if self.pooling == "mean" else outputs.max(axis=1)
        return pooled / pooled.sum(axis=1, keepdims=True) if self.output == "single-label" else pooled


class _PremiseEncoding(SubwordEncoding):
    """A text as the premise of one hypothesis, whose tokens are never masked or truncated."""

    def __init__(self, encoding: SubwordEncoding, hypothesis: str) -> None:
        super().__init__(encoding.tokenizer, encoding.max_tokens, "only_first", encoding.uncounted_id)
        self.hypothesis = hypothesis

    @override
    def _call_tokenizer(self, text: Text, max_tokens: int | None) -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise InputError("A zero-shot classifier reads single texts, not pairs.")
        return super()._call_tokenizer(Pair(text, self.hypothesis), max_tokens)

    @override
    def tokenize(self, text: Text) -> Tokens:
        tokens = super().tokenize(text)
        return tokens._replace(segment_indices=[0 if index == 0 else NO_SEGMENT for index in tokens.segment_indices])


class HypothesisEncoding(Encoding):
    """One row for each label of a zero-shot classifier. Logits are reduced as in transformers' zero-shot pipeline.

    Args:
        encoding: The NLI model's encoding.
        hypotheses: The hypothesis of each label.
        entailment_index: The NLI model's column for entailment.
        output: ``single-label`` or ``multi-label``.
    """

    def __init__(
        self, encoding: SubwordEncoding, hypotheses: Sequence[str], entailment_index: int, output: str
    ) -> None:
        self.tokenizer = encoding.tokenizer
        self.entailment_index = entailment_index
        self.output = output
        self._label_encodings = [_PremiseEncoding(encoding, hypothesis) for hypothesis in hypotheses]
        self.masks = self._label_encodings[0].masks

    @property
    @override
    def settings(self) -> dict[str, object]:
        return {**self._label_encodings[0].settings, "entailment_index": self.entailment_index}

    @override
    def encode(self, document: Document) -> MultiRowEncodedText:
        return MultiRowEncodedText([encoding.encode(document) for encoding in self._label_encodings])

    @override
    def build_rows(self, text: Text) -> list[TokenRow]:
        return [row for encoding in self._label_encodings for row in encoding.build_rows(text)]

    @override
    def is_truncated(self, text: Text) -> bool:
        return any(encoding.is_truncated(text) for encoding in self._label_encodings)

    @override
    def reduce(self, outputs: np.ndarray) -> np.ndarray:
        entailment_logits = outputs[..., self.entailment_index]
        if self.output == "single-label":
            return softmax(entailment_logits, axis=1)
        contradiction_index = -1 if self.entailment_index == 0 else 0
        return expit(entailment_logits - outputs[..., contradiction_index])
