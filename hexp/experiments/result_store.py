"""Where results are stored, how rows are added, and the DataFrames that reports read."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

import hexp
from hexp.errors import InputError
from hexp.experiments.datasets import MIN_COMPLETE_FRACTION
from hexp.experiments.result_files import (
    JOURNAL_SUFFIX,
    LEGACY_SUFFIX,
    METHOD_FIELDS,
    TABLE_SUFFIX,
    Record,
    ResultFile,
    get_method_id,
    merge_legacy_files,
    read_result_file,
    write_table,
)
from hexp.experiments.specs import ACCURACY, ERASER_METRICS, ERASER_PERCENTAGES, SettingLabels
from hexp.metrics.evaluation import LEVEL_SUFFIX
from hexp.storage import acquire_write_lock, append_json_line, check_settings_unchanged, truncate_partial_line

LABEL_COLUMNS = list(SettingLabels._fields)
KEY_COLUMNS = ["setting", *LABEL_COLUMNS, *METHOD_FIELDS, "example", "precision"]
PROVENANCE_FIELDS = (
    "source",
    "revision",
    "training_data",
    "training_rows",
    "available_rows",
    "public_rows",
    "training_origin",
    "device",
)

_NON_METRIC_COLUMNS = {*KEY_COLUMNS, "split", "weights", "format_version"}
_METRIC_KEY_BY_COLUMN = {
    f"{metric}_{percentages}": metric for metric in ERASER_METRICS for percentages in ERASER_PERCENTAGES.values()
}
"""ERASER's percentages depend on the data set, but tables compare each metric under one key."""


def runs_folder() -> Path:
    """Return the directory for new results and trained models: ``HEXP_RUNS``, or else ``runs``.

    ``runs`` is in the checkout that contains the working directory, or else in the working directory itself.
    """
    return Path(os.environ.get("HEXP_RUNS") or (find_checkout(Path.cwd()) or Path.cwd()) / "runs")


def get_model_directory() -> Path:
    """Return the directory in which the experiments keep the models that they train."""
    return runs_folder() / "models"


def committed_folder() -> Path:
    """Return ``figures/data`` of the checkout that contains the working directory, or else the package.

    If there is no such checkout, the path is under the working directory and may not exist.
    """
    checkout = find_checkout(Path.cwd()) or find_checkout(Path(hexp.__file__).parent) or Path.cwd()
    return checkout / "figures" / "data"


def find_checkout(directory: Path) -> Path | None:
    """Return the checkout of hexp that contains `directory`, if there is one."""
    for candidate in (directory, *directory.parents):
        if (candidate / "figures" / "data").is_dir() and (candidate / "hexp").is_dir():
            return candidate
    return None


def get_committed_store() -> ResultStore:
    """Return the store of the standard preset's committed results, or raise an `InputError` that says where it is."""
    directory = committed_folder()
    if not directory.is_dir():
        raise InputError(
            "The committed results are not installed with the package: they are in figures/data of hexp's git "
            "repository. Clone it and work in the clone, or pass a copy of that directory to Results.read."
        )
    return ResultStore(directory)


def committed_results() -> Results:
    """Read the standard preset's results from ``figures/data``.

    Raises:
        InputError: If neither the working directory nor the package is in a checkout.
    """
    return Results.read(get_committed_store().directory)


class SettingLockedError(InputError):
    """Another process is writing the setting."""


