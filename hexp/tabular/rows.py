"""Size limits, decoding, and the rows of delimited files and workbooks. Cells stay strings, as they were typed.

Error messages call the file "it". The caller adds its path.
"""

import bz2
import csv
import gzip
import lzma
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import clevercsv
import openpyxl
import regex
from openpyxl.worksheet._read_only import ReadOnlyWorksheet

from hexp.errors import InputError, warn_user, wrap_parse_errors
from hexp.text import MAX_CHARACTERS, escape_surrogates

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_BYTES = 200_000_000
MAX_ROWS = 5_000_000
MAX_WORKBOOK_COLUMNS = 512
QUOTING_PROBLEM = "A quotation mark in this row is not closed properly."
_MARKUP_BYTES_PER_BYTE = 5
_SNIFFED_CHARACTER_COUNT = 50_000
_MAX_REPARSE_FACTOR = 20
_MIN_UTF8_LINE_FRACTION = 0.1
_MIN_CONFIDENCE_RATIO = 0.25
_MAX_GARBLED_FRACTION = 0.25
_GARBLED_LETTER = regex.compile(r"[a-z][^\P{Lu}A-Z]")
"""A non-ASCII capital inside a word, as in ``cafŽ``: the usual result of decoding with the wrong code page."""
_NAME_TRANSLATION = str.maketrans("_", " ", "\u200b\ufeff")


class NonTextCell(NamedTuple):
    """A cell that holds no text, such as a list or a spreadsheet error."""

    value: object
    problem: str


type Cell = str | NonTextCell


class Row(NamedTuple):
    """A row's number as an editor or a spreadsheet shows it, its cells, and the cause if it could not be parsed."""

    number: int
    cells: Sequence[Cell]
    problem: str | None = None

    def get_cell(self, column: int) -> Cell:
        return self.cells[column] if column < len(self.cells) else ""

    def get_text(self, column: int) -> str:
        return cell.strip() if isinstance(cell := self.get_cell(column), str) else ""

    @property
    def texts(self) -> list[str]:
        return [self.get_text(column) for column in range(len(self.cells))]


