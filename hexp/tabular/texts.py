"""`hexp.read_texts`: the texts, gold labels and ids in a user's file."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, override

from hexp.errors import InputError, check_choice, check_integer
from hexp.tabular import columns, records, rows
from hexp.tabular.rows import NonTextCell, Row, normalize_name
from hexp.text import Text, escape_surrogates, join_segments, validate_text

_SAMPLE_ROW_COUNT = 500
_MIN_REGULAR_ROW_FRACTION = 0.8
_JSON_START = re.compile(r'\s*(\{\s*"[^\n]*":|\[\s*\{)')


@dataclass(frozen=True, repr=False)
class Texts:
    """A file's rows, ready for `hexp.explain_many`.

    Attributes:
        columns: The names of the columns that hold the texts.
        header: The header's row number. It is None if there is no header, and 0 if the format names its fields.
        encoding: The encoding of a text file.
        labels: The gold labels, if their column was named. A blank is None.
        texts: Strings or pairs. A row that could not be read has None.
        ids: The values of the id column, or else `rows`.
        rows: Each text's row number, as an editor or a spreadsheet shows it.
        problems: Why a row could not be read, by its index in `texts`.
    """

    columns: tuple[str, ...]
    header: int | None
    encoding: str | None
    labels: list[Any] | None
    texts: list[Text | None] = field(default_factory=list)
    ids: list[str | int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)

    @override
    def __repr__(self) -> str:
        facts = [
            f"{len(self.texts):,} texts"
            + (f" from column {' and '.join(map(repr, self.columns))}" if self.columns else ""),
            "no header" if self.header is None else self.header and f"header in row {self.header}",
            self.encoding and f"encoding {self.encoding}",
            self.labels and f"{len(self.labels) - self.labels.count(None):,} labelled",
            self.problems and f"{len(self.problems):,} unreadable",
        ]
        return ", ".join(str(fact) for fact in facts if fact)


class _Request(NamedTuple):
    """The arguments of `read_texts` that select cells."""

    text_columns: list[str]
    label: str | None
    id: str | None
    header: int | None

    @property
    def names(self) -> set[str]:
        return {normalize_name(name) for name in (*self.text_columns, self.label, self.id) if name is not None}


def _find_column(name: str, names: Sequence[str]) -> int:
    matches = [column for column, other in enumerate(names) if other == name]
    matches = matches or [column for column, other in enumerate(names) if normalize_name(other) == normalize_name(name)]
    if len(matches) != 1:
        raise InputError(f"it has {'several columns' if matches else 'no column'} {name!r}. Its columns are {names}")
    return matches[0]


def _extract_text(row: Row, text_columns: Sequence[int], width: int | None) -> Text:
    """Return the row's text, or raise `InputError`. `width` is the number of cells that the format requires."""
    cell_problems = (cell.problem for cell in map(row.get_cell, text_columns) if isinstance(cell, NonTextCell))
    if problem := row.problem or next(cell_problems, None):
        raise InputError(problem)
    if width is not None and (len(row.cells) <= max(text_columns) or any(row.cells[width:])):
        raise InputError(f"This row has {len(row.cells)} cells and the table has {width}. Check its quotation marks.")
    return validate_text(join_segments([row.get_text(column) for column in text_columns]), allow_empty=True)


def _get_label(row: Row, column: int) -> object:
    """A list and a `ClassName` are returned as they are."""
    if isinstance(cell := row.get_cell(column), NonTextCell):
        return cell.value if isinstance(cell.value, list) else None
    return (cell.strip() if type(cell) is str else cell) or None


