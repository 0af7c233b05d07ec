"""The masks that HE-fast has evaluated, and their values on the scale that it explains."""

import math
from collections.abc import Sequence

import numpy as np

from hexp.reasons import Positions
from hexp.scoring import Scorer, compute_class_margins, compute_log_ratios, pack_masks

FULL_ROW = 0
EMPTY_ROW = 1
"""The rows of the first two masks, which keep every word and no word."""
_MIN_REMOVAL_FRACTION = 0.3
"""Removals of up to this fraction of the words are always searched, for `Explanation.select`."""


class MaskEvaluations:
    """A table with a row for each distinct mask, in the order of evaluation.

    Attributes:
        masks: Whether each word is kept, of shape (rows, words).
        outputs: The model's outputs, of shape (rows, classes).
        versus: The index of the class that the target is contrasted with, or None for all other classes.
    """

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.versus: int | None = None
        self.masks = np.empty((0, scorer.word_count), dtype=bool)
        self.outputs = np.empty((0, len(scorer.model.labels)))
        self._row_by_mask: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self.masks)

    @property
    def scale(self) -> str:
        """The scale of v, which depends only on the model: ``log-odds``, or ``output`` for raw scores."""
        return "output" if self.scorer.model.output == "regression" else "log-odds"

    @property
    def kept_counts(self) -> np.ndarray:
        """The number of kept words, of shape (rows,)."""
        return self.masks.sum(axis=1)

    def is_new(self, kept: np.ndarray) -> np.ndarray:
        """Return whether each mask of `kept`, of shape (masks, words), is neither evaluated nor a repetition."""
        first_indices: dict[bytes, int] = {}
        return np.array(
            [
                key not in self._row_by_mask and first_indices.setdefault(key, index) == index
                for index, key in enumerate(pack_masks(kept))
            ],
            dtype=bool,
        )

    def select_new(self, kept: np.ndarray) -> np.ndarray:
        """Return the distinct masks of `kept` that have not been evaluated."""
        return kept[self.is_new(kept)]

    def evaluate(self, kept: np.ndarray) -> np.ndarray:
        """Evaluate the new masks of `kept` in one request, and return every mask's row."""
        new_masks = self.select_new(kept)
        if len(new_masks):
            self.outputs = np.vstack([self.outputs, self.scorer.compute_outputs(new_masks)])
            self._row_by_mask.update((key, row) for row, key in enumerate(pack_masks(new_masks), start=len(self)))
            self.masks = np.vstack([self.masks, new_masks])
        return np.array([self._row_by_mask[key] for key in pack_masks(kept)], dtype=int)

    def evaluate_removals(self, groups: Sequence[Positions]) -> np.ndarray:
        """Evaluate the text without each group of words, and return the rows."""
        return self.evaluate(~self.scorer.build_membership_matrix(groups))

    def compute_values(
        self, scale: str | None = None, outputs: np.ndarray | None = None, target: int | None = None
    ) -> np.ndarray:
        """Return v for every row, or for other `outputs`. The scale and the target default to the scorer's."""
        outputs = self.outputs if outputs is None else outputs
        target = self.scorer.target if target is None else target
        is_raw = (scale or self.scale) == "output"
        target_outputs = outputs[:, target]
        if self.versus is not None:
            other_outputs = outputs[:, self.versus]
        elif is_raw:
            return target_outputs
        elif self.scorer.model.output == "single-label":  # The sum is accurate even where 1 - p rounds to 0.
            other_outputs = np.delete(outputs, target, axis=1).sum(axis=1)
        else:
            other_outputs = 1 - target_outputs
        return target_outputs - other_outputs if is_raw else compute_log_ratios(target_outputs, other_outputs)

    @property
    def _flip_class(self) -> int | None:
        """The class that a flip must reach, or None if any change of the prediction is a flip."""
        if self.versus is None or self.scorer.model.output == "multi-label":
            return None
        return self.scorer.target if self.versus == self.scorer.predicted else self.versus

    def compute_margins(self) -> np.ndarray:
        """Return the margin of the unmasked text's prediction in every row. The model must have classes.

        For a multi-label model, the prediction is whether the target applies.
        """
        scorer = self.scorer
        if scorer.model.output == "multi-label":
            margins = compute_class_margins(self.outputs, scorer.target, multi_label=True, log=True)
            return margins if scorer.predicted_classes[scorer.target] else -margins
        return compute_class_margins(self.outputs, scorer.predicted, log=self.scale == "log-odds")

    def compute_flip_distances(self) -> np.ndarray:
        """Return how far each row is from a flip. It is negative past the flip, unless the model has a threshold."""
        if self._flip_class is None:
            return self.compute_margins()
        return -compute_class_margins(self.outputs, self._flip_class, log=self.scale == "log-odds")

    @property
    def has_classes(self) -> bool:
        """Whether the model makes a prediction that can flip."""
        return len(self.scorer.model.labels) > 1 or self.scorer.model.output == "multi-label"

    @property
    def flip_size(self) -> int | None:
        """The number of words in the smallest evaluated removal that is past the flip, if there is one."""
        if not self.has_classes:
            return None
        distances = self.compute_flip_distances()
        is_past_flip = distances < min(0, distances[FULL_ROW])
        return int(self.scorer.word_count - self.kept_counts[is_past_flip].max()) if is_past_flip.any() else None

    @property
    def max_removal_size(self) -> int:
        """The number of words in the largest removal that is still worth searching for."""
        word_count = self.scorer.word_count
        flip_size = self.flip_size
        max_size = word_count // 2 if flip_size is None else flip_size - 1
        return max(math.ceil(_MIN_REMOVAL_FRACTION * word_count), max_size)

    def compute_flip_sign(self) -> int:
        """Return -1 if a flip needs a higher v, as when the target is not the predicted class, and otherwise 1."""
        if not self.has_classes:
            return 1
        distances = self.compute_flip_distances()
        values = self.compute_values()
        return -1 if np.dot(distances - distances.mean(), values - values.mean()) < 0 else 1

    def list_search_signs(self) -> list[int]:
        """Return the directions in which removals are searched: that of a flip first, and 1, which lowers v."""
        return sorted({1, self.compute_flip_sign()})

    def is_unchanged(self, predictions: np.ndarray) -> bool:
        """Return whether `predictions`, booleans of shape (classes,), agree with those for the unmasked text."""
        scorer = self.scorer
        class_index = scorer.target if scorer.model.output == "multi-label" else scorer.predicted
        return bool(predictions[class_index] == scorer.predicted_classes[class_index])

    def is_flipped(self, predictions: np.ndarray) -> bool:
        """Return whether `predictions` are a flip. With `versus`, it must be to the contrasted class."""
        return not self.is_unchanged(predictions) if self._flip_class is None else bool(predictions[self._flip_class])
