"""File operations after which a killed process or a full disk leaves no partial file."""

import csv
import hashlib
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hexp.errors import InputError, check_format

HASH_LENGTH = 16
"""Hexadecimal digits in a stored hash."""
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file so that readers see either its old or its complete new content.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        A unique temporary path. On normal exit it is flushed to disk and renamed to `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, data: object) -> None:
    """Write `data` to `path` atomically, as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path, format_name: str, max_version: int) -> dict[str, Any]:
    """Read one of the package's versioned JSON files.

    Args:
        path: The file.
        format_name: The expected value of its ``format`` key.
        max_version: The newest version that this release reads.

    Returns:
        The decoded object.

    Raises:
        InputError: The file is missing, is not JSON, or has another format or a newer version.
    """
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        check_format(data, format_name, max_version)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    return data


def encode_json_line(data: object) -> bytes:
    """Encode `data` as one line of a JSON Lines file, with its newline."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def append_json_line(path: Path, data: object) -> None:
    """Append `data` to the JSON Lines file at `path`."""
    with path.open("ab") as file:
        file.write(encode_json_line(data))


def read_complete_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each newline-terminated line of `path` with its byte offset. A missing file has no lines."""
    if not path.exists():
        return
    offset = 0
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                yield offset, line
            offset += len(line)


def truncate_partial_line(path: Path) -> None:
    """Remove a last line without a newline, which an interrupted append leaves in `path`."""
    if path.exists():
        os.truncate(path, sum(len(line) for _, line in read_complete_lines(path)))


@contextmanager
def acquire_write_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The operating system releases it if the process dies.

    Raises:
        InputError: Another process holds the lock.
    """
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or pass a different `out`.") from None
    try:
        yield
    finally:
        lock.release()


def compute_hash(data: object) -> str:
    """Return a short hash of JSON-like `data` that is the same on every machine."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:HASH_LENGTH]


def check_settings_unchanged(
    path: Path, saved: Mapping[str, Any], current: Mapping[str, Any], parameter: str = "out"
) -> None:
    """Check that saved work is resumed with the settings that produced it.

    Args:
        path: Where the work is saved.
        saved: The settings as they were decoded from JSON.
        current: The settings of this call.
        parameter: The caller's parameter that sets `path`, for the message.

    Raises:
        InputError: A setting differs. The message has its old and new values.
    """
    current = json.loads(json.dumps(current))
    changes = [
        f"`{key}` was {saved.get(key)!r} and is now {current.get(key)!r}"
        for key in sorted({*saved, *current})
        if saved.get(key) != current.get(key)
    ]
    if changes:
        raise InputError(f"Cannot resume {path}: {'; '.join(changes)}. Pass a different `{parameter}`.")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` atomically as UTF-8 with a byte order mark, so that no cell runs as a spreadsheet formula."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(_escape_formula, row) for row in rows)