def normalize_name(name: str) -> str:
    """Remove the differences that typing makes in a column name or an answer: case, spacing and underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).translate(_NAME_TRANSLATION).casefold().split())


def check_file(path: Path, byte_count: int = 0, row_count: int = 0) -> None:
    """Raise `InputError` unless `path` is a supported file within the limits. The counts are of unpacked content."""
    if not path.is_file():
        raise InputError("it is not a file")
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".docx", ".pdf", ".zip"):
        raise InputError(f"hexp does not read {path.suffix} files. Save it as xlsx or CSV")
    if (byte_count := max(byte_count, path.stat().st_size)) > MAX_BYTES or row_count > MAX_ROWS:
        raise InputError(
            f"it holds at least {byte_count / 1e6:,.0f} MB and {row_count:,} rows, and the limit is "
            f"{MAX_BYTES // 10**6} MB and {MAX_ROWS:,} rows. Split it, or pass its column to hexp.explain_many"
        )


def _detect_encoding(path: Path, data: bytes) -> str:
    """Return chardet's best guess. Raise `InputError` if that is a legacy encoding and another reading is plausible."""
    guesses = chardet.detect_all(data, ignore_threshold=True, max_bytes=MAX_BYTES, prefer_superset=False)
    if (encoding := guesses[0]["encoding"]) is None:
        raise InputError("it is not a text file. Save it as UTF-8 CSV, or pass `encoding` (--encoding)")
    if encoding.lower().startswith("utf") or data.isascii():
        return encoding
    lines = [(number, line) for number, line in enumerate(data.splitlines(), start=1) if not line.isascii()]
    legacy_lines = [(number, line) for number, line in lines if line.decode(errors="ignore").encode() != line]
    number, line = (legacy_lines or lines)[0]
    example = re.findall(rb"[\0-\x7f]{0,30}[\x80-\xff].{0,30}", line)[0]
    if len(legacy_lines) <= (1 - _MIN_UTF8_LINE_FRACTION) * len(lines):
        raise InputError(
            f"it mixes UTF-8 with another encoding, first in line {number}: {example!r}. "
            "Fix such lines, or pass encoding='utf-8' (--encoding) to list them as problems"
        )
    # Windows-1252 is by far the most common legacy encoding, so another one must score clearly higher.
    cp1252_confidence = next((guess["confidence"] for guess in guesses if guess["encoding"] == "Windows-1252"), 0)
    is_close = cp1252_confidence > _MIN_CONFIDENCE_RATIO * guesses[0]["confidence"]
    reading = example.decode(encoding, errors="replace")
    text = data.decode(encoding, errors="replace")
    if is_close and data.decode("cp1252", errors="replace") != text:
        raise InputError(
            f"its encoding is ambiguous. Line {number} has {reading!r} in {encoding}, and "
            f"{example.decode('cp1252', errors='replace')!r} in cp1252. Pass `encoding` (--encoding)"
        )
    garbled = _GARBLED_LETTER.findall(text)
    if len(garbled) > _MAX_GARBLED_FRACTION * len(regex.findall(r"[^\P{L}A-Za-z]", text)):
        raise InputError(
            f"its encoding is ambiguous. The best guess, {encoding}, puts capitals inside words, as in "
            f"{garbled[0]!r}. Pass `encoding` (--encoding), such as 'mac-roman'"
        )
    warn_user(f"{path} is not Unicode, and is read as {encoding}: {reading!r}. If that is wrong, pass `encoding`.")
    return encoding


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    r"""Return a file's text, with ``\n`` line ends, and its encoding. An undecodable byte becomes a lone surrogate."""
    with wrap_parse_errors("it cannot be opened"), DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    check_file(path, len(data), max(data.count(b"\n"), data.count(b"\r")))
    encoding = encoding or _detect_encoding(path, data)
    with wrap_parse_errors(f"it is not a text file in {encoding}. Save it as UTF-8 CSV, or pass `encoding`"):
        text = data.decode(encoding, errors="surrogateescape")
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n"), encoding


def detect_delimiter(text: str) -> tuple[str, str]:
    """Return `text` with Excel's ``sep=`` line blanked, and its delimiter. That is a comma if none is detected."""
    if declaration := re.match(r"sep=(.)\n", text, re.IGNORECASE):
        return text[declaration.end() - 1 :], declaration[1]
    # The content of quoted cells is left out. It would fill the sample, and its punctuation would count as delimiters.
    sample = re.sub('"[^"]*"', "x", text[:MAX_CHARACTERS])[:_SNIFFED_CHARACTER_COUNT]
    dialect = clevercsv.Sniffer().sniff(escape_surrogates(sample).replace("\0", ""), list(",;\t|"))
    return text, (dialect and dialect.delimiter) or ","


def _is_joined_by_stray_quotes(lines: Sequence[str], cell_count: int, table_width: int) -> bool:
    """Return whether tab-separated `lines`, which were parsed as one row, are complete rows if taken literally."""
    line_widths = {line.count("\t") + 1 for line in lines}
    if cell_count != table_width and line_widths == {table_width}:
        return True
    return len(lines) > 1 and line_widths == {cell_count}


