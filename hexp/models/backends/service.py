"""The back end for a function that costs money or may fail: it retries, and never requests an output twice."""

import json
import logging
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, override

import numpy as np
import tenacity

from hexp.errors import InputError
from hexp.migrations import migrate_cache_owner
from hexp.models.backends.base import Backend
from hexp.models.backends.function import FunctionBackend, HardLabelsError, ScoreFunction
from hexp.models.hashing import get_global_strings, hash_bound_arguments, hash_estimator
from hexp.progress import ProgressCallback, ignore_progress
from hexp.storage import check_settings_unchanged, compute_hash, read_json, write_json
from hexp.text import Text

logger = logging.getLogger(__name__)

FORMAT = "hexp-cache"
VERSION = 2
HEADER_FILENAME = "cache.json"
DATABASE_FILENAME = "answers.sqlite"
BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, max=60)
MAX_RETRY_AFTER_SECONDS = 900
"""A longer ``Retry-After`` means an exhausted quota, so the error is raised at once."""
_LOCK_TIMEOUT_SECONDS = 60
_DECISION_KEY_PREFIX = "predict:"


class ServiceBackend(FunctionBackend):
    """A `FunctionBackend` with retries and a cache of outputs.

    Args:
        function, name, labels, output: As for `FunctionBackend`.
        retries: How many more times a batch is sent after an exception.
        cache_directory: Where outputs are stored. Without one they are kept in memory.
    """

    batch_size = 1
    """A function that sends one request for each text loses a whole batch's outputs when the last request fails."""

    def __init__(
        self,
        function: ScoreFunction,
        name: str,
        labels: Sequence[str],
        output: str,
        *,
        retries: int,
        cache_directory: Path | None,
    ) -> None:
        super().__init__(function, name, labels, output)
        self.retries = retries
        self.cache_directory = cache_directory
        self._header: dict[str, Any] = {}
        self._estimator_hash: str | None = None
        self._global_strings: dict[str, str] | None = None
        self._inherited_rows: list[tuple[str, str]] | None = None

    def claim_cache(self, model_name: str | None) -> None:
        """Record this function as the owner of the cache directory. The function is not called.

        Args:
            model_name: The `name` that was passed to `hexp.load`. It identifies the service instead of the values
                that are bound to the function, such as a model id, a URL or a temperature.

        Raises:
            InputError: The directory belongs to another function, or cannot be written.
        """
        if model_name is None:
            self._global_strings = get_global_strings(self.function)
        if self.cache_directory is None:
            return
        owner = {
            "function": self.name,
            "labels": self.labels,
            "output": self.output,
            "name": self.name if model_name is None else str(model_name),
            "arguments": hash_bound_arguments(self.function),
        }
        self._header = {"format": FORMAT, "version": VERSION, "owner": owner}
        header_path = self.cache_directory / HEADER_FILENAME
        if header_path.exists():
            saved_header = read_json(header_path, FORMAT, VERSION)
            saved_owner = migrate_cache_owner(saved_header.get("owner", {}), owner)
            saved_settings = saved_owner | {"arguments": owner["arguments"]}
            check_settings_unchanged(self.cache_directory, saved_settings, owner, "cache")
            if model_name is None and saved_owner["arguments"] != owner["arguments"]:
                raise InputError(
                    f"The cache {self.cache_directory} belongs to a function {self.name} with other bound arguments, "
                    "literals or global constants. "
                    f"Pass a different `cache` or, if this is the same service, name={self.name!r}."
                )
            if saved_header["version"] == VERSION:
                return
        try:
            write_json(header_path, self._header)
        except OSError as error:
            raise InputError(f"`cache` must be a writable directory, got {self.cache_directory}: {error}") from error

    @cached_property
    def _database(self) -> sqlite3.Connection:
        if self._inherited_rows is None:
            return _open_database(self.cache_directory)
        # This is a copy, perhaps on a worker that does not share the caller's disk.
        try:
            if self.cache_directory is not None and not (self.cache_directory / HEADER_FILENAME).exists():
                write_json(self.cache_directory / HEADER_FILENAME, self._header)
            database = _open_database(self.cache_directory)
        except (OSError, InputError) as error:
            logger.warning("Keeping outputs in memory, since %s is not writable: %s", self.cache_directory, error)
            database = _open_database(None)
        with database:
            database.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?)", self._inherited_rows)
        self._inherited_rows = None
        return database

    def __getstate__(self) -> dict[str, Any]:
        """Replace the connection with its rows, so that a worker does not pay for them again."""
        rows = self._database.execute("SELECT text, scores FROM answers").fetchall()
        state = {name: value for name, value in vars(self).items() if name != "_database"}
        return state | {"_inherited_rows": rows}

    def __del__(self) -> None:
        if "_database" in vars(self):
            self._database.close()

    @override
    def inspect_model(self) -> None:
        """Key an estimator's outputs by its fitted state, so that another or a refitted one gets its own.

        Raises:
            InputError: A global string that the function reads has changed, so it may now be another model.
        """
        if self._global_strings and (
            changed := self._global_strings.items() - get_global_strings(self.function).items()
        ):
            raise InputError(
                f"The global {min(changed)[0]} of {self.name} has changed since hexp.load, so its stored outputs may "
                "be another model's. Load it again."
            )
        estimator = getattr(self.function, "__self__", None)
        if hasattr(estimator, "__sklearn_tags__"):
            self._estimator_hash = hash_estimator(estimator)

    def _get_key(self, text: Text) -> str:
        return compute_hash(text if self._estimator_hash is None else {self._estimator_hash: text})

    def _read_record(self, key: str) -> list[float] | None:
        row = self._database.execute("SELECT scores FROM answers WHERE text = ?", [key]).fetchone()
        return None if row is None else json.loads(row[0])

    def _write_records(self, keys: Sequence[str], outputs: np.ndarray) -> None:
        records = [(key, json.dumps(row.tolist())) for key, row in zip(keys, outputs) if np.isfinite(row).all()]
        with self._database:
            self._database.executemany("REPLACE INTO answers VALUES (?, ?)", records)

    def compute_decisions(self, rule: Callable[[Sequence[Text]], np.ndarray], texts: Sequence[Text]) -> np.ndarray:
        """Apply an estimator's `rule`, which returns booleans of shape (texts, labels), at most once to each text."""
        keys = {text: _DECISION_KEY_PREFIX + self._get_key(text) for text in texts}
        missing_texts = [text for text, key in keys.items() if self._read_record(key) is None]
        for batch in batched(missing_texts, self.batch_size):
            self._write_records([keys[text] for text in batch], rule(batch))
        return np.array([self._read_record(keys[text]) for text in texts], dtype=bool)

    def select_cached(self, texts: Sequence[Text]) -> set[Text]:
        """Return those of `texts` whose outputs are cached."""
        self.refresh()
        return {text for text in texts if self._read_record(self._get_key(text)) is not None}

    def request_outputs(self, texts: list[Text]) -> np.ndarray:
        """Return new outputs of shape (texts, labels). The cache is neither read nor written."""
        self.charge_calls(len(texts))
        return super().run_batch(texts)

    @override
    def call_function(self, texts: list[Text]) -> Any:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=_get_wait_seconds,
            before_sleep=lambda _: self.charge_calls(len(texts)),
            reraise=True,
        )
        return retrying(lambda: self.function(list(texts)))

    @override
    def run_batch(self, rows: Sequence[Text]) -> np.ndarray:
        outputs = super().run_batch(rows)
        self._write_records(list(map(self._get_key, rows)), outputs)
        return outputs

    @override
    def run(self, rows: Sequence[Text], advance: ProgressCallback = ignore_progress) -> np.ndarray:
        scores_by_text = {text: self._read_record(self._get_key(text)) for text in rows}
        if missing_texts := [text for text, scores in scores_by_text.items() if scores is None]:
            scores_by_text.update(zip(missing_texts, Backend.run(self, missing_texts, advance)))
        outputs = np.array([scores_by_text[text] for text in rows])
        try:
            self.check_not_hard_labels(outputs)
        except HardLabelsError:
            with self._database:  # The corrected function must not be served these.
                self._database.executemany("DELETE FROM answers WHERE text = ?", zip(map(self._get_key, missing_texts)))
            raise
        return outputs


def _open_database(directory: Path | None) -> sqlite3.Connection:
    path = ":memory:" if directory is None else directory / DATABASE_FILENAME
    try:
        database = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, check_same_thread=False)
        database.execute("CREATE TABLE IF NOT EXISTS answers (text TEXT PRIMARY KEY, scores TEXT)")
    except sqlite3.Error as error:
        raise InputError(f"The cache {path} cannot be used: {error}") from error
    return database


def _parse_retry_after(error: BaseException | None) -> float:
    """Return the seconds in the ``Retry-After`` header of an HTTP client's exception or of its cause, or else 0."""
    if error is None:
        return 0
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", None) or {}
    for name, value in headers.items():
        if name.lower() == "retry-after":
            with suppress(ValueError):
                return float(value)
            with suppress(ValueError):
                return parsedate_to_datetime(value).timestamp() - time.time()
    return _parse_retry_after(error.__cause__)


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, Exception) and _parse_retry_after(error) <= MAX_RETRY_AFTER_SECONDS


def _get_wait_seconds(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(BACKOFF(state), _parse_retry_after(error))
