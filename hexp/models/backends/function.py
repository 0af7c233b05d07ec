"""The back end for a function from a list of texts to their scores, in any of the usual result types."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, override

import numpy as np

from hexp.errors import InputError
from hexp.models.backends.base import Backend, is_out_of_memory
from hexp.progress import ProgressCallback, ignore_progress
from hexp.text import Text, get_segments, join_segments

type ScoreFunction = Callable[[list[Text]], Any]
"""Returns an array, a tensor, a DataFrame, or for each text a dict or a list of label and score records."""
type NamedScores = dict[str, Any]
"""One text's scores, by class name."""

_RANGE_TOLERANCE = 1e-3
_SUM_TOLERANCE = 0.02
_MIN_HARD_ROW_COUNT = 3
"""This many rows of only 0 and 1, with no other value before them, mean that a function returns hard labels."""
_NEUTRAL_TEXTS = ("the", "It was a day.", "so-so")
"""A function whose probabilities are only saturated or rounded is unlikely to return 0 and 1 for all of these."""
_MIN_REMAINING_MASS = 1e-9
"""Rounded top-k probabilities may sum to 1, which would leave an omitted label a log-probability of minus infinity."""
_RECORD_KEYS = (("label", "score"), ("token", "logprob"))


class HardLabelsError(InputError):
    """A function returns classes instead of scores."""


def parse_named_scores(result: Any) -> list[NamedScores] | None:
    """Return each text's scores by class name, or None if `result` does not name its classes."""
    if hasattr(result, "columns") and any(isinstance(name, str) for name in result.columns):
        result = result.to_dict("records") if hasattr(result, "iloc") else result.to_dicts()
    if not isinstance(result, list | tuple) or not result:
        return None
    if isinstance(result[0], Mapping) and not isinstance(result[0].get("label"), str):
        return [{str(name): score for name, score in row.items()} for row in result]
    rows = [[row] if isinstance(row, Mapping) else row for row in result]
    if isinstance(rows[0], list | tuple) and rows[0] and isinstance(rows[0][0], Mapping):
        name_key, score_key = next((keys for keys in _RECORD_KEYS if keys[0] in rows[0][0]), _RECORD_KEYS[0])
        return [{str(record.get(name_key)): record.get(score_key) for record in row} for row in rows]
    return None


def _split_into_words(names: Iterable[str]) -> set[str]:
    """Return the lower-case words in names such as ``p_good``, except those that any column may have."""
    return {word for name in names for word in re.findall(r"[^\W_]{2,}", name.casefold())} - {"label", "class"}


def _is_blank(text: Text) -> bool:
    return not all(map(str.strip, get_segments(text)))


