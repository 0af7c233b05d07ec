"""Finding a table's header and its text column in a sample of its first rows. An ambiguous table is an error."""

import re
from collections.abc import Collection, Sequence
from statistics import fmean, median_low

from hexp.errors import InputError
from hexp.tabular.rows import Row, normalize_name

TEXT_NAMES = ("text", "sentence", "review", "comment", "content", "body", "message", "tweet", "document")
_PAIR_NAMES = [
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("question", "sentence"),
    ("text a", "text b"),
    ("text", "text pair"),
]
_COLUMN_NAMES = {*TEXT_NAMES, *(name for pair in _PAIR_NAMES for name in pair), "id", "label", "feedback"}
_NUMBER_OR_DATE = re.compile(r"[\W\d]*\d[\W\dTZ]*( ?[AP]M)?")
_WORD = re.compile(r"[\u2e80-\U0010ffff]{1,2}|[^\W\d_]\S*")
"""In scripts without spaces, two characters count as one word."""
_MAX_TITLE_ROWS = 30
_MIN_PROSE_WORD_COUNT = 2.5
_MAX_NAME_WORD_COUNT = 4


def _count_words(cell: str) -> int:
    return len(_WORD.findall(cell))


def _get_column(rows: Sequence[Row], column: int) -> list[str]:
    return [text for row in rows if (text := row.get_text(column))]


def _is_numeric(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(_NUMBER_OR_DATE.fullmatch, cells))


def is_coded(cells: Sequence[str]) -> bool:
    """Return whether a column holds numbers, or short labels that repeat."""
    return _is_numeric(cells) or (0 < 2 * len(set(cells)) <= len(cells) and max(map(_count_words, cells)) <= 2)


def _is_sentence(cell: str) -> bool:
    """A question is not counted, since forms use one as a column's name."""
    max_word_count = 1 if cell.endswith((".", "!", "。")) else _MAX_NAME_WORD_COUNT
    return not cell.endswith("?") and _count_words(cell) > max_word_count


def _is_column_name(cell: str) -> bool:
    """Return whether `cell` is a usual column name, such as ``Texts``, ``Review Text`` or ``clean_text``."""
    is_usual = [not _COLUMN_NAMES.isdisjoint((word, word.removesuffix("s"))) for word in normalize_name(cell).split()]
    return any(is_usual) and (all(is_usual) or cell.isidentifier())


def _differs_in_kind(name: str, cells: Sequence[str]) -> bool:
    """Return whether `name` is a word above numbers or labels, or is short above cells that are all prose."""
    if not name or not cells or name in cells or _is_numeric([name]):
        return False
    return is_coded(cells) or _count_words(name) < _MIN_PROSE_WORD_COUNT < min(map(_count_words, cells))


def get_table_width(rows: Sequence[Row]) -> int:
    return median_low(len(row.cells) for row in rows)


def _score_header(row: Row, following_rows: Sequence[Row]) -> int:
    """Count the evidence that `row` is the header. The result is -1 for a row of data, and 0 if it could be either."""
    body = [other for other in following_rows if other.cells != row.cells and not other.problem]
    columns = [(name, _get_column(body, column)) for column, name in enumerate(row.texts)]
    name_count = sum(_is_column_name(name) and name not in cells for name, cells in columns)
    # A single column may just start with a short text, so there a contrast is no evidence.
    contrasting = [cells for name, cells in columns if len(columns) > 1 and _differs_in_kind(name, cells)]
    resembles_body = any(name in cells or _is_numeric([name, *cells]) for name, cells in columns)
    if resembles_body and name_count < 2 and not any(map(_is_numeric, contrasting)):
        return -1
    if not name_count and any(map(_is_sentence, row.texts)):
        return 0 if contrasting else -1
    return name_count + bool(contrasting)


def find_evident_header(rows: Sequence[Row], requested_names: Collection[str], header: int | None) -> int | None:
    """Find a header for which there is positive evidence.

    Args:
        rows: The first rows of the table.
        requested_names: The normalized names of the columns that the user asked for.
        header: The user's `header` argument.

    Returns:
        The header's index in `rows`, or None.

    Raises:
        InputError: `header` is not the number of a row, or two rows are equally likely to be the header.
    """
    numbers = [row.number for row in rows]
    if header is True:
        return 0
    if header is not None:
        if header and header not in numbers:
            raise InputError(f"`header` is {header}, and that row is empty or missing. Rows count from 1")
        return numbers.index(header) if header else None
    scores: dict[int, int] = {}
    filled_counts = [sum(map(bool, row.texts)) for row in rows[:_MAX_TITLE_ROWS]]
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if not all(map(str.isdecimal, requested_names)) and {*requested_names} <= {*map(normalize_name, row.texts)}:
            return index
        # A later row can be the header if it has the table's width, and the rows above it are narrower or not data.
        has_table_width = index < len(rows) - 1 and 1 < len(row.cells) == get_table_width(rows[index + 1 :])
        follows_titles = max(filled_counts[:index], default=0) < filled_counts[index] or (index == 1 and scores[0] >= 0)
        if index == 0 or (has_table_width and follows_titles):
            scores[index] = _score_header(row, rows[index + 1 :])
    best = [index for index, score in scores.items() if score == max(1, *scores.values())]
    if best[1:]:
        raise _build_header_error(rows[best[0]])
    return best[0] if best else None


def _build_header_error(row: Row) -> InputError:
    return InputError(
        f"it is not clear whether row {row.number} is a header: {row.texts!r:.100}. "
        "Pass `header` (--header) with the header's row number, or 0 if there is no header. "
        "If the row is split wrongly, pass `delimiter` (--delimiter)"
    )


def find_header(rows: Sequence[Row], requested_names: Collection[str], header: int | None) -> int | None:
    """Return what `find_evident_header` does, but raise `InputError` unless there is evidence for no header either."""
    if (index := find_evident_header(rows, requested_names, header)) is not None or header is not None:
        return index
    if _score_header(rows[0], rows[1:]) >= 0 or len(rows[0].cells) < min(2, get_table_width(rows)):
        raise _build_header_error(rows[0])
    return None


def find_text_columns(names: Sequence[str], rows: Sequence[Row], excluded: Collection[int | None]) -> list[int]:
    """Return the index of the text's column, the two indices of a pair's columns, or none if that is ambiguous."""
    keys = {
        column: normalize_name(name).rpartition(".")[2] for column, name in enumerate(names) if column not in excluded
    }
    for pair in _PAIR_NAMES:
        matches = [column for name in pair for column, key in keys.items() if key == name]
        if tuple(keys[column] for column in matches) == pair:
            return matches
    word_counts = {column: list(map(_count_words, _get_column(rows, column))) or [0] for column in keys}
    prose = [column for column in keys if fmean(word_counts[column]) >= _MIN_PROSE_WORD_COUNT]
    multiword = [column for column in keys if max(word_counts[column]) > 1]
    worded = [column for column, key in keys.items() if max(word_counts[column]) and key not in ("id", "label")]
    named = [column for column, key in keys.items() if key in TEXT_NAMES and (column in worded or not prose)]
    if named and prose and not set(named) & set(multiword):
        return []  # A usual name above single words, beside a column of prose, may be that of a label or a file name.
    # Without a header, two columns with several words may be one text that was split at a comma.
    is_headerless = all(map(str.isdecimal, names))
    candidates = [multiword or worded] if is_headerless else [named, prose, multiword, worded]
    return next((columns for columns in candidates if len(columns) == 1), list(keys) if len(names) == 1 else [])
