"""Writing a run directory, and deciding which of its saved results still hold when the same call is repeated."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from hexp.errors import InputError, warn_user
from hexp.methods.attribution import Attribution
from hexp.methods.explainer import Explainer
from hexp.methods.registry import MethodSpec
from hexp.migrations import migrate_run_settings
from hexp.models.classifier import Classifier
from hexp.models.identity import check_same_model
from hexp.runs.algorithm_identity import check_same_algorithm, hash_algorithm_state
from hexp.runs.gold import GoldLabel
from hexp.runs.job import Step, Task, TaskResult
from hexp.runs.run_directory import (
    EXPLANATIONS_FILENAME,
    FORMAT,
    HEADER_FILENAME,
    PREDICTIONS_FILENAME,
    VERSION,
    Line,
    ResultFile,
    StoredExplanations,
    read_settings,
)
from hexp.scoring import Scorer
from hexp.storage import (
    append_json_line,
    check_settings_unchanged,
    compute_hash,
    encode_json_line,
    truncate_partial_line,
    write_atomically,
    write_json,
)

_UNCOMPARED_SETTINGS = ("model", "revision", "count", "only", "state")
"""Settings that a rerun may change. The model and a custom algorithm (`state`) have their own identity checks."""


def _explain_with_zeros(scorer: Scorer, rng: np.random.Generator) -> Attribution:
    return Attribution(np.zeros(scorer.word_count))


_UNLIMITED_WORDS = 10**6
_PREDICTION_METHOD = MethodSpec(
    "prediction", _explain_with_zeros, estimate=lambda word_count, **options: 1, max_words=_UNLIMITED_WORDS
)


def create_prediction_step(model: Classifier, explainer: Explainer) -> Step:
    """Create the step that predicts a text in one call. Its explanation has `explainer`'s words, each scored 0."""
    return Step(Explainer.create(model, _PREDICTION_METHOD, unit=explainer.unit))


