"""Reading a run directory: ``run.json`` has the settings, and ``explanations.jsonl`` a line for each finished row.

A run with ``only="errors"`` also has ``predictions.jsonl``, with a line of the same form for every row.
"""

import io
import json
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, overload, override

import msgspec

from hexp.errors import InputError
from hexp.explanation import VERSION as EXPLANATION_VERSION
from hexp.explanation import Explanation
from hexp.runs.records import PredictionRecord
from hexp.storage import read_json

FORMAT = "hexp-run"
VERSION = 3
HEADER_FILENAME = "run.json"
EXPLANATIONS_FILENAME = "explanations.jsonl"
PREDICTIONS_FILENAME = "predictions.jsonl"

_CAN_REPLACE_OPEN_FILES = os.name != "nt"

type PathArgument = str | os.PathLike[str]


class Failure(NamedTuple):
    """A row that could not be explained. `row` is its index in the input."""

    row: int
    id: str | int
    error: str


class Line(NamedTuple):
    """The location of one line of a `ResultFile`.

    Attributes:
        number, offset, checksum: Its line number from 1, its byte offset, and its CRC-32.
        row: Its index in the input, or None for an explanation that the run does not list.
        is_failure: Whether it holds an error and no explanation.
    """

    number: int
    offset: int
    checksum: int
    row: int | None
    is_failure: bool


class _Envelope(msgspec.Struct):
    """A line whose explanation is left undecoded."""

    row: int | None
    explanation: msgspec.Raw = msgspec.Raw()
    error: str | None = None


class _Version(msgspec.Struct):
    version: int


class ResultFile:
    """A snapshot of a file of results. It keeps the file open, so a rerun that replaces the file does not change it.

    Attributes:
        path: The file. A missing one has no lines.
        lines: Every complete line, in file order.

    Raises:
        InputError: A line is damaged. The methods raise it too.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: list[Line] = []
        self._lock = threading.Lock()
        self._file = _open_snapshot(path)
        weakref.finalize(self, self._file.close)
        offset = 0
        for number, data in enumerate(self._file, start=1):
            if not data.endswith(b"\n"):  # An append was interrupted, or is in progress.
                break
            with self._wrap_decode_errors(number):
                # Decoding checks the UTF-8. An id from 0.1.0 may have an escaped lone surrogate, which msgspec rejects.
                envelope = msgspec.json.decode(data.decode().replace("\\ud", "\\u0"), type=_Envelope)
                is_failure = not envelope.explanation
                if is_failure and (envelope.error is None or envelope.row is None):
                    raise ValueError("it has neither an explanation, nor an error with its row")
            self.lines.append(Line(number, offset, zlib.crc32(data), envelope.row, is_failure))
            offset += len(data)

    @cached_property
    def listed_lines(self) -> dict[int, Line]:
        """The line of each row that has an explanation, by ascending row."""
        lines = {line.row: line for line in self.lines if not line.is_failure and line.row is not None}
        return dict(sorted(lines.items()))

    def read_entry(self, line: Line) -> dict[str, Any]:
        """Return the decoded JSON of `line`."""
        data = self._read_bytes(line)
        with self._wrap_decode_errors(line.number):
            return json.loads(data)

    def read_explanation(self, line: Line) -> Explanation:
        """Return the explanation on `line`."""
        entry = self.read_entry(line)
        with self._wrap_decode_errors(line.number):
            return Explanation.from_dict(entry["explanation"])

    def read_record[Record: PredictionRecord](self, line: Line, record_type: type[Record]) -> Record:
        """Return the explanation on `line` as a `record_type`. Only an older version is decoded whole."""
        try:
            data = msgspec.json.decode(self._read_bytes(line), type=_Envelope).explanation
            if msgspec.json.decode(data, type=_Version).version == EXPLANATION_VERSION:
                return msgspec.json.decode(data, type=record_type)
        except msgspec.DecodeError:
            pass  # `read_explanation` is more lenient, and reports the damage.
        return record_type.from_explanation(self.read_explanation(line))

    def read_failures(self) -> dict[int, Failure]:
        """Return the last failure of each row that has no explanation."""
        failures = {}
        for line in self.lines:
            if line.is_failure and line.row not in self.listed_lines:
                entry = self.read_entry(line)
                with self._wrap_decode_errors(line.number):
                    failures[entry["row"]] = Failure(entry["row"], entry["id"], entry["error"])
        return failures

    def find_error_rows(self, rows: Iterable[int]) -> set[int]:
        """Return those of `rows` whose saved prediction differs from their gold label."""
        lines = self.listed_lines
        return {row for row in rows if row in lines and self.read_record(lines[row], PredictionRecord).is_error}

    def _read_bytes(self, line: Line) -> bytes:
        with self._lock:
            self._file.seek(line.offset)
            data = self._file.readline()
        if zlib.crc32(data) != line.checksum:
            raise InputError(f"{self.path} was edited after it was opened. Open it again with hexp.read.")
        return data

    @contextmanager
    def _wrap_decode_errors(self, line_number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError) as error:
            raise InputError(
                f"Line {line_number} of {self.path} cannot be read ({type(error).__name__}: {error}). "
                "Delete that line, and a rerun will recompute it."
            ) from error


def _open_snapshot(path: Path) -> BinaryIO:
    if not path.exists():
        return io.BytesIO()
    if _CAN_REPLACE_OPEN_FILES:
        return path.open("rb")
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with path.open("rb") as file:
        shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


class StoredExplanations(Sequence[Explanation]):
    """The explanations on `lines` of `file`, each decoded on access."""

    def __init__(self, file: ResultFile, lines: list[Line]) -> None:
        self.file = file
        self.lines = lines

    @override
    def __len__(self) -> int:
        return len(self.lines)

    @override
    def __getitem__(self, index: int) -> Explanation:  # type: ignore[override]  # `Run` handles slices.
        return self.file.read_explanation(self.lines[index])


class Run(Sequence[Explanation]):
    """One method's explanations of many texts, in input order.

    Attributes:
        settings: What the run was made with. It has at least ``method``.
        failures: The rows that failed.
        directory: Where the run is saved, or None if it was made without `out`.
    """

    def __init__(self, explanations: Sequence[Explanation], settings: Mapping[str, Any]) -> None:
        self._explanations = explanations
        self.settings = settings
        self.failures: list[Failure] = []
        self.directory: Path | None = None

    @cached_property
    def predictions(self) -> list[PredictionRecord]:
        """Every row's `id`, `text`, `predicted` and `gold`, in input order, also for rows that were not explained."""
        return list(self.iter_predictions())

    @cached_property
    def unexplained(self) -> list[PredictionRecord]:
        """The rows that ``only="errors"`` predicted but did not explain, in input order."""
        return []

    def iter_predictions(self) -> Iterator[PredictionRecord]:
        """Yield `predictions` without retaining them."""
        return self.iter_records(PredictionRecord)

    def iter_records[Record: PredictionRecord](self, record_type: type[Record]) -> Iterator[Record]:
        """Yield each explanation as a record of `record_type`."""
        return map(record_type.from_explanation, self)

    @override
    def __len__(self) -> int:
        return len(self._explanations)

    @overload
    def __getitem__(self, index: int) -> Explanation: ...

    @overload
    def __getitem__(self, index: slice) -> list[Explanation]: ...

    @override
    def __getitem__(self, index: int | slice) -> Explanation | list[Explanation]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._explanations[index]

    @override
    def __repr__(self) -> str:
        scope = " (only the errors)" if self.settings.get("only") else ""
        counts = f"{len(self)} of {self.settings.get('count', len(self))} explained{scope}, {len(self.failures)} failed"
        return f"<Run of {self.settings['method']}: {counts}>"


