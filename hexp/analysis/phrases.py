"""`hexp.measure_phrase`: how a model's predictions change when a phrase is removed or inserted."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal, NamedTuple, override

import pandas as pd
import regex
from scipy import stats

from hexp.errors import InputError, check_choice
from hexp.metrics.bootstrap import Interval
from hexp.models.classifier import Classifier, check_model
from hexp.runs.gold import GoldLabel, check_label_mapping, resolve_gold_labels
from hexp.summary import format_count
from hexp.text import Text, escape_control_characters, get_segments, join_segments, to_column, to_list, validate_text

type Labels = tuple[str, ...]
"""The predicted classes of one text: exactly one, unless the model is multi-label."""

_Z_95 = 1.959964
_PRINTED_CLASS_COUNT = 10
_EMPTY_INTERVAL = Interval(math.nan, math.nan, math.nan, 0)


@dataclass(frozen=True)
class Intervention:
    """The result of removing a phrase from some texts, or of inserting it into them.

    Each `Interval` has a ``mean``, the ``low`` and ``high`` bounds of its 95% interval, and the text count ``n``.
    With no texts the first three are NaN, so that no comparison with them is true.

    Attributes:
        changed: The fraction of predictions that change.
        by_class: That fraction among the texts of each originally predicted class. For a multi-label model, a class
            is a combination of labels.
        accuracy_change: The accuracy after the edit minus the accuracy before it, or None without gold labels.
        transitions: The number of changed predictions for each (class before, class after).
        rows: The indices in `texts` of the changed predictions.
    """

    changed: Interval
    by_class: dict[str, Interval]
    accuracy_change: Interval | None
    transitions: Counter[tuple[str, str]]
    rows: list[int]


@dataclass(frozen=True, repr=False)
class PhraseEffect:
    """The result of `hexp.measure_phrase`.

    Attributes:
        phrase: The phrase.
        removed: The effect of removing it from the texts that have it.
        inserted: The effect of inserting it into the others.
    """

    phrase: str
    removed: Intervention
    inserted: Intervention

    @property
    def table(self) -> pd.DataFrame:
        """The fraction of predictions that change, with a row for each intervention and originally predicted class."""
        rows = [
            (name, label, *interval)
            for name, intervention in (("removed", self.removed), ("inserted", self.inserted))
            for label, interval in intervention.by_class.items()
        ]
        return pd.DataFrame(rows, columns=["intervention", "class", "changed", "low", "high", "texts"])

    def summary(self) -> str:
        """Return a plain-text report that is safe to print."""
        lines = [
            *_describe_intervention(f"Removing “{self.phrase}” from", self.removed),
            *_describe_intervention(f"Inserting “{self.phrase}” into", self.inserted),
            "Ranges are 95% intervals.",
        ]
        return "\n".join(map(escape_control_characters, lines))

    @override
    def __repr__(self) -> str:
        return self.summary()


def _describe_intervention(action: str, intervention: Intervention) -> list[str]:
    changed = intervention.changed
    subject = f"{action} {format_count(changed.n, 'text')}"
    if not changed.n:
        return [f"{subject}: nothing was measured."]
    lines = [f"{subject} changes {changed.mean:.1%} of their predictions ({changed.low:.1%} to {changed.high:.1%})."]
    if intervention.accuracy_change is not None and intervention.accuracy_change.n:
        mean, low, high = (f"{100 * value:+.1f}" for value in intervention.accuracy_change[:3])
        lines.append(f"  Accuracy changes by {mean} percentage points ({low} to {high}).")
    by_class = sorted(intervention.by_class.items(), key=lambda item: -item[1].low)
    for label, interval in by_class[:_PRINTED_CLASS_COUNT]:
        line = f"  {label}: {interval.mean:.1%} of {interval.n:,} ({interval.low:.1%} to {interval.high:.1%})"
        new_labels = [after for (before, after), _ in intervention.transitions.most_common() if before == label]
        lines.append(f"{line}, most often to {new_labels[0]}" if new_labels else line)
    if len(by_class) > _PRINTED_CLASS_COUNT:
        lines.append(f"  `table` has all {len(by_class):,} classes.")
    return lines


def _estimate_fraction(count: int, total: int) -> Interval:
    """Return `count` / `total` with Wilson's score interval, which has a width even when `count` is 0."""
    if not total:
        return _EMPTY_INTERVAL
    low, high = stats.binomtest(count, total).proportion_ci(method="wilson")
    return Interval(count / total, float(low), float(high), total)


def _estimate_paired_difference(gain_count: int, loss_count: int, total: int) -> Interval:
    """Return (`gain_count` - `loss_count`) / `total`, with Bonett and Price's adjusted Wald interval."""
    if not total:
        return _EMPTY_INTERVAL
    gain = (gain_count + 1) / (total + 2)
    loss = (loss_count + 1) / (total + 2)
    margin = _Z_95 * math.sqrt((gain + loss - (gain - loss) ** 2) / (total + 2))
    low = max(gain - loss - margin, -1.0)
    high = min(gain - loss + margin, 1.0)
    return Interval((gain_count - loss_count) / total, low, high, total)


class _Observation(NamedTuple):
    """One text's predictions before and after its edit."""

    row: int
    before: Labels
    after: Labels
    gold: GoldLabel


def _format_labels(labels: Labels) -> str:
    return ", ".join(labels) or "no label"


def _is_correct(predicted: Labels, gold: GoldLabel) -> bool:
    return set(gold) == set(predicted) if isinstance(gold, tuple) else gold in predicted


