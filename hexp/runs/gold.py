"""Matching a column of gold labels to a model's classes."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from hexp.errors import InputError
from hexp.models.classifier import Classifier
from hexp.text import to_list

type GoldLabel = str | tuple[str, ...] | None
"""A class name, every true label of a multi-label model, or None if the row has no gold label."""

_LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)
_INTEGER = re.compile(r"-?\d+")
_MISSING_VALUES = ("nan", "<NA>")
_UNLABELLED = "-1"
"""How public data sets mark a row with no label."""
_SIGNIFICANCE_LEVEL = 0.01
_MIN_ROWS_PER_CLASS = 10
"""With fewer rows, the best reordering of the classes fits noise."""
_MIN_REORDERED_ACCURACY = 2 / 3
_MAX_LISTED_LABELS = 10


class ClassName(str):
    """A value of a ``ClassLabel`` column: the class's name, with its index in that column's own order."""

    class_index: int

    def __new__(cls, name: str, class_index: int = 0) -> Self:
        instance = super().__new__(cls, name)
        instance.class_index = class_index
        return instance


class GoldColumn(NamedTuple):
    """A column of gold labels, matched to a model.

    Attributes:
        labels: Each row's gold label. It is None for a row in `errors`.
        errors: By row index, why its label matches no class.
        is_positional: Whether integers were read as indices into the model's classes, whose order may differ.
    """

    labels: list[GoldLabel]
    errors: dict[int, str]
    is_positional: bool


def normalize_gold_label(label: object) -> str:
    """Return `label` as text, such that 1 and 1.0 are equal and a missing value is empty."""
    text = "" if label is None else str(label).strip()
    return "" if text in _MISSING_VALUES else re.sub(r"^(-?\d+)\.0$", r"\1", text)


def match_gold_column(model: Classifier, labels: object) -> GoldColumn:
    """Match each row's gold label to the model's classes.

    Args:
        model: The classifier.
        labels: A column of class names in any case, or of class indices. A ``ClassLabel`` column is matched by its
            names. A value may be a list of labels, or a 0 or 1 for each class. A blank or -1 means no label.

    Returns:
        The matched labels, and the rows whose label matches no class.

    Raises:
        InputError: No label matches, an integer is not a class, or a ``ClassLabel`` column is ambiguous.
    """
    values = _decode_class_labels(labels)
    list_rows = {row: list(value) for row, value in enumerate(values) if isinstance(value, _LIST_TYPES)}
    if _is_multi_hot(list_rows.values(), len(model.labels)):
        # The positions of the ones are class indices, even if the classes have integers as names.
        list_rows = {
            row: [ClassName(f"column {index}", index) for index in np.flatnonzero(flags).tolist()]
            for row, flags in list_rows.items()
        }
    items = [list_rows.get(row, [value]) for row, value in enumerate(values)]
    class_by_label, is_positional = _match_distinct_labels(model, [item for row_items in items for item in row_items])

    column = GoldColumn([None] * len(values), {}, is_positional)
    for row, row_items in enumerate(items):
        keys = [normalize_gold_label(item) for item in row_items]
        if unknown := [key for key in keys if key not in class_by_label]:
            column.errors[row] = f"The gold label {unknown[0]!r:.60} is not among the model's classes, {model.labels}."
            continue
        names = tuple(sorted({name for key in keys if (name := class_by_label[key])}, key=model.labels.index))
        if row in list_rows and model.output == "multi-label":
            column.labels[row] = names
        elif len(names) > 1:
            column.errors[row] = f"The row has the gold labels {list(names)}, but the model predicts one class."
        elif names:
            column.labels[row] = names[0]
    if column.errors and all(label is None for label in column.labels):
        raise InputError(
            f"No gold label fits the model. {next(iter(column.errors.values()))} Give each label as a class name, or "
            "as its index from 0."
        )
    return column


def resolve_gold_labels(model: Classifier, labels: object) -> list[GoldLabel]:
    """Match `labels` as `match_gold_column` does, but raise `InputError` if any row's label is invalid."""
    column = match_gold_column(model, labels)
    if column.errors:
        row, error = next(iter(column.errors.items()))
        raise InputError(f"`labels` row {row} is invalid. {error}")
    return column.labels


