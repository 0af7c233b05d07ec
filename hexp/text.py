"""Texts and pairs: their validation, their segmentation into words, and their escaping for output."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from hexp.errors import InputError, check_choice

MAX_CHARACTERS = 1_000_000
SEGMENT_NAMES = ("first", "second")
CHARACTERS_PER_WORD = 6
"""The mean for English, with the space. It estimates a word count before a text is split."""


class Pair(NamedTuple):
    """Two texts that a model reads together, such as a premise and a hypothesis."""

    first: str
    second: str


type Span = tuple[int, int]
"""Start and end character offsets."""
type Text = str | Pair
type Splitter = Callable[[str], Iterable[Span]]
type Unit = str | Splitter
"""A key of `UNITS`, or a function that returns the span of each unit."""

_NON_SPACE_RUN = re.compile(r"\S+")
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"
_WORD_OR_GRAPHEME = regex.compile(rf"(?={_UNSPACED_SCRIPT})\X|(?:(?!{_UNSPACED_SCRIPT})\X)+")
_UNSPACED_GRAPHEME = regex.compile(rf"(?={_UNSPACED_SCRIPT})\X")
_HAN_CHARACTER = regex.compile(r"\p{Han}")
_MAX_SEGMENTED_MEAN_LENGTH = 5
"""Mean graphemes between spaces in a text that was segmented into words. Clauses are longer. A Han character counts
twice, because Chinese words have about two and Thai words about four."""
_MIN_SEGMENTED_RUN_COUNT = 2
SEPARATORS = frozenset("\n\r\t")
"""White space that a model may read as the end of a subject, a turn or a field. Masking words never removes it."""
_HTML_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_GLUED_PUNCTUATION = frozenset(".,\"'?!:;()[]{}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Document:
    """A text that is split into words.

    Attributes:
        text: The text or pair, as it was given.
        words: The words. A pair has those of its first text, then those of its second.
        offsets: Each word's span in its own text.
        boundary: The index of the first word of a pair's second text, or None for a single text.
    """

    text: Text
    words: tuple[str, ...]
    offsets: tuple[Span, ...]
    boundary: int | None

    @property
    def segment_ranges(self) -> list[tuple[int, int]]:
        """The start and stop word indices of each segment."""
        if self.boundary is None:
            return [(0, len(self.words))]
        return [(0, self.boundary), (self.boundary, len(self.words))]

    def get_fixed_positions(self, fixed: str | None) -> range:
        """Return the positions of a pair's ``first`` or ``second`` text. Raises `InputError` if it is no pair."""
        if fixed is None:
            return range(0)
        if self.boundary is None:
            raise InputError(f"fixed={fixed!r} needs a pair of texts, and this is a single text.")
        return range(*self.segment_ranges[SEGMENT_NAMES.index(fixed)])


def get_segments(text: Text) -> tuple[str, ...]:
    """Return the one string of a single text, or the two of a pair."""
    return (text,) if isinstance(text, str) else tuple(text)


def join_segments(segments: Sequence[str]) -> Text:
    """Return a single text for one string and a `Pair` for two. This is the inverse of `get_segments`."""
    return segments[0] if len(segments) == 1 else Pair(*segments)


def find_word_spans(text: str) -> list[Span]:
    """Return the runs of non-space characters. In a script without spaces, each grapheme cluster is a word.

    The vocabulary of a trained network depends on this rule, so it must not change.

    >>> find_word_spans("not 很差")
    [(0, 3), (4, 5), (5, 6)]
    """
    runs = [match.span() for match in _NON_SPACE_RUN.finditer(text)]
    if text.isascii():
        return runs
    return [match.span() for start, end in runs for match in _WORD_OR_GRAPHEME.finditer(text, start, end)]


def _is_segmented(text: str) -> bool:
    """Return whether spaces already separate the words of a script that is normally written without them."""
    lengths = [length for run in text.split() if (length := len(_UNSPACED_GRAPHEME.findall(run)))]
    total_length = sum(lengths) + len(_HAN_CHARACTER.findall(text))
    return len(lengths) >= _MIN_SEGMENTED_RUN_COUNT and total_length <= _MAX_SEGMENTED_MEAN_LENGTH * len(lengths)