class ResultWriter:
    """One file of a run directory. Saved results are matched to rows by text, so rows may be edited, added or moved.

    A row is an index into the input. A saved explanation is listed if it has a row. One whose row is null is hidden
    from readers, and is kept for a later call.

    Args:
        path: The file.
        step: The step whose results it holds.
        tasks: Every input row.
        only_errors: List a saved explanation only for rows whose gold label differs from its prediction.

    Attributes:
        finished_rows: The rows that have a result.
        saved_errors: By row, the error with which the same input failed in an earlier call.
        matched_explanations: The saved explanation of each text that the input still has.
        file: The file as it was before this call.
    """

    def __init__(self, path: Path, step: Step, tasks: Sequence[Task], *, only_errors: bool = False) -> None:
        self.step = step
        self.file = ResultFile(path)
        self.finished_rows: set[int] = set()
        self.saved_errors: dict[int, str] = {}
        self.matched_explanations = StoredExplanations(self.file, [])
        self._tasks = tasks
        self._tasks_by_line: dict[Line, list[Task]] = {}  # The rows that each saved explanation is listed for.
        self._failure_lines: list[Line] = []
        self._removed_text_count = 0
        self._needs_rewrite = False
        if self.file.lines:
            self._match_saved_explanations(only_errors)
            self._match_saved_failures()

    @property
    def has_saved_results(self) -> bool:
        """Whether the file had any explanation before this call."""
        return bool(self._tasks_by_line)

    def update_rows(self) -> None:
        """Rewrite the file if its rows differ from the input's. A text that has left the input stays, with no row."""
        path = self.file.path
        if self._needs_rewrite:
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(map(encode_json_line, self._iter_updated_entries()))
        else:
            truncate_partial_line(path)
        if self._removed_text_count and path.name == EXPLANATIONS_FILENAME:
            warn_user(
                f"{self._removed_text_count} saved texts are no longer in the input. Their explanations stay in "
                f"{path}, unlisted, and are listed again if the texts return."
            )

    def append_result(self, result: TaskResult) -> None:
        """Append `result`: an explanation with its metrics, or a failure that is not already saved."""
        if result.explanation is not None:
            metrics = {name: None if _is_nan(value) else value for name, value in result.values.items()}
            entry = {"row": result.row, "explanation": result.explanation.to_dict(), "metrics": metrics}
            append_json_line(self.file.path, entry)
        elif result.error != self.saved_errors.get(result.row):
            input_hash = _hash_input(self._tasks[result.row])
            entry = {"row": result.row, "id": result.id, "error": result.error, "input": input_hash}
            append_json_line(self.file.path, entry)

    def _compute_key(self, text: object, offsets: object, gold: str | None) -> str:
        """Hash what determines a row's explanation, given the run's settings."""
        return compute_hash([text, offsets, gold if self.step.explainer.needs_gold else None])

    def _group_tasks_by_key(self) -> dict[str, list[Task]]:
        tasks_by_key = defaultdict(list)
        for task in self._tasks:
            with suppress(Exception):  # The job reports an invalid row as a failure.
                if task.error is None:
                    document = self.step.explainer.split(task.text)
                    gold = _get_gold_fields(task.gold)["gold"]
                    tasks_by_key[self._compute_key(document.text, document.offsets, gold)].append(task)
        return tasks_by_key

    def _match_saved_explanations(self, only_errors: bool) -> None:
        """Give each saved explanation the input rows that have its key. Of lines with one key, the first is used."""
        tasks_by_key = self._group_tasks_by_key()
        # Each is a set of (key, row, id, gold, gold_labels): what the file lists, and what it must list.
        saved_listings = set()
        current_listings: set[tuple[object, ...]] = set()
        matched_keys = set()
        for line in self.file.lines:
            if line.is_failure:
                continue
            explanation = self.file.read_explanation(line)
            key = self._compute_key(explanation.text, explanation.offsets, explanation.gold)
            if line.row is not None:
                saved_listings.add((key, line.row, explanation.id, explanation.gold, explanation.gold_labels))
            if key in matched_keys:
                continue
            matched_keys.add(key)
            tasks = tasks_by_key.get(key, [])
            if tasks:
                self.matched_explanations.lines.append(line)
            elif line.row is not None:
                self._removed_text_count += 1
            if only_errors:
                tasks = [task for task in tasks if copy.replace(explanation, **_get_gold_fields(task.gold)).is_error]
            self._tasks_by_line[line] = tasks
            self.finished_rows.update(task.row for task in tasks)
            current_listings.update((key, task.row, task.id, *_get_gold_fields(task.gold).values()) for task in tasks)
        self._needs_rewrite |= saved_listings != current_listings

    def _match_saved_failures(self) -> None:
        """Keep the failures whose input row is unchanged."""
        for line in self.file.lines:
            if line.is_failure:
                entry = self.file.read_entry(line)
                row = entry["row"]
                if row in range(len(self._tasks)) and entry.get("input") == _hash_input(self._tasks[row]):
                    self._failure_lines.append(line)
                    self.saved_errors[row] = entry["error"]
                else:
                    self._needs_rewrite = True

    def _iter_updated_entries(self) -> Iterator[dict[str, Any]]:
        for line, tasks in self._tasks_by_line.items():
            entry = self.file.read_entry(line)
            for task in tasks:
                explanation = {**entry["explanation"], "id": task.id, **_get_gold_fields(task.gold)}
                yield {**entry, "row": task.row, "explanation": explanation}
            if not tasks:
                yield {**entry, "row": None}
        for line in self._failure_lines:
            if line.row not in self.finished_rows:
                yield self.file.read_entry(line)


