"""Explanations without their trees, which decode many times faster when a large run is scanned."""

import math
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from hexp.explanation import Explanation, ExplanationMixin
from hexp.reasons import ClassEffects, Reason
from hexp.text import Pair


class PredictionRecord(msgspec.Struct, ExplanationMixin, gc=False, kw_only=True):
    """One row's text, prediction and gold label. The attributes are those of `Explanation`."""

    id: str | int | None
    text: str | Pair
    words: tuple[str, ...]
    offsets: tuple[tuple[int, int], ...]
    boundary: int | None
    predicted: str
    gold: str | None
    output: str
    model: str
    word_scores: tuple[float | None, ...]
    word_effects: tuple[float | None, ...] | None
    predicted_probability: float | None = None
    predicted_labels: tuple[str, ...] | None = None
    gold_labels: tuple[str, ...] | None = None
    class_count: int | None = None
    model_hash: str | None = None
    settings: dict[str, Any] = {}

    @classmethod
    def from_explanation(cls, explanation: Explanation) -> Self:
        """Copy the record's fields from `explanation`."""
        record = cls(**{name: getattr(explanation, name) for name in cls.__struct_fields__})
        if explanation.word_effects is None and explanation.unresolved:  # NaN also marks words that the model read.
            seen = set(explanation.seen)
            record.word_scores = tuple(0.0 if position in seen else None for position in range(len(record.words)))
        return record

    @property
    def unseen(self) -> int:
        """The number of words that were truncated."""
        scores = self.word_effects or self.word_scores
        if fixed := self.settings.get("fixed"):
            scores = scores[self.boundary :] if fixed == "first" else scores[: self.boundary]
        return sum(score is None or math.isnan(score) for score in scores)


class ExplanationRecord(PredictionRecord, kw_only=True):
    """The fields of an `Explanation` that lists and aggregated tables need."""

    method: str
    target: str
    probability: float
    reasons: tuple[Reason, ...]
    versus: str | None = None
    scale: str | None = None
    fidelity: float | None = None
    other_classes: tuple[ClassEffects, ...] = ()


def load_records(explanations: Iterable[Explanation | ExplanationRecord]) -> list[ExplanationRecord]:
    """Return a record for each explanation. A stored run is decoded without building its trees."""
    if iter_records := getattr(explanations, "iter_records", None):
        return list(iter_records(ExplanationRecord))
    return [
        item if isinstance(item, ExplanationRecord) else ExplanationRecord.from_explanation(item)
        for item in explanations
    ]