class StoredRun(Run):
    """A `Run` that reads each explanation from disk on access. A later rerun does not change it.

    Args:
        directory: The run directory.
        is_temporary: The directory is about to be deleted. The run stays readable.

    Raises:
        InputError: A file is damaged, or was written by a newer release.
    """

    def __init__(self, directory: Path, *, is_temporary: bool = False) -> None:
        settings = read_settings(directory)
        self._file = ResultFile(directory / EXPLANATIONS_FILENAME)
        self._lines = list(self._file.listed_lines.values())
        super().__init__(StoredExplanations(self._file, self._lines), settings)
        self.directory = None if is_temporary else directory
        self._prediction_file = ResultFile(directory / PREDICTIONS_FILENAME) if self.settings.get("only") else None
        failures = self._file.read_failures()
        if self._prediction_file is not None:
            # A correct row that failed in an earlier call without `only` no longer needs an explanation.
            error_rows = self._prediction_file.find_error_rows(failures)
            failures = {row: failures[row] for row in error_rows} | self._prediction_file.read_failures()
        self.failures = sorted(failures.values())

    @cached_property
    @override
    def unexplained(self) -> list[PredictionRecord]:
        if self._prediction_file is None:
            return []
        return [
            self._prediction_file.read_record(line, PredictionRecord)
            for row, line in self._prediction_file.listed_lines.items()
            if row not in self._file.listed_lines
        ]

    @override
    def iter_predictions(self) -> Iterator[PredictionRecord]:
        files = [file for file in (self._prediction_file, self._file) if file is not None]
        file_by_row = {row: file for file in files for row in file.listed_lines}
        for row, file in sorted(file_by_row.items()):
            yield file.read_record(file.listed_lines[row], PredictionRecord)

    @override
    def iter_records[Record: PredictionRecord](self, record_type: type[Record]) -> Iterator[Record]:
        return (self._file.read_record(line, record_type) for line in self._lines)

    def iter_metric_values(self) -> Iterator[dict[str, Any]]:
        """Yield each explanation's stored metric values, in which None stands for NaN."""
        return (self._file.read_entry(line).get("metrics", {}) for line in self._lines)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an in-memory `Run`, since an open file cannot be pickled."""
        names = ("failures", "directory", "predictions", "unexplained")
        return Run, (list(self), self.settings), {name: getattr(self, name) for name in names}


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the settings in the header of the run in `directory`, or raise `InputError` if it is damaged."""
    settings = read_json(directory / HEADER_FILENAME, FORMAT, VERSION).get("settings")
    if not isinstance(settings, dict) or "method" not in settings:
        raise InputError(f"{directory / HEADER_FILENAME} is damaged: it has no `settings` with a `method`.")
    return settings


def find_run_directories(parent: Path) -> list[Path]:
    """Return the subdirectories of `parent` that hold a run, as a call with several methods writes them."""
    return sorted(path.parent for path in parent.glob(f"*/{HEADER_FILENAME}"))


def read(folder: PathArgument) -> Run:
    """Open the explanations that `explain_many` saved.

    Args:
        folder: The run directory, which was passed as `out`.

    Returns:
        A lazy sequence of explanations in input order, with `failures`, `predictions` and `settings`.

    Raises:
        InputError: `folder` is not a run directory, is damaged, or was written by a newer release.
    """
    directory = Path(folder).expanduser()
    if not (directory / HEADER_FILENAME).exists():
        names = ", ".join(path.name for path in find_run_directories(directory))
        hint = f" It has a subdirectory for each method: {names}. Read one of those." if names else ""
        raise InputError(f"{directory} is not a run directory: it has no {HEADER_FILENAME}.{hint}")
    return StoredRun(directory)
