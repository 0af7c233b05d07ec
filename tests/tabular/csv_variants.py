"""The variants in which people save a table. Each converts rows of three strings to the bytes of a CSV file."""

import csv
import io


def encode_csv(rows, encoding="utf-8", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows(rows)
    return buffer.getvalue().encode(encoding)


CSV_VARIANTS = {
    "clean": lambda rows: encode_csv(rows, lineterminator="\n"),
    "semicolons": lambda rows: encode_csv(rows, delimiter=";"),
    "sep line": lambda rows: b"sep=;\r\n" + encode_csv(rows, delimiter=";"),
    "byte order mark": lambda rows: encode_csv(rows, "utf-8-sig"),
    "Windows-1252": lambda rows: encode_csv(rows, "cp1252"),
    "UTF-16 with tabs": lambda rows: encode_csv(rows, "utf-16", delimiter="\t"),
    "UTF-16 without a byte order mark": lambda rows: encode_csv(rows, "utf-16-le"),
    "CR line ends": lambda rows: encode_csv(rows, lineterminator="\r"),
    "title row": lambda rows: encode_csv([["Export, May"], [], *rows], delimiter=";"),
    "padded title row": lambda rows: encode_csv([["My export", "", ""], *rows]),
    "empty rows": lambda rows: encode_csv([line for row in rows for line in (row, [], ["", "", ""])]),
    "reordered rows": lambda rows: encode_csv([rows[0], *rows[:0:-1]]),
    "reordered columns": lambda rows: encode_csv([row[::-1] for row in rows]),
    "padded cells": lambda rows: encode_csv([[f" {cell} " for cell in row] for row in rows]),
    "upper-case header": lambda rows: encode_csv([[cell.upper() for cell in rows[0]], *rows[1:]]),
}
