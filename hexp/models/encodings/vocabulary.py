"""One token for each word, for the networks that `hexp.train` builds from scratch."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat
from typing import override

import numpy as np
import regex

from hexp.errors import InputError
from hexp.models.encodings.base import TokenRow
from hexp.models.encodings.tokens import EncodedTokens, TokenEncoding, Tokens, WordWindow
from hexp.text import Document, Text, blank_line_break_tags, find_word_spans, get_segments

SPECIAL_TOKENS = ("[PAD]", "[UNK]")
PAD_ID, UNKNOWN_ID = range(len(SPECIAL_TOKENS))

_SURROUNDING_PUNCTUATION = regex.compile(r"^\p{P}+|\p{P}+$")
_TAG_START = regex.compile(r"<br(?:$|[/>])")


@lru_cache(maxsize=500_000)
def normalize_word(word: str) -> str:
    """Return the vocabulary entry for `word`: in lower case, without surrounding punctuation."""
    return _SURROUNDING_PUNCTUATION.sub("", word.lower()) or word


def _split_words(text: str) -> list[str]:
    """Return the words at `find_word_spans`, which for ASCII are those of the much faster `str.split`."""
    return text.split() if text.isascii() else [text[start:end] for start, end in find_word_spans(text)]


def build_vocabulary(texts: Iterable[Text], window: WordWindow, size: int, *, reads_tags: bool = False) -> list[str]:
    """List the most frequent words. Those that occur once are left out, so that they train the unknown token.

    Args:
        texts: The training texts.
        window: The words of each text that are counted.
        size: The maximum number of entries, special tokens included.
        reads_tags: Whether an HTML ``<br>`` is part of the adjacent words, and not white space.

    Returns:
        The entries in the order of their ids.
    """
    counts: Counter[str] = Counter()
    for text in texts:
        for segment in get_segments(text):
            words = _split_words(segment if reads_tags else blank_line_break_tags(segment))
            counts.update(map(normalize_word, window.select_words(words)))
    words = sorted(counts, key=lambda word: (-counts[word], word))
    repeated_words = [word for word in words if counts[word] > 1]
    return [*SPECIAL_TOKENS, *(repeated_words or words)][:size]


class VocabularyEncoding(TokenEncoding):
    """Looks each word up in a vocabulary.

    Args:
        vocabulary: The result of `build_vocabulary`.
        reads_pairs: Whether the network reads pairs, or else single texts.
    """

    masks = ("pad", "del", "zero")
    pad_id = PAD_ID

    def __init__(self, vocabulary: list[str], reads_pairs: bool) -> None:
        self.vocabulary = {word: token_id for token_id, word in enumerate(vocabulary)}
        self.reads_pairs = reads_pairs
        # A saved network whose vocabulary has parts of tags was trained on them, and must go on reading them.
        self._reads_tags = any(map(_TAG_START.search, vocabulary))

    @override
    def blank_markup(self, text: str) -> str:
        return text if self._reads_tags else blank_line_break_tags(text)

    def _check_text_type(self, text: Text) -> None:
        if isinstance(text, str) == self.reads_pairs:
            expected = "pairs, as hexp.Pair(a, b)" if self.reads_pairs else "single texts, not pairs"
            raise InputError(f"This network reads {expected}.")

    def _build_row(self, words_by_segment: list[list[str]]) -> TokenRow:
        entries = (entry for words in words_by_segment for entry in map(normalize_word, words))
        ids = np.fromiter(map(self.vocabulary.get, entries, repeat(UNKNOWN_ID)), dtype=np.int32)
        segment_indices = np.arange(len(words_by_segment)).repeat([len(words) for words in words_by_segment])
        return np.array([ids, segment_indices, segment_indices], dtype=np.int32)

    @override
    def tokenize(self, text: Text) -> Tokens:
        segments = list(map(self.blank_markup, get_segments(text)))
        ids, token_type_ids, segment_indices = self._build_row(list(map(_split_words, segments))).tolist()
        spans = [span for segment in segments for span in find_word_spans(segment)]
        return Tokens(ids, token_type_ids, segment_indices, spans)

    @override
    def encode(self, document: Document) -> EncodedTokens:
        self._check_text_type(document.text)
        return super().encode(document)

    @override
    def build_rows(self, text: Text) -> list[TokenRow]:
        """Skip the character offsets, which would take most of the time of tokenizing a training set."""
        self._check_text_type(text)
        segments = map(self.blank_markup, get_segments(text))
        return [self._build_row([self.window.select_words(_split_words(segment)) for segment in segments])]