def _read_table(table: Iterable[Row], request: _Request, encoding: str | None) -> Texts:
    """Select the requested cells. Only a sample of whole rows is ever in memory."""
    remaining_rows = iter(table)
    if not (sample := list(islice(remaining_rows, _SAMPLE_ROW_COUNT))):
        raise InputError("it is empty")
    header_index = 0 if sample[0].number == 0 else columns.find_header(sample, request.names, request.header)
    header = None if header_index is None else sample[header_index]
    body = sample if header_index is None else sample[header_index + 1 :]
    if not body:
        raise InputError("it has a header and no rows")
    names = header.texts if header else [str(column + 1) for column in range(columns.get_table_width(sample))]
    label_column = None if request.label is None else _find_column(request.label, names)
    id_column = None if request.id is None else _find_column(request.id, names)
    text_columns = [_find_column(name, names) for name in request.text_columns]
    text_columns = text_columns or columns.find_text_columns(names, body, excluded={label_column, id_column})
    if not text_columns:
        raise InputError(
            f"it is not clear which column holds the text: pass `text` (--text-column). Its columns are {names}, "
            f"and its first row is {body[0].texts!r:.200}. If each line is one text, pass delimiter=''"
        )
    result = Texts(
        columns=tuple(names[column] for column in text_columns if header or len(names) > 1),
        header=header.number if header else None,
        encoding=encoding,
        labels=None if label_column is None else [],
    )
    for row in chain(body, remaining_rows):
        if header and len(names) > 1 and row.cells == header.cells:
            continue  # Concatenated files repeat their header.
        try:
            result.texts.append(_extract_text(row, text_columns, width=len(names) if encoding else None))
        except InputError as error:
            result.problems[len(result.texts)] = str(error)
            result.texts.append(None)
        result.rows.append(row.number)
        result.ids.append(row.number if id_column is None else escape_surrogates(row.get_text(id_column)))
        if result.labels is not None and label_column is not None:
            result.labels.append(None if result.texts[-1] is None else _get_label(row, label_column))
    if len(result.problems) == len(result.texts):
        raise InputError(f"row {result.rows[0]}: {result.problems[0]}" if result.rows else "it has only headers")
    return result


def _read_delimited(text: str, suffix: str, request: _Request, delimiter: str | None) -> tuple[Iterable[Row], _Request]:
    """Return the rows of a text file that is not JSON, and the request with what is known of their header."""
    is_plain = suffix not in (".csv", ".tsv", ".tab")
    lines = (Row(number, [line]) for number, line in enumerate(text.split("\n"), start=1) if line.strip())
    plain_table = lines, request._replace(header=request.header or 0)
    if delimiter is not None:
        return plain_table if is_plain and not delimiter else (rows.parse_delimited(text, delimiter), request)
    text, delimiter = (text, "\t") if suffix != ".csv" and "\t" in text else rows.detect_delimiter(text)
    sample = list(islice(rows.parse_delimited(text, delimiter), _SAMPLE_ROW_COUNT)) or [Row(1, [""])]
    width = columns.get_table_width(sample)
    if is_plain and width == 1:
        return plain_table
    header_index = columns.find_evident_header(sample, request.names, request.header)
    has_one_column = (width if header_index is None else len(sample[header_index].cells)) == 1
    if width > 1 and delimiter != "\t" and (header_index is None or has_one_column):
        # No header confirms the delimiter, so it may be punctuation, unless lines start or end with ids or labels.
        has_coded_edge = any(columns.is_coded([row.texts[edge] for row in sample[1:]]) for edge in (0, -1))
        is_ragged = sum(len(row.cells) == width for row in sample) < _MIN_REGULAR_ROW_FRACTION * len(sample)
        is_ambiguous = has_coded_edge if is_plain or has_one_column else is_ragged
        if is_ambiguous:
            raise InputError(
                f"it has no clear header, and {delimiter!r} splits row {sample[-1].number} into "
                f"{sample[-1].texts!r:.200}. Pass delimiter={delimiter!r} (--delimiter) if that is right, or the "
                "right character, or delimiter='' if each line is one text"
            )
        if is_plain:
            return plain_table
    if has_one_column:
        delimiter = "" if suffix == ".csv" else "\t"
    return rows.parse_delimited(text, delimiter), request


