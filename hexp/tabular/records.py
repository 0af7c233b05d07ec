"""The rows of formats that name their fields: JSON, JSON Lines, Parquet and fastText."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet

from hexp.errors import InputError, wrap_parse_errors
from hexp.runs.gold import ClassName
from hexp.tabular.columns import TEXT_NAMES
from hexp.tabular.rows import Row, check_file, normalize_name, to_cell

type RecordSource = Callable[[], Iterable[tuple[int, object]]]
"""Returns numbered records. It is called twice, so that they need not all be in memory."""

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_MIN_KEY_FRACTION = 0.01
_PARQUET_BATCH_SIZE = 128


def _flatten(record: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Return the values of nested objects under dotted keys."""
    flattened: dict[str, object] = {}
    for key, value in record.items():
        flattened |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flattened


def _get_fields(record: object) -> dict[str, object]:
    return _flatten(record) if isinstance(record, dict) else {"text": record} if isinstance(record, str) else {}


def convert_records(source: RecordSource, requested_names: Collection[str]) -> Iterator[Row]:
    """Yield the keys as row 0, then a row for each record. A rare key is a column only if it is requested."""
    key_counts = Counter(key for _, record in source() for key in _get_fields(record))
    min_count = _MIN_KEY_FRACTION * max(key_counts.values(), default=0)
    keys = [key for key, count in key_counts.items() if count >= min_count or normalize_name(key) in requested_names]
    if not keys:
        raise InputError("it must hold one JSON object on each line, or one list of objects")
    yield Row(0, keys)
    for number, record in source():
        fields = _get_fields(record)
        problem = None if isinstance(record, dict | str) else f"This is not a JSON object: {record!s:.80}"
        yield Row(number, [to_cell(fields.get(key)) for key in keys], problem)


def _parse_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return error


def _find_record_lists(document: Any) -> dict[str, list[Any]]:
    """Return the candidate tables of a JSON document by key. Every orientation of pandas' `to_json` is recognized."""
    if not isinstance(document, dict):
        return {"": document if isinstance(document, list) else [document]}
    if document.keys() == {"schema", "data"}:
        return _find_record_lists(document["data"])
    if all(isinstance(document.get(key), list) for key in ("columns", "data")):
        return {"": [dict(zip(document["columns"], row)) if isinstance(row, list) else row for row in document["data"]]}
    lists = {key: value for key, value in _flatten(document).items() if isinstance(value, list) and value}
    object_lists = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    values = list(document.values())
    if object_lists:
        return object_lists
    if lists.keys() == document.keys() and len(set(map(len, values))) == 1:
        return {"": [dict(zip(document, row)) for row in zip(*values)]}
    if not values or not all(isinstance(value, dict) for value in values):
        return {"": [document]} if "text" in document else lists or {"": [document]}
    if all(map(str.isdecimal, values[0])) or any(normalize_name(key) in TEXT_NAMES for key in document):
        return {"": [{key: column.get(index) for key, column in document.items()} for index in values[0]]}
    return {"": values}


def read_json_records(text: str, is_json_lines: bool) -> dict[str, RecordSource]:
    """Return the candidate tables of a JSON or JSON Lines file by key. An invalid line's record is its exception."""
    if isinstance(document := _parse_json(text), Exception):
        lines = text.split("\n")
        if not {"[", "{"}.isdisjoint(lines):  # One indented document, whose lines are not records.
            raise InputError(f"it is not valid JSON: {document}")
        return {"": lambda: ((number, _parse_json(line)) for number, line in enumerate(lines, 1) if line.strip())}
    tables = {"": [document]} if is_json_lines and isinstance(document, dict) else _find_record_lists(document)
    return {key: partial(enumerate, records, 1) for key, records in tables.items()}


def parse_fasttext(text: str) -> Iterator[tuple[int, object]]:
    """Yield a record for each line. If any line has several labels, then every line's labels are a list."""
    has_lists = any(line.count("__label__") > 1 for line in text.split("\n"))
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            labels = FASTTEXT_LABEL.findall(line)
            yield (
                number,
                {"label": labels if labels and has_lists else "".join(labels), "text": FASTTEXT_LABEL.sub("", line)},
            )


def _decode_class_labels(value: Any, feature: Any) -> object:
    """Replace the integers of a `datasets` ClassLabel feature by their names. -1 means no label."""
    if isinstance(value, list) and feature:
        item_feature = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [_decode_class_labels(item, item_feature) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _decode_class_labels(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, int) and feature and feature.get("_type") == "ClassLabel":
        return ClassName(feature["names"][value], value) if 0 <= value < len(feature["names"]) else None
    return value


def read_parquet_records(path: Path) -> RecordSource:
    """Load a Parquet file in small batches, since only decoding shows the size of a dictionary-encoded column."""
    with wrap_parse_errors("it is not a Parquet file, or it is damaged"), path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        batches = []
        byte_count = 0
        for batch in parquet.iter_batches(_PARQUET_BATCH_SIZE):
            arrays = [array.dictionary_decode() if hasattr(array, "dictionary") else array for array in batch.columns]
            batches.append(pyarrow.record_batch(arrays, names=batch.column_names))
            check_file(path, byte_count := byte_count + batches[-1].nbytes, parquet.metadata.num_rows)
        metadata = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features")
    return lambda: enumerate((_decode_class_labels(row, features) for batch in batches for row in batch.to_pylist()), 1)
