"""Reading and writing the format ``hexp-results``. No file holds a data set's text.

Version 3 has one Parquet file for each setting, with the header as JSON in the file's metadata. Rows that are
not yet in that file are in a journal of JSON lines beside it. Version 2 had a file of JSON lines for each method,
and version 1 one for each setting. All versions are read into the same `ResultFile`.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hexp.errors import InputError, check_format, wrap_parse_errors
from hexp.experiments.specs import ACCURACY, SettingLabels
from hexp.storage import read_complete_lines, write_atomically

FORMAT = "hexp-results"
VERSION = 3
TABLE_SUFFIX = ".parquet"
JOURNAL_SUFFIX = ".journal"
LEGACY_SUFFIX = ".jsonl"

METRIC_DECIMALS = 4
METHOD_FIELDS = ("method", "seed", "method_version")

type Record = dict[str, Any]
"""One method's result on one text, or one model's accuracy: a row of the table without its null values."""

_SCORES = pa.list_(pa.float32())
_COLUMN_TYPES = {
    "method": pa.string(),
    "seed": pa.int32(),
    "method_version": pa.int32(),
    "example": pa.string(),
    "split": pa.string(),
    "weights": pa.string(),
    "precision": pa.string(),
    "words": pa.int32(),
    "calls": pa.int64(),
    "probability": pa.float64(),
    "accuracy": pa.string(),
    "explanation": pa.struct(
        {
            "word_scores": _SCORES,
            "group_children": pa.list_(pa.list_(pa.int32())),
            "group_scores": _SCORES,
            "group_interactions": _SCORES,
            "level_scores": pa.list_(_SCORES),
            "details": pa.string(),
        }
    ),
}
"""Every other column is a metric."""
# Parquet stores a decimal as a scaled integer, which compresses to half the size of a float.
_METRIC_TYPE = pa.decimal128(18, METRIC_DECIMALS)
_DICTIONARY_COLUMNS = ["method", "example", "split", "weights", "precision", "probability"]
_SCORE_COLUMNS = [
    "explanation.word_scores.list.element",
    "explanation.group_scores.list.element",
    "explanation.group_interactions.list.element",
    "explanation.level_scores.list.element.list.element",
]
_COMPRESSION_LEVEL = 15


@dataclass
class ResultFile:
    """The results of one setting.

    Attributes:
        header: The `SettingLabels` fields; the model's `settings`, `weights` hash and `provenance`; and under
            `methods`, each method's `METHOD_FIELDS`, `settings` and library `versions`.
    """

    header: dict[str, Any]
    records: list[Record] = field(default_factory=list)

    @property
    def labels(self) -> SettingLabels:
        return SettingLabels(*(self.header[name] for name in SettingLabels._fields))

    @property
    def weights(self) -> tuple[str, ...]:
        """The hash of each model that contributed a record. Only versions 1 and 2 allowed several."""
        return tuple(dict.fromkeys(record["weights"] for record in self.records))


def get_method_id(record: Record) -> tuple[str, int, int]:
    """Return the `METHOD_FIELDS` of a record, or of an entry of a header's `methods`."""
    return record["method"], record["seed"], record["method_version"]


def create_accuracy_record(accuracy: dict[str, Any], weights: str) -> Record:
    """Wrap a model's training `history`, and its `correct`: a string with a 0 or 1 for each test text."""
    return {"method": ACCURACY, "seed": 0, "method_version": 1, "weights": weights, ACCURACY: json.dumps(accuracy)}


def read_result_file(path: Path, *, explanations: bool = False) -> ResultFile | None:
    """Read a setting's table together with its journal, or one file of version 1 or 2.

    Args:
        path: The table, the journal or the older file. It need not exist.
        explanations: Also read the table's stored explanations.

    Returns:
        None if nothing has been saved.

    Raises:
        InputError: If a file is damaged, is in another format, or was written by a newer release.
    """
    with wrap_parse_errors(f"Cannot read {path}"):
        if path.suffix == LEGACY_SUFFIX:
            return _read_legacy_file(path)
        # The journal comes first: compaction by another process replaces the table before it deletes the journal.
        journal_lines = _read_json_lines(path.with_suffix(JOURNAL_SUFFIX))
        table_path = path.with_suffix(TABLE_SUFFIX)
        result_file = _read_table(table_path, explanations) if table_path.exists() else None
        for line in journal_lines:
            if result_file is None or "format" in line:
                check_format(line, FORMAT, VERSION)
                result_file = ResultFile(line, result_file.records if result_file else [])
            else:
                result_file.records.append(line)
        if result_file is not None and journal_lines:
            result_file.records = _drop_duplicates(result_file.records)
        return result_file


def read_table_header(path: Path) -> dict[str, Any]:
    """Read the header of a setting's Parquet file, without its rows."""
    with wrap_parse_errors(f"Cannot read {path}"):
        metadata = pq.read_metadata(path).metadata or {}
    if FORMAT.encode() not in metadata:
        raise InputError(f"{path} is not in the format {FORMAT!r}.")
    header = json.loads(metadata[FORMAT.encode()])
    check_format(header, FORMAT, VERSION)
    return header