class ResultStore:
    """A directory with a file for each setting. Processes can write different settings concurrently."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    def get_path(self, setting_key: str) -> Path:
        return self.directory / f"{setting_key}{TABLE_SUFFIX}"

    def list_paths(self) -> list[Path]:
        """List the results in the directory and below it: a path for each setting, and each file of an old version."""
        paths = {path for suffix in (TABLE_SUFFIX, LEGACY_SUFFIX) for path in self.directory.rglob(f"*{suffix}")}
        paths.update(path.with_suffix(TABLE_SUFFIX) for path in self.directory.rglob(f"*{JOURNAL_SUFFIX}"))
        return sorted(paths)

    def read_setting(self, setting_key: str, *, explanations: bool = False) -> ResultFile | None:
        return read_result_file(self.get_path(setting_key), explanations=explanations)

    @contextmanager
    def open_writer(self, setting_key: str, initial_store: ResultStore | None = None) -> Iterator[SettingWriter]:
        """Lock a setting and yield its writer. On exit, even by an exception, its journal is compacted.

        Args:
            setting_key: The setting's `SettingLabels.key`.
            initial_store: Copy the setting's rows from this store, as far as they are missing here.

        Raises:
            SettingLockedError: If another process holds the lock.
        """
        path = self.get_path(setting_key)
        self.directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(acquire_write_lock(path))
            except InputError as error:
                raise SettingLockedError(str(error)) from None
            if initial_store is not None:
                _compact_journal(path)
                saved = self.read_setting(setting_key, explanations=True)
                merged = add_missing_records(saved, initial_store.read_setting(setting_key, explanations=True))
                if merged is not None and merged is not saved:
                    write_table(path, merged)
            stack.callback(_compact_journal, path)
            yield SettingWriter(path)

    def compact(self) -> None:
        """Move the rows that killed processes left in journals into the settings' Parquet files.

        Raises:
            SettingLockedError: If a process is still writing.
        """
        for journal_path in sorted(self.directory.glob(f"*{JOURNAL_SUFFIX}")):
            with self.open_writer(journal_path.stem):
                pass

    def migrate(self) -> None:
        """Write each setting that is stored in version 2 as a file of the current version, so that it can be resumed.

        The old files are not deleted. The new ones supersede them.
        """
        files_by_key: dict[str, list[ResultFile]] = {}
        for path in sorted(self.directory.glob(f"*/*{LEGACY_SUFFIX}")):
            result_file = read_result_file(path)
            if result_file is not None and result_file.header["version"] > 1:
                files_by_key.setdefault(result_file.labels.key, []).append(result_file)
        for key, result_files in files_by_key.items():
            if self.read_setting(key) is None:
                write_table(self.get_path(key), merge_legacy_files(result_files))


def _compact_journal(path: Path) -> None:
    journal_path = path.with_suffix(JOURNAL_SUFFIX)
    if journal_path.exists():
        result_file = read_result_file(path, explanations=True)
        if result_file is not None and result_file.records:
            write_table(path, result_file)
        journal_path.unlink()


def _index_methods(*headers: Mapping[str, Any]) -> dict[tuple[str, int, int], Record]:
    """Return the method entries of `headers` by id. A later header's entry replaces an earlier one's."""
    return {get_method_id(entry): entry for header in headers for entry in header["methods"]}


def add_missing_records(saved: ResultFile | None, source: ResultFile | None) -> ResultFile | None:
    """Return `saved` with the records that only `source` has, or `saved` itself if there are none to add.

    Records of other weights are not added, nor are those of a method that `saved` has with other settings.
    """
    if saved is None or source is None or saved.weights != source.weights:
        return saved or source
    entries = _index_methods(source.header, saved.header)
    conflicts = {
        get_method_id(entry)
        for entry in source.header["methods"]
        if entry["settings"] != entries[get_method_id(entry)]["settings"]
    }
    saved_keys = {(get_method_id(record), record.get("example")) for record in saved.records}
    missing = [
        record
        for record in source.records
        if get_method_id(record) not in conflicts and (get_method_id(record), record.get("example")) not in saved_keys
    ]
    if not missing:
        return saved
    return ResultFile({**saved.header, "methods": list(entries.values())}, [*saved.records, *missing])


def check_same_settings(path: Path, saved_header: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    """Raise an `InputError` if the model's or a method's settings differ from those of the saved rows."""
    saved_by_method = {get_method_id(entry): entry["settings"] for entry in saved_header["methods"]}
    try:
        check_settings_unchanged(path, saved_header["settings"], header["settings"])
        for entry in header["methods"]:
            if get_method_id(entry) in saved_by_method:
                check_settings_unchanged(path, saved_by_method[get_method_id(entry)], entry["settings"])
    except InputError as error:
        raise InputError(f"{error} Or delete the file to redo the setting.") from None


class SettingWriter:
    """Appends records to one setting's journal. Create it with `ResultStore.open_writer`.

    Attributes:
        saved: The setting's results at the time of opening, without explanations. None if it had none.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._journal_path = path.with_suffix(JOURNAL_SUFFIX)
        truncate_partial_line(self._journal_path)
        saved = read_result_file(path)
        self.saved = saved if saved is not None and saved.records else None

    def write_header(self, header: dict[str, Any]) -> None:
        """Declare the model and the methods of the records that follow.

        Raises:
            InputError: If the saved rows come from other weights or settings.
        """
        if self.saved is not None:
            check_same_settings(self.path, self.saved.header, header)
            if self.saved.weights != (header["weights"],):
                raise InputError(
                    f"{self.path} has rows from other weights ({', '.join(self.saved.weights)}) than this model's "
                    f"({header['weights']}), and all of a setting's rows must come from one model. Delete the file "
                    "to redo the setting, or pass a different `out`."
                )
            entries = _index_methods(self.saved.header, header)
            header = {**header, "methods": list(entries.values())}
        append_json_line(self._journal_path, header)

    def append(self, record: Record) -> None:
        append_json_line(self._journal_path, record)