def _select_table(
    tables: Mapping[str, Iterable[Row]], sheet: str | None, request: _Request, encoding: str | None
) -> Texts:
    """Read the table that `sheet` names, or else the largest if it alone has a header and a text column."""
    if sheet is not None and "" not in tables:
        check_choice("sheet", sheet, tables)
        tables = {sheet: tables[sheet]}
    if len(tables) < 2:
        return _read_table(next(iter(tables.values()), []), request, encoding)
    row_lists = {name: list(table) for name, table in tables.items()}
    results = {}
    for name, table in row_lists.items():
        with suppress(InputError):
            results[name] = _read_table(table, request, encoding)
    names = [name for name, result in results.items() if result.header is not None]
    if len(names) != 1 or len(row_lists[names[0]]) < max(map(len, row_lists.values())):
        raise InputError(f"it is not clear which of {list(tables)} holds the texts. Pass `sheet` (--sheet)")
    return results[names[0]]


def read_texts(
    path: str | os.PathLike[str],
    text: str | int | Sequence[str | int] | None = None,
    *,
    label: str | int | None = None,
    id: str | int | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    header: int | None = None,
    delimiter: str | None = None,
) -> Texts:
    """Read the texts in a CSV, TSV, xlsx, JSON, JSON Lines, Parquet or plain text file.

    Each option is detected by default. A column is given by its name, by a dotted path in nested JSON, or by its
    number from 1 if there is no header.

    Args:
        path: The file. A text file may be compressed, as ``.gz``, ``.bz2`` or ``.xz``.
        text: The text's column, or two columns for pairs.
        label: The column of gold labels. By default there is none.
        id: The column of ids. By default a text's id is its row number.
        sheet: The sheet of a workbook, or the key of a JSON object, that holds the table.
        encoding: The encoding of a text file.
        header: The header's row number from 1, or 0 if there is no header.
        delimiter: The character between cells, or ``""`` if each line is one text.

    Returns:
        The texts with their labels and ids. A row that cannot be read is listed in ``problems``.

    Raises:
        InputError: The file is damaged, ambiguous or too large, or it has no readable row.
    """
    path = Path(path).expanduser()
    text_columns = [text] if isinstance(text, str | int) else text or ()
    if len(text_columns) > 2:
        raise InputError(f"`text` must be one column, or two for pairs, got {text!r}.")
    if delimiter is not None and (
        not isinstance(delimiter, str) or len(delimiter) > 1 or delimiter in ('"', "\n", "\r", " ")
    ):
        raise InputError(
            f"`delimiter` must be one character other than a quotation mark or a space, or '', got {delimiter!r}."
        )
    if not isinstance(header, bool | None):
        check_integer("header", header, minimum=0)
    request = _Request(
        text_columns=list(map(str, text_columns)),
        label=None if label is None else str(label),
        id=None if id is None else str(id),
        header=header,
    )
    suffix = (path.with_suffix("") if path.suffix.lower() in rows.DECOMPRESSORS else path).suffix.lower()
    try:
        rows.check_file(path)
        if suffix in rows.WORKBOOK_SUFFIXES:
            return _select_table(rows.read_workbook(path, sheet), sheet, request, encoding=None)
        if suffix == ".parquet":
            return _read_table(
                records.convert_records(records.read_parquet_records(path), request.names), request, None
            )
        content, encoding = rows.read_text(path, encoding)
        if suffix in (".json", ".jsonl", ".ndjson") or (delimiter is None and _JSON_START.match(content)):
            sources = records.read_json_records(content, is_json_lines=suffix in (".jsonl", ".ndjson"))
            tables = {key: records.convert_records(source, request.names) for key, source in sources.items()}
            return _select_table(tables, sheet, request, encoding)
        if suffix not in (".csv", ".tsv", ".tab") and records.FASTTEXT_LABEL.search(content):
            return _read_table(records.convert_records(lambda: records.parse_fasttext(content), ()), request, encoding)
        return _read_table(*_read_delimited(content, suffix, request, delimiter), encoding)
    except InputError as error:
        raise InputError(f"Cannot read {path}: {str(error).removesuffix('.')}.") from error