def write_table(path: Path, result_file: ResultFile) -> None:
    """Write a setting's Parquet file atomically."""
    records = sorted(result_file.records, key=get_method_id)
    columns = {}
    metric_columns = []
    for name in dict.fromkeys([*_COLUMN_TYPES, *(name for record in records for name in record)]):
        values = [record.get(name) for record in records]
        if name in _COLUMN_TYPES:
            columns[name] = pa.array(values, _COLUMN_TYPES[name])
        elif any(isinstance(value, list) for value in values):
            columns[name] = pa.array(values, pa.list_(pa.float64())).cast(pa.list_(_METRIC_TYPE))
            metric_columns.append(f"{name}.list.element")
        else:
            columns[name] = pa.array(values, pa.float64()).cast(_METRIC_TYPE)
            metric_columns.append(name)
    table = pa.table(columns)
    options = {
        "compression": "zstd",
        "compression_level": _COMPRESSION_LEVEL,
        "use_dictionary": _DICTIONARY_COLUMNS,
        "column_encoding": dict.fromkeys([*metric_columns, *_SCORE_COLUMNS], "BYTE_STREAM_SPLIT"),
        "store_decimal_as_integer": True,
        "store_schema": False,
        "write_statistics": False,
    }
    with write_atomically(path) as temporary_path, pq.ParquetWriter(temporary_path, table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({FORMAT: json.dumps(result_file.header, separators=(",", ":"))})


def merge_legacy_files(result_files: Iterable[ResultFile]) -> ResultFile:
    """Combine the files that version 2 wrote for one setting into one of the current version."""
    first, *others = result_files
    merged = ResultFile({**first.header, "version": VERSION, "methods": list(first.header["methods"])})
    merged.records += first.records
    for result_file in others:
        merged.header["methods"] += result_file.header["methods"]
        merged.records += result_file.records
    return merged


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in read_complete_lines(path)]


def _drop_duplicates(records: list[Record]) -> list[Record]:
    """A process that is killed during compaction leaves the same records in the table and in the journal."""
    record_by_id = {(get_method_id(record), record.get("example"), record["weights"]): record for record in records}
    return list(record_by_id.values())


def _read_table(path: Path, explanations: bool) -> ResultFile:
    header = read_table_header(path)
    with pq.ParquetFile(path) as file:
        table = file.read([name for name in file.schema_arrow.names if explanations or name != "explanation"])
    records: list[Record] = [{} for _ in range(len(table))]
    for name, column in zip(table.column_names, table.columns):
        for record, value in zip(records, _decode_column(column.combine_chunks())):
            if value is not None:
                record[name] = value
    return ResultFile(header, records)


def _decode_column(column: pa.Array) -> list[Any]:
    """Convert a column to Python values. A decimal becomes the float nearest to it, which a cast does not ensure."""
    if pa.types.is_decimal(column.type):
        values = column.cast(pa.float64()).to_numpy(zero_copy_only=False).round(METRIC_DECIMALS)
        return pa.array(values, mask=np.isnan(values)).to_pylist()
    if pa.types.is_list(column.type):
        return pa.ListArray.from_arrays(
            column.offsets, pa.array(_decode_column(column.values), pa.float64()), mask=column.is_null()
        ).to_pylist()
    return column.to_pylist()


def _read_legacy_file(path: Path) -> ResultFile | None:
    """Migrate a file of version 1 or 2. Its header keeps its version, so that newer rows can supersede it."""
    lines = _read_json_lines(path)
    if not lines:
        return None
    header, *rows = lines
    check_format(header, FORMAT, VERSION)
    method_settings = dict(header["settings"])
    method_settings.pop("rounding", None)  # It was always to the nearest word. A metric's name now says if it is not.
    if header["version"] == 1:
        header["weights"] = method_settings.pop("weights", None)
    records = list(_migrate_rows(header, rows))
    settings = {name: method_settings.pop(name, None) for name in ("preset", "model")}
    methods = [
        {**dict(zip(METHOD_FIELDS, method_id)), "settings": method_settings, "versions": header.get("versions")}
        for method_id in dict.fromkeys(map(get_method_id, records))
    ]
    unchanged_fields = ("format", "version", *SettingLabels._fields, "weights", "training")
    unchanged = {name: header.get(name) for name in unchanged_fields}
    return ResultFile({**unchanged, "settings": settings, "provenance": {}, "methods": methods}, records)


def _migrate_rows(header: dict[str, Any], rows: list[dict[str, Any]]) -> Iterator[Record]:
    defaults = {"seed": 0, "method_version": 1, "precision": "float32", "weights": header["weights"]}
    for row in rows:
        record = {**defaults, **header.get("rows", {}), **row}
        if "correct" in row:
            accuracy = {"history": header["history"], **row}
            yield create_accuracy_record(accuracy, weights=accuracy.pop("weights", header["weights"]))
        else:
            yield record