def _summarize_observations(observations: Sequence[_Observation], has_labels: bool) -> Intervention:
    changes = [observation for observation in observations if observation.before != observation.after]
    text_counts = Counter(observation.before for observation in observations)
    change_counts = Counter(change.before for change in changes)
    accuracy_change = None
    if has_labels:
        differences = [
            _is_correct(after, gold) - _is_correct(before, gold)
            for _, before, after, gold in observations
            if gold is not None
        ]
        accuracy_change = _estimate_paired_difference(differences.count(1), differences.count(-1), len(differences))
    return Intervention(
        changed=_estimate_fraction(len(changes), len(observations)),
        by_class={
            _format_labels(labels): _estimate_fraction(change_counts[labels], text_counts[labels])
            for labels in sorted(text_counts)
        },
        accuracy_change=accuracy_change,
        transitions=Counter((_format_labels(change.before), _format_labels(change.after)) for change in changes),
        rows=[change.row for change in changes],
    )


def _compile_phrase(phrase: str) -> regex.Pattern[str]:
    """Match `phrase` in any case between Unicode word boundaries, with the space that its removal would double."""
    words = [regex.sub("['’]", "['’]", regex.escape(word)) for word in phrase.split()]
    # Unicode has no boundary inside "reuters.com", "source:webform" or "webform's", but tokenizers have one.
    start = r"(?:\b|(?<=\p{L}[.:]))"
    end = r"(?:\b|(?=[.:]\p{L}|['’]s\b))"
    whole_words = start + r"\s+".join(words) + end
    return regex.compile(rf"(?<!\S){whole_words}\s+|{whole_words}", regex.IGNORECASE | regex.WORD)


def find_texts_with_phrase(texts: Sequence[Text], phrase: str) -> list[bool]:
    """Return whether each text has `phrase`, as `measure_phrase` matches it."""
    pattern = _compile_phrase(phrase)
    return [any(map(pattern.search, get_segments(text))) for text in texts]


def _remove_phrase(text: Text, pattern: regex.Pattern[str]) -> Text:
    return join_segments(
        [pattern.sub("", segment).strip() if pattern.search(segment) else segment for segment in get_segments(text)]
    )


def _insert_phrase(text: Text, phrase: str, position: str) -> Text:
    segments = get_segments(text)
    if position == "start":
        return join_segments([f"{phrase} {segments[0]}", *segments[1:]])
    return join_segments([*segments[:-1], f"{segments[-1]} {phrase}"])


def _predict_labels(model: Classifier, texts: Sequence[Text]) -> list[Labels]:
    return [tuple(compress(model.labels, row)) for row in model.predict_classes(texts, model.predict(texts))]


def _validate_texts(texts: object) -> list[Text]:
    validated = []
    for row, text in enumerate(to_list(texts, "texts")):
        try:
            validated.append(validate_text(text, allow_empty=True))
        except InputError as error:
            raise InputError(f"`texts` row {row} is invalid. {error}") from None
    if not validated:
        raise InputError("`texts` is empty.")
    return validated


def measure_phrase(
    model: Classifier,
    texts: object,
    phrase: str,
    *,
    labels: object = None,
    position: Literal["start", "end"] = "start",
) -> PhraseEffect:
    """Measure how much a model's predictions depend on a phrase. This costs two model calls for each text.

    The phrase is removed wherever it occurs, and is inserted once into each text that does not have it.

    Args:
        model: A classifier from `hexp.load` or `hexp.train`.
        texts: Strings or pairs, as a list or a column.
        phrase: One or more words. It matches whole words in any case, so ``AP`` matches in ``(AP)`` and not in
            ``map``. It is inserted exactly as given.
        labels: Each text's gold label, as for `hexp.explain_many`. They add the change in accuracy.
        position: Where to insert the phrase. For a pair, ``start`` is that of the first text and ``end`` that of the
            second. A model that truncates a long text does not read its end.

    Returns:
        The effects of both interventions.

    Raises:
        InputError: An argument is invalid, or the model outputs a single raw score, and so predicts no class.
    """
    check_model(model)
    check_choice("position", position, ("start", "end"))
    if model.output == "regression" and len(model.labels) == 1:  # With a margin for each class, it predicts one.
        raise InputError(f"`model` must predict classes, and {model.name} is a regression model with one output.")
    if not isinstance(phrase, str) or not phrase.strip():
        raise InputError(f"`phrase` must be a string that is not empty, got {phrase!r:.60}.")
    originals = _validate_texts(texts)
    label_column = [None] * len(originals) if labels is None else to_column(labels, "labels")
    if len(label_column) != len(originals):
        raise InputError(f"`texts` has {len(originals):,} rows and `labels` has {len(label_column):,}.")
    gold_labels = resolve_gold_labels(model, label_column)

    pattern = _compile_phrase(phrase)
    has_phrase = find_texts_with_phrase(originals, phrase)
    edited = [
        _remove_phrase(text, pattern) if is_present else _insert_phrase(text, phrase.strip(), position)
        for text, is_present in zip(originals, has_phrase)
    ]
    before = _predict_labels(model, originals)
    if model.output == "single-label":
        check_label_mapping(model, label_column, [label for (label,) in before])
    after = _predict_labels(model, edited)
    observations = [_Observation(row, *values) for row, values in enumerate(zip(before, after, gold_labels))]
    removals = [observation for observation in observations if has_phrase[observation.row]]
    insertions = [observation for observation in observations if not has_phrase[observation.row]]
    return PhraseEffect(
        phrase=phrase,
        removed=_summarize_observations(removals, has_labels=labels is not None),
        inserted=_summarize_observations(insertions, has_labels=labels is not None),
    )