def _find_default_spans(text: str) -> list[Span]:
    """Return the words, and keep the user's own segmentation of Thai or Chinese.

    >>> _find_default_spans("这部 电影 很差")
    [(0, 2), (3, 5), (6, 8)]
    """
    if not text.isascii() and _is_segmented(text):
        return [match.span() for match in _NON_SPACE_RUN.finditer(text)]
    return find_word_spans(text)


def _find_sentence_spans(text: str) -> list[Span]:
    from sentencex import get_sentence_boundaries

    spans = []
    for boundary in get_sentence_boundaries("en", text):
        sentence = boundary["text"]
        if sentence.strip():
            start = boundary["start_index"] + len(sentence) - len(sentence.lstrip())
            spans.append((start, start + len(sentence.strip())))
    return spans


def _find_glued_spans(text: str) -> list[Span]:
    """Return Ju et al.'s words for SST-2, in which punctuation and clitics such as 's join the preceding word."""
    spans: list[Span] = []
    for start, end in find_word_spans(text):
        if spans and (text[start] == "'" or text[start:end] in _GLUED_PUNCTUATION):
            spans[-1] = (spans[-1][0], end)
        else:
            spans.append((start, end))
    return spans


UNITS = {"word": _find_default_spans, "sentence": _find_sentence_spans, "glued": _find_glued_spans}


def blank_line_break_tags(text: str) -> str:
    """Replace each HTML ``<br>`` by white space of the same length, unless `text` has nothing else."""
    without_tags = _HTML_LINE_BREAK.sub(lambda tag: "\n" * len(tag[0]), text)
    return without_tags if without_tags.strip() else text


def find_unit_spans(text: str, unit: str) -> list[Span]:
    """Return the spans of `unit`, a key of `UNITS`. An HTML ``<br>`` is white space."""
    return UNITS[unit](blank_line_break_tags(text)) or find_word_spans(text)


def _find_custom_spans(text: str, splitter: Splitter) -> list[Span]:
    """Return the validated spans of a user's `unit` function."""
    returned = list(splitter(text))
    try:
        spans = [(operator.index(start), operator.index(end)) for start, end in returned]
    except TypeError, ValueError:
        raise InputError(f"`unit` must return (start, end) character offsets, got {returned!r:.60}.") from None
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    if not spans or edges != sorted(edges) or any(start == end for start, end in spans):
        raise InputError(
            f"`unit` must return ordered, non-empty, non-overlapping spans inside the text, got {spans!r:.80}."
        )
    return spans


def _locate_words(text: str, words: Sequence[str]) -> list[Span]:
    """Return the span in `text` of each of the user's `words`, which occur in order."""
    spans: list[Span] = []
    cursor = 0
    for word in words:
        start = text.find(word, cursor)
        if start < 0:
            raise InputError(f"`words` has {word!r}, which the text does not have after character {cursor}.")
        # If text was skipped, prefer a match at the start of a word to one inside another word.
        if text[cursor:start].strip() and (match := re.compile(rf"(?<!\w){re.escape(word)}").search(text, cursor)):
            start = match.start()
        cursor = start + len(word)
        spans.append((start, cursor))
    return spans


def split_text(text: object = None, unit: Unit = "word", words: object = None) -> Document:
    """Split a text into the units that an explanation scores.

    Args:
        text: A string or a pair. It may be None if `words` is given.
        unit: A key of `UNITS`, or a function that returns the spans.
        words: The words, if they are already split: a list, or a tuple of two lists for a pair.

    Returns:
        The text with its words and their offsets.

    Raises:
        InputError: An argument is invalid, or `words` does not match `text`.
    """
    if not callable(unit):
        check_choice("unit", unit, UNITS)
    if words is None:
        segments = get_segments(validate_text(text))
        spans = [
            _find_custom_spans(segment, unit) if callable(unit) else find_unit_spans(segment, unit)
            for segment in segments
        ]
    else:
        word_lists = _validate_word_lists(words)
        if text is None:
            text = join_segments([" ".join(word_list) for word_list in word_lists])
        segments = get_segments(validate_text(text))
        if len(word_lists) != len(segments):
            raise InputError("`words` must be one list for a single text, and a tuple of two lists for a pair.")
        spans = [_locate_words(segment, word_list) for segment, word_list in zip(segments, word_lists)]
    return Document(
        text=join_segments(segments),
        words=tuple(
            segment[start:end] for segment, segment_spans in zip(segments, spans) for start, end in segment_spans
        ),
        offsets=tuple(span for segment_spans in spans for span in segment_spans),
        boundary=len(spans[0]) if len(spans) == 2 else None,
    )