class FunctionBackend(Backend[Text]):
    """Calls a function, and converts its result to an array with a column for each label.

    Args:
        function: The user's function.
        name: The function's name, for messages.
        labels: The class names, in column order.
        output: The output type, which decides the valid range of the scores.

    Attributes:
        returns_scores: Whether the function is known to return scores, and not hard labels.
    """

    def __init__(self, function: ScoreFunction, name: str, labels: Sequence[str], output: str) -> None:
        self.function = function
        self.name = name
        self.labels = list(labels)
        self.output = output
        self.returns_scores = output == "regression"

    def call_function(self, texts: list[Text]) -> Any:
        """Return the function's raw result for one batch."""
        return self.function(texts)

    @override
    def run(self, rows: Sequence[Text], advance: ProgressCallback = ignore_progress) -> np.ndarray:
        outputs = super().run(rows, advance)
        try:
            self.check_not_hard_labels(outputs)
        except HardLabelsError:
            segment_count = len(get_segments(rows[0]))
            neutral_texts = [join_segments([text] * segment_count) for text in _NEUTRAL_TEXTS]
            with suppress(Exception):  # If the function rejects these texts, the first error stands.
                self.check_not_hard_labels(super().run(neutral_texts))
            if not self.returns_scores:
                raise
        return outputs

    def check_not_hard_labels(self, outputs: np.ndarray) -> None:
        """Raise `HardLabelsError` if the function has so far returned only 0 and 1. A probability may saturate."""
        self.returns_scores |= not np.isin(outputs, (0, 1)).all()
        if not self.returns_scores and len(outputs) >= _MIN_HARD_ROW_COUNT:
            raise self._create_hard_labels_error()

    def _create_hard_labels_error(self) -> HardLabelsError:
        return HardLabelsError(
            f"{self.name} returned hard labels or other values that are not scores. They rarely change when a word is "
            "removed, so they cannot be explained. Return a probability or margin for each class: with scikit-learn, "
            "pass predict_proba, not predict. To explain values of only 0 and 1 anyway, pass output='regression'."
        )

    @override
    def run_batch(self, rows: Sequence[Text]) -> np.ndarray:
        try:
            result = self.call_function(list(rows))
        except Exception as error:
            if not is_out_of_memory(error) and self._fails_only_on_blank_text(rows):
                raise InputError(
                    f"{self.name} cannot take the empty text, which remains when every word is removed: {error!r}. "
                    "Pass replacement='...' to substitute a word for each removed word."
                ) from error
            raise
        return self._validate_range(self._to_array(result, len(rows)))

    def _fails_only_on_blank_text(self, rows: Sequence[Text]) -> bool:
        """Distinguish the rejection of an empty text from an outage: a control text succeeds, then it fails again."""
        blank_text = next(filter(_is_blank, rows), None)
        if blank_text is None:
            return False
        filled_text = join_segments([segment.strip() or "text" for segment in get_segments(blank_text)])
        control_text = next((row for row in rows if not _is_blank(row)), filled_text)
        return not self._raises_on(control_text) and self._raises_on(blank_text)

    def _raises_on(self, text: Text) -> bool:
        self.charge_calls(1)
        try:
            self.function([text])
        except Exception:
            return True
        return False

    def _to_array(self, result: Any, text_count: int) -> np.ndarray:
        """Convert the function's result to shape (texts, labels)."""
        if hasattr(result, "detach"):
            result = result.detach().cpu().double()
        try:
            named_scores = parse_named_scores(result)
            if named_scores and not self._is_positional_table(result, named_scores[0]):
                result = list(map(self._order_named_scores, named_scores))
            scores = np.asarray(result).astype(np.float64)
        except InputError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            raise self._create_hard_labels_error() from error
        if self.output == "multi-label" and scores.shape[2:] == (2,):
            # Each label has a negative and a positive column. scikit-learn returns a list with an array for each label.
            is_label_major = isinstance(result, list) and isinstance(result[0], np.ndarray)
            scores = scores[:, :, 1].T if is_label_major else scores[:, :, 1]
        if scores.shape in ((text_count,), (text_count, 1)):
            scores = self._expand_column(scores.reshape(text_count, 1), np.asarray(result).dtype)
        if scores.shape != (text_count, len(self.labels)):
            raise InputError(
                f"{self.name} returned the wrong number of rows or columns: shape {scores.shape}. It must return a row "
                f"for each text and a score for each class, here {(text_count, len(self.labels))}."
            )
        return scores

    def _is_positional_table(self, result: Any, first_row: NamedScores) -> bool:
        """Return whether `result` is a DataFrame whose column names have nothing in common with the labels."""
        if not hasattr(result, "columns") or any(self._find_label_index(name) is not None for name in first_row):
            return False
        return not _split_into_words(first_row) & _split_into_words(self.labels)

    def _expand_column(self, column: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """With two labels, a single column is the second label's, as in scikit-learn."""
        has_class_ids = dtype.kind in "biuUS" and (self.output == "regression" or not np.isin(column, (0, 1)).all())
        if len(self.labels) > 1 and has_class_ids:
            raise self._create_hard_labels_error()
        if len(self.labels) != 2 or self.output == "multi-label":
            return column
        return np.hstack([-column if self.output == "regression" else 1 - column, column])

    def _find_label_index(self, name: str) -> int | None:
        if name in self.labels:
            return self.labels.index(name)
        folded_name = name.strip().casefold()
        return next((index for index, label in enumerate(self.labels) if label.casefold() == folded_name), None)

    def _order_named_scores(self, named_scores: NamedScores) -> list[float]:
        """Return one text's scores in column order. A single-label row may hold top-k or log-probabilities."""
        values = {name: float(score) for name, score in named_scores.items() if self._is_score(name, score)}
        are_logarithms = self.output == "single-label" and _are_log_probabilities(list(values.values()))
        if are_logarithms:
            values = {name: math.exp(value) for name, value in values.items()}
        scores: dict[int, float] = {}
        for name, value in values.items():
            if (index := self._find_label_index(name)) is not None:
                scores[index] = scores.get(index, 0) + value  # A language model has several spellings of a label.
        missing_labels = [label for index, label in enumerate(self.labels) if index not in scores]
        if missing_labels and not self._is_top_k(values, missing_labels, are_logarithms):
            raise InputError(
                f"{self.name} returned scores for {list(named_scores)}, and its labels are {self.labels}. It must "
                "return each class's score under those names (for a pipeline, top_k=None)."
            )
        if not missing_labels and not are_logarithms:
            return [scores[index] for index in range(len(self.labels))]
        # An omitted label has at most the probability of the last one returned, and shares the remaining mass.
        remaining_mass = max(1 - sum(values.values()), _MIN_REMAINING_MASS)
        bound = min(*values.values(), remaining_mass / max(1, len(missing_labels)))
        row = [scores.get(index, bound) for index in range(len(self.labels))]
        return [probability / sum(row) for probability in row]

    def _is_score(self, name: str, value: object) -> bool:
        """Return False for a field beside the scores, such as a request id."""
        return isinstance(value, float) or self._find_label_index(name) is not None

    def _is_top_k(
        self, probabilities: Mapping[str, float], missing_labels: Sequence[str], are_logarithms: bool
    ) -> bool:
        """Return whether labels are missing because they are improbable, and not because their names differ."""
        other_names = [name for name in probabilities if self._find_label_index(name) is None]
        if self.output != "single-label" or len(other_names) == len(probabilities):
            return False
        if not are_logarithms:
            is_valid = min(probabilities.values()) >= 0 and sum(probabilities.values()) <= 1 + _SUM_TOLERANCE
            return is_valid and not other_names and len(probabilities) > 1
        # A label of several tokens is returned as its first token.
        prefixes = tuple(name.strip().casefold() for name in other_names if len(name.strip()) > 1)
        return not any(label.casefold().startswith(prefixes) for label in missing_labels)

    def _validate_range(self, scores: np.ndarray) -> np.ndarray:
        if self.output == "regression":
            return scores
        if ((scores < -_RANGE_TOLERANCE) | (scores > 1 + _RANGE_TOLERANCE)).any():
            raise InputError(
                f"{self.name} returned numbers outside 0 to 1. Apply a softmax to logits, or load it with "
                "output='regression' to explain margins or other raw values."
            )
        if self.output == "single-label" and (abs(scores.sum(axis=1) - 1) > _SUM_TOLERANCE).any():
            advice = "Return every class's, or load it with output='multi-label' if the labels are independent"
            if scores.shape[1] == 1:
                advice = f"Name both classes, with the column's own second: labels=['other', {self.labels[0]!r}]"
            raise InputError(f"{self.name} returned probabilities that do not sum to 1. {advice}.")
        return scores.clip(0, 1)


def _are_log_probabilities(values: Sequence[float]) -> bool:
    return bool(values) and max(values) <= 0 and sum(map(math.exp, values)) <= 1 + _SUM_TOLERANCE