def check_label_order(model: Classifier, column: GoldColumn, predicted: Sequence[str | None]) -> None:
    """Check that integer gold labels follow the model's class order.

    The order is rejected if the accuracy is significantly below chance (one-sided binomial test), or if another
    order is right on most rows and at least doubles the accuracy. Labels that are matched by name always pass.

    Args:
        model: The classifier.
        column: The matched gold labels.
        predicted: Each row's predicted class, or None for a row that was not predicted.

    Raises:
        InputError: The order is rejected. The message shows the mapping.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.special import bdtr

    if not column.is_positional or model.output == "multi-label":
        return
    class_count = len(model.labels)
    confusion = np.zeros((class_count, class_count), dtype=int)
    for gold, name in zip(column.labels, predicted, strict=True):
        if isinstance(gold, str) and name is not None:
            confusion[model.labels.index(gold), model.labels.index(name)] += 1
    row_count = int(confusion.sum())
    correct_count = int(confusion.trace())
    indices, best_order = linear_sum_assignment(confusion, maximize=True)
    best_count = confusion[indices, best_order].sum()

    is_below_chance = bdtr(correct_count, row_count, 1 / class_count) < _SIGNIFICANCE_LEVEL
    min_best_count = max(2 * correct_count, math.ceil(_MIN_REORDERED_ACCURACY * row_count))
    has_better_order = row_count >= _MIN_ROWS_PER_CLASS * class_count and best_count >= min_best_count
    if is_below_chance or has_better_order:
        raise InputError(
            f"The integer gold labels were read as {_format_mapping(model, range(class_count))}, which gives an "
            f"accuracy of {correct_count / row_count:.0%} on {row_count} rows, where chance is {1 / class_count:.0%}. "
            f"The order {_format_mapping(model, best_order)} would give {best_count / row_count:.0%}. "
            "Pass the gold labels as class names."
        )


def check_label_mapping(model: Classifier, labels: object, predicted: Sequence[str | None]) -> None:
    """Apply `check_label_order` to `labels`, a column that is not matched yet."""
    check_label_order(model, match_gold_column(model, labels), predicted)


def _format_mapping(model: Classifier, order: Iterable[int]) -> str:
    pairs = [f"{label} = {model.labels[index]!r}" for label, index in enumerate(order)]
    return ", ".join(pairs[:_MAX_LISTED_LABELS]) + (", ..." if len(pairs) > _MAX_LISTED_LABELS else "")


def _decode_class_labels(labels: object) -> list[Any]:
    """Return the column's values. The integers of a `datasets` ``ClassLabel`` column become `ClassName` values."""
    values = to_list(labels, "labels")
    features = getattr(labels, "features", None)
    names = getattr(getattr(features, "feature", features), "names", None)  # A list column nests its feature.
    if names is None:
        return values

    def decode(value: Any) -> Any:
        if isinstance(value, _LIST_TYPES):
            return [decode(item) for item in value]
        return None if value is None or value < 0 else ClassName(names[int(value)], int(value))

    return [decode(value) for value in values]


def _is_multi_hot(lists: Iterable[list[object]], class_count: int) -> bool:
    """Return whether every list has a 0 or 1 for each class."""
    return all(
        len(items) == class_count and all(not isinstance(item, str) and item in (0, 1) for item in items)
        for items in lists
    )


def _find_class(model: Classifier, name: str) -> str | None:
    try:
        return model.labels[model.get_label_index(name)]
    except InputError:
        return None


def _match_distinct_labels(model: Classifier, items: Sequence[object]) -> tuple[dict[str, str | None], bool]:
    """Return the class of each normalized label that has one, and whether any was matched by its index."""
    index_by_name = {normalize_gold_label(item): item.class_index for item in items if isinstance(item, ClassName)}
    keys = {normalize_gold_label(item) for item in items if not isinstance(item, ClassName)} - {""}
    integers = {key for key in keys if _INTEGER.fullmatch(key)}
    class_by_label: dict[str, str | None] = {"": None}
    class_by_label |= {key: name for key in keys - integers if (name := _find_class(model, key)) is not None}

    class_by_name = {normalize_gold_label(name): name for name in model.labels}
    class_by_index = {str(index): name for index, name in enumerate(model.labels)}
    if _UNLABELLED not in class_by_name and integers != {_UNLABELLED, "1"}:  # -1 and 1 are two classes.
        class_by_label[_UNLABELLED] = None
        integers.discard(_UNLABELLED)
    # Integers are all names or all indices, since a mixture would misread some.
    is_positional = not integers <= class_by_name.keys()
    class_by_integer = class_by_index if is_positional else class_by_name
    if not integers <= class_by_integer.keys():
        raise InputError(
            f"The gold labels {sorted(integers - class_by_integer.keys())[:_MAX_LISTED_LABELS]} are not among the "
            f"model's classes, {model.labels}. Give each label as a class name, or as its index from 0."
        )
    class_by_label |= {key: class_by_integer[key] for key in integers}

    # A model that was trained on the column's integers has those as class names, whatever the column calls them.
    has_integer_names = class_by_name.keys() == class_by_index.keys()
    if index_by_name and has_integer_names and all(str(index) in class_by_name for index in index_by_name.values()):
        return class_by_label | {key: class_by_name[str(index)] for key, index in index_by_name.items()}, True
    matched_names = {key: name for key in index_by_name if (name := _find_class(model, key)) is not None}
    if len(matched_names) == len(index_by_name):
        return class_by_label | matched_names, is_positional
    # The data set and the model name their classes differently, such as "pos" and "POSITIVE".
    by_position = {key: class_by_index.get(str(index)) for key, index in index_by_name.items()}
    if None in by_position.values() or not matched_names.items() <= by_position.items():
        raise InputError(
            f"The gold labels' classes {sorted(index_by_name, key=index_by_name.__getitem__)[:_MAX_LISTED_LABELS]} "
            f"match the model's, {model.labels}, neither by name nor by position. Pass the model's class names."
        )
    return class_by_label | by_position, True