class Results:
    """Stored results as DataFrames.

    Args:
        paths: Result files of any version. Paths that do not exist are ignored.

    Attributes:
        rows: A row for each text, method, seed and training run, with a column for each metric.
        correct: A row for each model. Its ``correct`` is a boolean array with an element for each test text, and its
            ``history`` lists the epochs of its training.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(dict.fromkeys(paths))
        result_files = map(read_result_file, self.paths)
        self._files = [file for file in result_files if file is not None and file.records]
        rows = []
        accuracy_rows = []
        for file in self._files:
            labels = {"setting": file.labels.key, **file.labels._asdict(), "format_version": file.header["version"]}
            for record in file.records:
                if record["method"] == ACCURACY:
                    accuracy = json.loads(record[ACCURACY])
                    accuracy["correct"] = np.array(list(accuracy["correct"])) == "1"
                    accuracy_rows.append({**labels, "weights": record["weights"], **accuracy})
                else:
                    record.pop("explanation", None)
                    rows.append(labels | record)
        shared_columns = ["setting", *LABEL_COLUMNS, "format_version", "weights"]
        row_columns = [*shared_columns, *METHOD_FIELDS, "example", "split", "precision"]
        self.rows = pd.DataFrame(rows, columns=None if rows else row_columns)
        self.correct = pd.DataFrame(accuracy_rows, columns=None if accuracy_rows else [*shared_columns, "correct"])

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Self:
        """Read every result file in `folder` and below it.

        Raises:
            InputError: If there is none, or one cannot be read.
        """
        paths = ResultStore(folder).list_paths()
        if not paths:
            raise InputError(f"{folder} holds no results. Compute some with `hexp reproduce`.")
        return cls(paths)

    def __repr__(self) -> str:
        return f"<Results: {len(self.rows):,} rows, and the accuracy of {len(self.correct)} models>"

    @property
    def preset(self) -> str:
        """The name of the preset, or of several joined by ``and``."""
        return " and ".join(sorted({file.labels.preset for file in self._files})) or "no"

    @cached_property
    def settings(self) -> pd.DataFrame:
        """A row for each setting, with its keys and the provenance of its model."""
        files_by_labels: dict[SettingLabels, list[ResultFile]] = {}
        for file in self._files:
            files_by_labels.setdefault(file.labels, []).append(file)
        columns = ["setting", *LABEL_COLUMNS, "format_version", "weights", "recipe", *PROVENANCE_FIELDS]
        columns += ["versions", "has_explanations", "regenerable"]
        rows = [_describe_setting(files) for files in files_by_labels.values()]
        # With the type `object`, a missing field stays None and a count stays an integer.
        return pd.DataFrame(rows, columns=columns, dtype=object).astype({"run": int, "format_version": int})

    def get_values(
        self, experiments: Collection[str] | None = None, metrics: Collection[str] | None = None
    ) -> pd.DataFrame:
        """Return the long DataFrame from which every report is computed.

        Rows of an earlier version of a method, or of a setting that was redone in a later format, are omitted.

        Args:
            experiments: The experiment keys to include. By default all.
            metrics: The metric keys to include. By default all.

        Returns:
            A row for each value, with the columns `KEY_COLUMNS`, ``metric`` and ``value``. For the metric
            ``accuracy``, the value is 0 or 1, and ``example`` is the sample's hash and the text's index in it.
        """
        rows = self._select_current(self._latest_method_rows, experiments)
        frames = []
        for column in rows.columns.drop(list(_NON_METRIC_COLUMNS)):
            metric = _METRIC_KEY_BY_COLUMN.get(column, column)
            if (metrics is None or metric in metrics) and not column.endswith(LEVEL_SUFFIX):
                frames.append(_extract_metric(rows, column, metric))
        if metrics is None or ACCURACY in metrics:
            frames += map(_expand_accuracy, self._select_current(self.correct, experiments).to_dict("records"))
        return _concatenate(frames, [*KEY_COLUMNS, "metric", "value"])

    def get_level_values(self, experiments: Collection[str] | None = None) -> pd.DataFrame:
        """Return the value of each HE-LIME layer and each LIME run: the columns of `get_values`, and ``level``."""
        rows = self._select_current(self._latest_method_rows, experiments)
        frames = []
        for column in rows.columns[rows.columns.str.endswith(LEVEL_SUFFIX)]:
            frame = _extract_metric(rows, column, column.removesuffix(LEVEL_SUFFIX)).explode("value")
            frames.append(frame.assign(level=frame.groupby(level=0).cumcount()).dropna(subset="value"))
        return _concatenate(frames, [*KEY_COLUMNS, "metric", "level", "value"])

    @cached_property
    def _latest_method_rows(self) -> pd.DataFrame:
        versions = self.rows.groupby(["preset", "setting", "format_version", "method"])["method_version"]
        return self.rows[self.rows["method_version"] == versions.transform("max")]

    def _select_current(self, rows: pd.DataFrame, experiments: Collection[str] | None) -> pd.DataFrame:
        if experiments is not None:
            rows = rows[rows["experiment"].isin(experiments)]
        version_columns = ["preset", "setting", "format_version"]
        current = pd.MultiIndex.from_frame(self.settings[version_columns])
        return rows[pd.MultiIndex.from_frame(rows[version_columns]).isin(current)]


def _extract_metric(rows: pd.DataFrame, column: str, metric: str) -> pd.DataFrame:
    has_value = rows[column].notna()
    return rows.loc[has_value, KEY_COLUMNS].assign(metric=metric, value=rows.loc[has_value, column])


def _expand_accuracy(model_row: Mapping[Any, Any]) -> pd.DataFrame:
    correct = model_row["correct"]
    labels = {name: model_row[name] for name in ("setting", *LABEL_COLUMNS)}
    constants = {"method": ACCURACY, "seed": 0, "method_version": 1, "precision": "float32", "metric": ACCURACY}
    # The hash of the sample prevents pairing two models' results on different texts.
    examples = [f"{model_row.get('texts')}:{index}" for index in range(len(correct))]
    return pd.DataFrame({**labels, **constants, "example": examples, "value": correct})


def _concatenate(frames: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    frames = [frame[columns].astype({"value": float}) for frame in frames if len(frame)]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns).astype({"value": float})


def _describe_setting(files: list[ResultFile]) -> dict[str, Any]:
    """Describe a setting by those of its files that have the latest format version."""
    version = max(file.header["version"] for file in files)
    merged = merge_legacy_files(file for file in files if file.header["version"] == version)
    provenance = merged.header["provenance"]
    methods = merged.header["methods"]
    return {
        "setting": merged.labels.key,
        **merged.labels._asdict(),
        "format_version": version,
        "weights": merged.weights,
        "recipe": merged.header["settings"]["model"]["options"],
        **{name: provenance.get(name) for name in PROVENANCE_FIELDS},
        "versions": methods[-1]["versions"],
        "has_explanations": any(entry.get("has_explanations") for entry in methods),
        "regenerable": _classify_regenerability(provenance),
    }


def _classify_regenerability(provenance: Mapping[str, Any]) -> str:
    """Say what an outsider needs to regenerate a setting: ``checkpoint``, ``retraining``, ``no`` or ``unknown``."""
    if not provenance:
        return "unknown"
    if not provenance["has_public_inputs"]:
        return "no"
    if provenance["training_data"] is None:
        return "checkpoint"
    is_complete = provenance["available_rows"] >= MIN_COMPLETE_FRACTION * provenance["public_rows"]
    return "retraining" if is_complete else "no"