class RunWriter:
    """One step's run directory. Creating it changes no file, and the caller holds the directory's write lock.

    Args:
        directory: The run directory.
        model: The classifier.
        step: The method and metrics.
        tasks: Every input row.
        only: ``errors`` or None, as for `hexp.explain_many`.
        limits_calls: Whether the calls that check the model count against ``total_calls``.

    Attributes:
        explanations: The writer of the step's results.
        predictions: The writer of every row's prediction, which only ``only="errors"`` fills.

    Raises:
        InputError: The directory has results of other settings, another model or algorithm, or none of these texts.
            Or it has a file with the name of one of a run's, which no run wrote.
    """

    def __init__(
        self,
        directory: Path,
        model: Classifier,
        step: Step,
        tasks: Sequence[Task],
        only: str | None,
        *,
        limits_calls: bool,
    ) -> None:
        _check_no_other_files(directory)
        self._directory = directory
        self._settings = _build_settings(model, step) | {"count": len(tasks), "only": only}
        self.explanations = ResultWriter(directory / EXPLANATIONS_FILENAME, step, tasks, only_errors=only is not None)
        prediction_step = create_prediction_step(model, step.explainer)
        self.predictions = ResultWriter(directory / PREDICTIONS_FILENAME, prediction_step, tasks)
        if self.explanations.has_saved_results or self.predictions.has_saved_results:
            self._check_resumable(model, limits_calls)

    def start_writing(self) -> None:
        """Write the header, and give the saved results the input's rows."""
        write_json(
            self._directory / HEADER_FILENAME, {"format": FORMAT, "version": VERSION, "settings": self._settings}
        )
        self.explanations.update_rows()
        self.predictions.update_rows()

    def find_error_rows(self) -> set[int]:
        """Return the rows whose saved prediction differs from their gold label."""
        file = ResultFile(self.predictions.file.path)
        return file.find_error_rows(file.listed_lines)

    def _check_resumable(self, model: Classifier, limits_calls: bool) -> None:
        context = f"Cannot resume {self._directory}"
        advice = "Pass a different `out`."
        saved = migrate_run_settings(read_settings(self._directory))
        current = self._settings
        if saved["method"] == current["method"] and saved["method_version"] != current["method_version"]:
            raise InputError(
                f"{context}: it was made by version {saved['method_version']} of {current['method']}, whose algorithm "
                f"has changed in version {current['method_version']}. hexp.read still opens it. {advice}"
            )
        uncompared = dict.fromkeys(_UNCOMPARED_SETTINGS)
        check_settings_unchanged(self._directory, saved | uncompared, current | uncompared)

        explanations = self.explanations.matched_explanations
        predictions = self.predictions.matched_explanations
        if not explanations and not predictions:
            raise InputError(f"{context}: none of its saved texts is among `texts`. {advice}")
        check_same_model(
            model, chain(explanations, predictions), context=context, advice=advice, limits_calls=limits_calls
        )
        explainer = self.explanations.step.explainer
        if explainer.method.algorithm is not None:
            has_same_state = current["state"] is not None and saved.get("state") == current["state"]
            check_same_algorithm(model, explainer, explanations, has_same_state=has_same_state, context=context)


def _check_no_other_files(directory: Path) -> None:
    """Raise `InputError` if writing a run in `directory` would change a file that is not a run's."""
    context = f"Cannot write a run in {directory}"
    advice = "Pass a different `out`."
    if (directory / HEADER_FILENAME).exists():
        try:
            read_settings(directory)
        except InputError as error:
            raise InputError(f"{context}, since that would replace its {HEADER_FILENAME}. {error} {advice}") from None
        return
    for path in (directory / EXPLANATIONS_FILENAME, directory / PREDICTIONS_FILENAME):
        if path.exists() and path.stat().st_size:
            raise InputError(f"{context}: it has {path.name} but no {HEADER_FILENAME}. {advice}")


def _build_settings(model: Classifier, step: Step) -> dict[str, Any]:
    method = step.explainer.method
    settings = {
        "model": model.name,
        "revision": model.revision,
        "classes": model.labels,
        "weights": model.hash_weights(),
        "method": method.name,
        "method_version": method.version,
        **step.explainer.settings,
    }
    if method.algorithm is not None:
        settings["state"] = hash_algorithm_state(method.algorithm)
    if step.metrics:
        settings |= {"metrics": [metric.name for metric in step.metrics], "protocol": step.protocol}
    return settings


def _get_gold_fields(gold: GoldLabel) -> dict[str, Any]:
    """Return the `gold` and `gold_labels` of an explanation."""
    if isinstance(gold, tuple):
        return {"gold": gold[0] if len(gold) == 1 else None, "gold_labels": gold}
    return {"gold": gold, "gold_labels": None}


def _hash_input(task: Task) -> str:
    return compute_hash([repr(task.text), task.id, task.gold, task.error])


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
