"""One rater's sheet, as xlsx or CSV: writing it, and reading its answers back."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from openpyxl import Workbook
from openpyxl.styles import Alignment, Font, PatternFill, Protection
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.worksheet import Worksheet

from hexp.errors import InputError
from hexp.storage import write_atomically, write_csv
from hexp.tabular import rows
from hexp.tabular.rows import NonTextCell, Row, normalize_name
from hexp.text import replace_invalid_xml_characters

FILE_FORMATS = ("xlsx", "csv")
NOT_APPLICABLE = "N/A"
ID_LETTERS = "bcdfghjkmnpqrstvwxz"
"""There are no digits or vowels, so that no spreadsheet converts an id to a number, a date or a word."""
ID_LENGTH = 8
_ID = re.compile(f"[{ID_LETTERS}]{{{ID_LENGTH}}}")
_MISSING_HEADER = "no header row with the columns 'id' and 'answer'"
_COLUMN_WIDTHS = {"A": 14, "B": 80, "C": 18}
_INSTRUCTIONS_HEIGHT = 50
_ANSWER_COLOR = "FFF6D5"


class SheetItem(NamedTuple):
    """One row of a sheet. The field names are the sheet's header."""

    id: str
    phrase: str
    answer: str = ""


def _format_instructions(labels: Sequence[str]) -> str:
    return (
        "Each phrase was taken from a longer text; … marks words left out. From the phrase alone, say which class "
        f"the whole text has: {' / '.join(labels)}. Answer {NOT_APPLICABLE} if you cannot tell. Work alone."
    )


def _write_locked_cells(worksheet: Worksheet, table: Sequence[Sequence[str]]) -> None:
    """Store and format every cell as text, so that a phrase such as =SUM(A1:A9) is not a formula."""
    for row_number, texts in enumerate(table, start=1):
        for column_number, text in enumerate(texts, start=1):
            cell = worksheet.cell(row_number, column_number, replace_invalid_xml_characters(text) or None)
            cell.data_type = "s" if text else "n"
            cell.number_format = "@"
            cell.alignment = Alignment(wrap_text=True, vertical="top")
    worksheet.protection.sheet = True


def _build_workbook(items: Sequence[SheetItem], labels: Sequence[str]) -> Workbook:
    """Return a workbook with the instructions in row 1 and the header in row 2. Only the answers are unlocked."""
    workbook = Workbook()
    choices = workbook.create_sheet("choices")
    choices.sheet_state = "hidden"
    _write_locked_cells(choices, [[answer] for answer in (*labels, NOT_APPLICABLE)])

    ratings = workbook.active
    ratings.title = "ratings"
    _write_locked_cells(ratings, [[_format_instructions(labels)], SheetItem._fields, *items])
    ratings.merge_cells("A1:C1")
    ratings.row_dimensions[1].height = _INSTRUCTIONS_HEIGHT
    ratings.freeze_panes = "A3"
    ratings.protection.formatColumns = ratings.protection.formatRows = False
    ratings.sheet_properties.pageSetUpPr.fitToPage = True
    ratings.page_setup.fitToHeight = 0
    for letter, width in _COLUMN_WIDTHS.items():
        ratings.column_dimensions[letter].width = width
        ratings[f"{letter}2"].font = Font(name="Calibri", bold=True)

    choice_range = f"choices!$A$1:$A${choices.max_row}"
    drop_down = DataValidation("list", formula1=choice_range, allow_blank=True, showErrorMessage=True)
    ratings.add_data_validation(drop_down)
    for cell in ratings["C"][2:]:
        cell.protection = Protection(locked=False)
        cell.fill = PatternFill("solid", fgColor=_ANSWER_COLOR)
        drop_down.add(cell)
    return workbook


def write_sheet(path: Path, items: Sequence[SheetItem], labels: Sequence[str]) -> None:
    """Write `items` atomically, in the format of the suffix of `path`. `labels` are the answers besides N/A."""
    if path.suffix == ".csv":
        notes = [_format_instructions(labels), *("" for _ in items[1:])]
        write_csv(path, [(*SheetItem._fields, "instructions"), *((*item, note) for item, note in zip(items, notes))])
    else:
        with write_atomically(path) as temporary_path:
            _build_workbook(items, labels).save(temporary_path)


def _read_tables(path: Path) -> dict[str, list[Row]]:
    try:
        rows.check_file(path)
        if path.suffix.lower() in rows.WORKBOOK_SUFFIXES:
            return rows.read_workbook(path)
        text, _ = rows.read_text(path)
        return {"": list(rows.parse_delimited(*rows.detect_delimiter(text)))}
    except InputError as error:
        raise InputError(f"Cannot read {path.name}: {str(error).removesuffix('.')}.") from error


def _get_typed_text(row: Row, column: int) -> str:
    """A spreadsheet stores a typed #N/A as an error cell, which must not count as a blank."""
    cell = row.get_cell(column)
    return str(cell.value if isinstance(cell, NonTextCell) else cell).strip()


def _read_items(header: Row, body: Sequence[Row], location: str) -> Iterator[tuple[str, SheetItem]]:
    names = [normalize_name(name) for name in header.texts]
    if names.count("answer") > 1:
        raise InputError(f"{location}, row {header.number}: there are two 'answer' columns.")
    for row in body:
        if row.problem == rows.QUOTING_PROBLEM:
            raise InputError(f"{location}, row {row.number}: {row.problem}")
        item = SheetItem(
            *(_get_typed_text(row, names.index(name)) if name in names else "" for name in SheetItem._fields)
        )
        if row.cells != header.cells and (item.id or item.answer):
            yield f"{location}, row {row.number}", item


def read_sheet(path: Path) -> list[tuple[str, SheetItem]]:
    """Read a returned sheet.

    Args:
        path: A workbook or a delimited text file. Every tab that has the header is read.

    Returns:
        Each row's location, for messages, and its cells as they were typed.

    Raises:
        InputError: The file cannot be read, or it has ids without a header.
    """
    tables = _read_tables(path)
    items: list[tuple[str, SheetItem]] = []
    has_header = False
    for title, table in tables.items():
        location = f"{path.name}, tab {title!r}" if len(tables) > 1 else path.name
        headers = (index for index, row in enumerate(table) if {"id", "answer"} <= set(map(normalize_name, row.texts)))
        if (index := next(headers, None)) is not None:
            has_header = True
            items += _read_items(table[index], table[index + 1 :], location)
        elif any(_ID.fullmatch(text) for row in table for text in row.texts):
            raise InputError(f"{location} has {_MISSING_HEADER}.")
    if not has_header:
        raise InputError(f"{path.name} has {_MISSING_HEADER}.")
    return items


def is_same_phrase(typed: str, expected: str) -> bool:
    """Return whether a returned phrase is the exported one.

    Saving in another encoding can replace any other character, so only the ASCII letters must agree, if there are any.
    """
    typed = normalize_name(typed)
    expected = normalize_name(replace_invalid_xml_characters(expected))
    if expected_letters := re.findall("[a-z]", expected):
        return re.findall("[a-z]", typed) == expected_letters
    has_letters = re.search(r"[^\W\d]", typed)
    return typed.lstrip("'") == expected or not has_letters


def parse_answer(typed: str, labels: Sequence[str]) -> str | None:
    """Return the label or N/A that a typed answer means, or None."""
    if typed in labels:
        return typed
    matches = [label for label in labels if normalize_name(label) == normalize_name(typed)]
    if len(matches) == 1:
        return matches[0]
    return NOT_APPLICABLE if re.fullmatch(r"#?n ?[/.\\]? ?a\.?", normalize_name(typed)) else None