def parse_delimited(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank. If `delimiter` is empty, each row is one cell.

    After a quoting error, parsing resumes at the row's second line. Many tab-separated and one-column files are not
    quoted at all, so there the first line is taken literally. In any other file it is a row with a problem.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = re.findall(".*\n|.+", text)
    separator = delimiter or "\x1f"
    # A program that quotes cells leaves a doubled quotation mark or several quoted rows, in all but tiny files.
    may_be_unquoted = delimiter == "\t" and ("\t" in text or ('""' not in text and text.count('\n"') < 2))
    index = parsed_line_count = table_width = 0
    width_counts: Counter[int] = Counter()
    cells: list[str] = []
    while index < len(lines):
        remaining_lines = map(lines.__getitem__, range(index, len(lines)))
        reader = csv.reader(remaining_lines, delimiter=separator, strict=True, skipinitialspace=True)
        previous_width = len(cells)
        try:
            cells = next(reader)
            row_lines = lines[index : index + reader.line_num]
            if may_be_unquoted and _is_joined_by_stray_quotes(row_lines, len(cells), table_width):
                raise csv.Error("Two stray quotation marks joined several cells.")
            is_truncated = len(cells) < previous_width and not row_lines[-1].endswith("\n")
            problem = "The file ends in the middle of this row." if is_truncated else None
        except csv.Error:
            row_lines = [lines[index]]
            cells = lines[index].removesuffix("\n").split(separator)
            problem = None if delimiter in ("", "\t") else QUOTING_PROBLEM
        if any(map(str.strip, cells)):
            yield Row(index + 1, cells, problem)
            width_counts[len(cells)] += 1
            if table_width <= 1 or width_counts[len(cells)] > width_counts[table_width]:  # A title has one cell.
                table_width = len(cells)
        index += len(row_lines)
        if (parsed_line_count := parsed_line_count + reader.line_num) > _MAX_REPARSE_FACTOR * len(lines):
            raise InputError(f"too many quotation marks are not closed, such as one in line {index}")


def to_cell(value: object) -> Cell:
    """Convert a typed value to a cell. None and NaN are blank, and 1.0 is ``1``."""
    if isinstance(value, list | dict):
        return NonTextCell(value, "The text is a list or an object, not a string. Save one record for each text.")
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.decode(errors="surrogateescape")
    is_integer = isinstance(value, float) and value.is_integer()
    return "" if value is None or value != value else f"{value:.0f}" if is_integer else str(value)


def _read_worksheet(values: ReadOnlyWorksheet, formulas: ReadOnlyWorksheet) -> Iterator[Row]:
    """Yield the rows that are not blank, from one sheet that is opened both for its values and for its formulas."""
    values.reset_dimensions()  # Many programs store wrong dimensions.
    formulas.reset_dimensions()
    formula_rows = formulas.iter_rows(max_col=MAX_WORKBOOK_COLUMNS, values_only=True)
    for number, (row, formula_row) in enumerate(zip(values.iter_rows(max_col=MAX_WORKBOOK_COLUMNS), formula_rows), 1):
        cells: dict[int, Cell] = {}
        for column in (column for column, formula in enumerate(formula_row) if formula is not None):
            cell = row[column]
            if cell.data_type == "e":
                cells[column] = NonTextCell(cell.value, f"The cell holds the spreadsheet error {cell.value}.")
            elif cell.value is None and cell.data_type == "n":
                problem = f"The formula {formula_row[column]} has no saved value. Open the workbook and save it again."
                cells[column] = NonTextCell(formula_row[column], problem)
            else:
                cells[column] = openpyxl.utils.escape.unescape(to_cell(cell.value))
        if any(str(cell).strip() for cell in cells.values()):
            yield Row(number, [cells.get(column, "") for column in range(max(cells) + 1)])


def read_workbook(path: Path, sheet: str | None = None) -> dict[str, list[Row]]:
    """Return the rows of each sheet that is not empty, by title. A hidden sheet is included only if it is `sheet`."""
    with wrap_parse_errors("it is not an xlsx workbook, or it is damaged or has a password"), path.open("rb") as file:
        check_file(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()) // _MARKUP_BYTES_PER_BYTE)
        values = openpyxl.load_workbook(file, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
        titles = [page.title for page in values.worksheets if page.title == sheet or page.sheet_state == "visible"]
        return {title: rows for title in titles if (rows := list(_read_worksheet(values[title], formulas[title])))}