def _validate_word_lists(words: object) -> list[Sequence[str]]:
    """Return one list of words for each segment."""
    items = to_list(words, "words")
    is_pair = len(items) == 2 and all(isinstance(item, list | tuple) for item in items)
    word_lists = items if is_pair else [items]
    for word_list in word_lists:
        if not word_list or not all(isinstance(word, str) and word.strip() for word in word_list):
            raise InputError(f"`words` must hold strings that are not empty, got {word_list!r:.60}.")
    return word_lists


def validate_text(text: object, *, allow_empty: bool = False) -> Text:
    """Check a user's text.

    Args:
        text: A string, or a tuple of two.
        allow_empty: Accept a string that has only white space.

    Returns:
        A plain string or a `Pair`.

    Raises:
        InputError: `text` has another type, is empty, exceeds `MAX_CHARACTERS` or has a lone surrogate.
    """
    if isinstance(text, list):
        raise InputError(
            "A list is not a text. Use hexp.explain_many for several texts, hexp.Pair(a, b) for a pair, "
            "or words= for words that are already split."
        )
    if isinstance(text, tuple) and len(text) != 2:
        raise InputError(f"A pair has two texts, and this tuple has {len(text)}.")
    segments = text if isinstance(text, tuple) else (text,)
    names = ("The text",) if len(segments) == 1 else ("The pair's first text", "The pair's second text")
    for name, segment in zip(names, segments):
        if not isinstance(segment, str):
            raise InputError(f"{name} is missing or is not a string: got {segment!r:.60}.")
        if len(segment) > MAX_CHARACTERS:
            raise InputError(
                f"{name} has {len(segment):,} characters and the limit is {MAX_CHARACTERS:,}: explaining it would "
                f"take at least {len(segment) // CHARACTERS_PER_WORD:,} model calls, each on the whole text. "
                "Split it into passages and use hexp.explain_many."
            )
        if not allow_empty and not segment.strip():
            raise InputError(f"{name} is empty.")
        if not segment.isascii() and _SURROGATE.search(segment):
            raise InputError(f"{name} has a lone surrogate, so it was decoded with the wrong encoding.")
    return join_segments([str(segment) for segment in segments])


def to_column(values: Any, name: str) -> Collection[Any]:
    """Return a column that can be iterated more than once, without copying it where possible.

    Args:
        values: A list, an array, an iterator, or a pandas, Arrow or `datasets` column.
        name: The parameter's name, for the message.

    Raises:
        InputError: `values` is a single value or a whole table.
    """
    if isinstance(values, str | bytes | Pair | dict) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a list or a column, not a single {type(values).__name__}.")
    if hasattr(values, "columns") or hasattr(values, "column_names"):
        raise InputError(f"{name} is a whole table. Pass one column, or zip two columns to make pairs.")
    if hasattr(values, "to_pylist"):
        return values.to_pylist()
    return values if hasattr(values, "__len__") else list(values)


def to_list(values: object, name: str) -> list[Any]:
    """Return what `to_column` accepts as a list of plain Python values."""
    column = to_column(values, name)
    return column.tolist() if hasattr(column, "tolist") else list(column)


def escape_surrogates(text: str) -> str:
    """Replace each lone surrogate, which no file or table can store, with its backslash escape."""
    return text.encode(errors="backslashreplace").decode()


def replace_invalid_xml_characters(text: str) -> str:
    """Replace each character that XML forbids, and so SVG and workbooks do too, with U+FFFD."""
    return _INVALID_XML_CHARACTER.sub("\ufffd", text)


def escape_control_characters(text: str) -> str:
    r"""Replace each character that a terminal would act on, newlines included, with its backslash escape.

    >>> print(escape_control_characters("a\x1b[2J"))
    a\x1b[2J
    """
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
