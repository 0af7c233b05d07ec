"""`hexp.drivers`: the words and groups that move a model's outputs most, pooled over a run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from functools import lru_cache
from itertools import chain, zip_longest

import numpy as np
import pandas as pd
import regex
from scipy import stats
from scipy.special import logit

from hexp.analysis.span_effects import find_span_starts, fit_word_effects
from hexp.errors import InputError
from hexp.reasons import Positions, Reason
from hexp.runs.records import ExplanationRecord, PredictionRecord, load_records
from hexp.runs.sources import RunSource, get_unexplained, load_single_run
from hexp.summary import MIN_FIDELITY

DRIVER_KEY = ["class", "reason", "unit"]
"""The columns that identify a driver. Effects are added only if all three are equal."""
CONFIDENCE_LEVEL = 0.95
MIN_GROUP_TEXT_COUNT = 3
"""A group is listed, besides its words, if it is a reason in this many texts."""
MIN_RELATIVE_EFFECT = 1e-3
"""A mean effect below this fraction of the largest one in the same unit is estimation noise, and is not listed."""
_MIN_PROBABILITY = 1e-6
_COLUMNS = ["class", "reason", "effect", "texts", "rows", "mean_effect", "low", "high", "conclusive", "unit"]
_COLUMNS += ["poor_fits", "phrase"]
_EDGE_PUNCTUATION = regex.compile(r"^\p{P}+|\p{P}+$")


@lru_cache(maxsize=200_000)
def _strip_punctuation(word: str) -> str:
    return _EDGE_PUNCTUATION.sub("", word).replace("’", "'") or word


def _format_group(record: ExplanationRecord, positions: Positions) -> str:
    return " ".join(_strip_punctuation(record.words[position]) for position in positions)


def is_poor_fit(record: ExplanationRecord) -> bool:
    """Return whether the surrogate fits so poorly that the explanation names no cause."""
    return record.fidelity is not None and record.fidelity < MIN_FIDELITY


def get_effect_unit(record: ExplanationRecord) -> str:
    """Return the unit of the record's effects: log-odds, probability, model output, or a method's own score."""
    if record.scale == "output":
        return "model output" if record.output == "regression" else "probability"
    return record.scale or f"{record.method} score"


def _convert_to_log_odds(record: ExplanationRecord) -> ExplanationRecord:
    """Rescale effects on a probability so that they sum to the same change in log-odds: DeepLIFT's rescale rule."""
    if get_effect_unit(record) != "probability" or record.versus is not None or record.word_effects is None:
        return record
    word_effects = np.array(record.word_effects, dtype=float)
    endpoints = [record.probability - np.nansum(word_effects), record.probability]
    baseline, value = np.clip(endpoints, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    if abs(value - baseline) > _MIN_PROBABILITY:
        slope = (logit(value) - logit(baseline)) / (value - baseline)
    else:
        slope = 1 / (value * (1 - value))
    return replace(
        record,
        scale="log-odds",
        word_effects=tuple(slope * word_effects),
        reasons=tuple(replace(reason, effect=slope * reason.effect, synergy=None) for reason in record.reasons),
    )


def convert_to_common_unit(records: Sequence[ExplanationRecord]) -> Sequence[ExplanationRecord]:
    """Return `records` with probabilities converted to log-odds, if both occur. HE-fast chooses for each text."""
    if any(record.scale == "log-odds" for record in records):
        return [_convert_to_log_odds(record) for record in records]
    return records


def find_opposite_classes(records: Sequence[ExplanationRecord]) -> dict[str, str]:
    """Map each class of a binary classifier to the other one. The result is empty for any other model."""
    if any(record.class_count != 2 or record.output != "single-label" for record in records):
        return {}
    names = sorted({name for record in records for name in (record.predicted, record.target, record.gold) if name})
    return dict(zip(names, reversed(names))) if len(names) == 2 else {}


def restate_for_each_class(record: ExplanationRecord) -> list[ExplanationRecord]:
    """Return `record`, and a copy without reasons for each of its `other_classes`, unless the user chose one class.

    A word that keeps texts out of a class is rare in the texts predicted as that class, so the targets alone miss it.
    """
    if record.settings.get("target") not in (None, "gold"):
        return [record]
    restated = (
        replace(record, target=other.label, word_effects=other.word_effects, reasons=())
        for other in record.other_classes
    )
    return [record, *restated]


def _find_recurring_groups(records: Mapping[int, ExplanationRecord]) -> list[tuple[int, Reason]]:
    """Return the row and the reason of each occurrence of a group that is a reason in enough texts."""
    occurrences_by_name = defaultdict(list)
    for row, record in records.items():
        for reason in record.reasons:
            if len({_strip_punctuation(record.words[position]).lower() for position in reason.positions}) > 1:
                occurrences_by_name[_format_group(record, reason.positions).lower()].append((row, reason))
    return [
        occurrence
        for occurrences in occurrences_by_name.values()
        if len({row for row, _ in occurrences}) >= MIN_GROUP_TEXT_COUNT
        for occurrence in occurrences
    ]


def build_occurrence_table(records: Mapping[int, ExplanationRecord], only_reasons: bool = False) -> pd.DataFrame:
    """List the effect of every scored word, and of every recurring group, on its text's target class.

    Args:
        records: The records by row.
        only_reasons: List a word only where it is in a reason that is not a recurring group, so that no effect is
            counted twice.

    Returns:
        The columns of `DRIVER_KEY`, ``row``, ``phrase`` (`reason` in its original case), ``effect``, ``span_start``
        and ``is_poor_fit``. ``span_start`` is from `find_span_starts`, or -1 for a group. A word that
        occurs twice in a text has two table rows.
    """
    groups = _find_recurring_groups(records)
    group_effects = [(row, _format_group(records[row], reason.positions), reason.effect, -1) for row, reason in groups]
    group_set = set(groups)
    word_effects = []
    for row, record in records.items():
        positions: Iterable[int] = range(len(record.words))
        if only_reasons:
            positions = chain(*(reason.positions for reason in record.reasons if (row, reason) not in group_set))
        effects = record.word_effects or record.word_scores
        starts = find_span_starts(record)
        word_effects += [
            (row, _strip_punctuation(record.words[position]), effects[position], starts[position])
            for position in positions
        ]

    occurrences = pd.DataFrame(word_effects + group_effects, columns=["row", "phrase", "effect", "span_start"])
    occurrences = occurrences.astype({"row": int, "effect": float}).dropna(subset="effect")
    occurrences["reason"] = occurrences["phrase"].map(str.lower)
    text_properties = pd.DataFrame(
        [(record.target, get_effect_unit(record), is_poor_fit(record)) for record in records.values()],
        index=list(records),
        columns=["class", "unit", "is_poor_fit"],
    )
    return occurrences.join(text_properties.astype({"is_poor_fit": bool}), on="row")


def _list_occurrences_in_all_classes(
    records: Sequence[ExplanationRecord], is_included: Callable[[ExplanationRecord], bool] = lambda _: True
) -> pd.DataFrame:
    """Apply `build_occurrence_table` to every class of each record for which `is_included` holds."""
    # Each tuple has one class of every row, so that a row's index identifies its record.
    tables = [
        build_occurrence_table({row: record for row, record in enumerate(restated) if record and is_included(record)})
        for restated in zip_longest(*map(restate_for_each_class, records))
    ]
    return pd.concat(tables or [build_occurrence_table({})], ignore_index=True)


def mirror_effects(table: pd.DataFrame, mask: pd.Series, opposites: Mapping[str, str], columns: Sequence[str]) -> None:
    """Restate the effects in `columns`, in the rows of `mask`, as effects on a binary classifier's other class."""
    table.loc[mask, "class"] = table.loc[mask, "class"].map(opposites)
    table.loc[mask, list(columns)] *= -1


def _divide_span_effects(occurrences: pd.DataFrame) -> pd.DataFrame:
    """Replace the equal shares of each span's words by estimates from all texts, which have the same sum.

    Returns:
        `occurrences` with two more columns. ``observation`` is the span's effect minus the estimates of its other
        words, and its variance is proportional to ``span_length``. For a word alone they are its effect and 1.
    """
    occurrences = occurrences.assign(observation=occurrences["effect"], span_length=1)
    words = occurrences[(occurrences["span_start"] >= 0) & ~occurrences["is_poor_fit"]]
    span_indices = words.groupby(["row", "class", "span_start"], sort=False).ngroup().to_numpy()
    lengths = np.bincount(span_indices)[span_indices]
    if (lengths > 1).any():
        word_indices = words.groupby(DRIVER_KEY, sort=False).ngroup().to_numpy()
        coefficients, residuals = fit_word_effects(words["effect"].to_numpy(), span_indices, word_indices)
        occurrences.loc[words.index, "effect"] = coefficients + residuals / lengths
        occurrences.loc[words.index, "observation"] = coefficients + residuals
        occurrences.loc[words.index, "span_length"] = lengths
    return occurrences


def _get_error_direction(record: ExplanationRecord) -> int:
    """Return 1 if the target is wrongly predicted, -1 if it is wrongly omitted, and otherwise 0."""
    if not record.is_error:
        return 0
    predicted = (record.predicted,) if record.predicted_labels is None else record.predicted_labels
    gold = (record.gold,) if record.gold_labels is None else record.gold_labels
    return int(record.target in predicted) - int(record.target in gold)


def _summarize_occurrences(occurrences: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each driver, with its totals and the interval of its mean effect."""
    is_poor = occurrences["is_poor_fit"]
    by_text = (
        occurrences[~is_poor]
        .groupby([*DRIVER_KEY, "row"], as_index=False)
        .agg(effect=("effect", "sum"), observation=("observation", "sum"), span_length=("span_length", "mean"))
    )
    by_text["weight"] = 1 / by_text["span_length"]
    by_text["weighted"] = by_text["weight"] * by_text["observation"]
    by_text["square"] = by_text["weighted"] * by_text["observation"]
    by_text["strength"] = by_text["effect"] * np.sign(by_text.groupby(DRIVER_KEY)["effect"].transform("sum"))
    by_driver = by_text.sort_values("strength", ascending=False, kind="stable").groupby(DRIVER_KEY)
    table = by_driver.agg(effect=("effect", "sum"), texts=("row", "size"), rows=("row", list))
    table["mean_effect"] = table["effect"] / table["texts"]
    table["poor_fits"] = occurrences[is_poor].groupby(DRIVER_KEY)["row"].nunique().reindex(table.index, fill_value=0)
    spellings = occurrences.value_counts(["reason", "phrase"]).reset_index().drop_duplicates("reason")

    # Student's t interval, with one pseudo-observation of zero. Without it, a few equal effects would have no variance.
    # With it, the t statistic is at most the text count, so three texts never exclude zero: t(3, 0.975) is 3.18.
    sums = by_driver[["weight", "weighted", "square"]].sum()
    sample_size = sums["weight"] + 1
    center = sums["weighted"] / sample_size
    variance = (sums["square"] - sample_size * center**2) / (sample_size - 1)
    margin = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, df=table["texts"]) * np.sqrt(variance / sample_size)
    table["low"] = center - margin
    table["high"] = center + margin
    table["conclusive"] = center.abs() > margin
    return table.reset_index().merge(spellings, on="reason")[_COLUMNS]


def _sort_drivers(table: pd.DataFrame) -> pd.DataFrame:
    """Drop negligible drivers, and sort the others as `drivers` documents."""
    magnitude = table["mean_effect"].abs()
    table = table[magnitude > MIN_RELATIVE_EFFECT * magnitude.groupby(table["unit"]).transform("max")]
    bound = table[["low", "high"]].abs().min(axis=1)
    sort_keys = pd.DataFrame(
        {
            "unit_support": table.groupby("unit")["texts"].transform("sum"),
            "unit": table["unit"],
            "conclusive": table["conclusive"],
            "is_strongest_class": False,
            "magnitude": bound.where(table["conclusive"], table["effect"].abs()),
        }
    )
    by_strength = table.loc[sort_keys.sort_values(["conclusive", "magnitude"], ascending=False).index]
    sort_keys["is_strongest_class"] = ~by_strength.duplicated(["unit", "reason"])
    return table.loc[sort_keys.sort_values(list(sort_keys), ascending=False).index].reset_index(drop=True)


def _rank_class_drivers(records: Sequence[ExplanationRecord]) -> pd.DataFrame:
    occurrences = _list_occurrences_in_all_classes(convert_to_common_unit(records))
    if opposites := find_opposite_classes(records):  # Pool the explanations of both classes.
        mirror_effects(occurrences, occurrences["class"] != min(opposites), opposites, ["effect"])
    occurrences = _divide_span_effects(occurrences)
    if opposites:  # Name the class that each driver favours.
        reliable_effects = occurrences["effect"].mask(occurrences["is_poor_fit"])
        totals = reliable_effects.groupby([occurrences[name] for name in DRIVER_KEY]).transform("sum")
        mirror_effects(occurrences, totals < 0, opposites, ["effect", "observation"])
    return _sort_drivers(_summarize_occurrences(occurrences))


def _count_texts_with_words(word_lists: Iterable[Sequence[str]], reasons: Iterable[str]) -> list[int]:
    """For each of `reasons`, count the texts that have it as one unit, or else have all its words."""
    rows_by_word: dict[str, set[int]] = defaultdict(set)
    for row, words in enumerate(word_lists):
        for word in words:
            rows_by_word[_strip_punctuation(word).lower()].add(row)
    return [
        len(rows_by_word[reason] or set.intersection(*(rows_by_word[word] for word in reason.split(" "))))
        for reason in reasons
    ]


def _rank_error_drivers(records: Sequence[ExplanationRecord], unexplained: Sequence[PredictionRecord]) -> pd.DataFrame:
    converted = convert_to_common_unit(records)
    wrongly_predicted = _list_occurrences_in_all_classes(converted, lambda record: _get_error_direction(record) > 0)
    wrongly_omitted = _list_occurrences_in_all_classes(converted, lambda record: _get_error_direction(record) < 0)
    occurrences = pd.concat([wrongly_predicted, wrongly_omitted], ignore_index=True)
    is_omitted = pd.Series(occurrences.index >= len(wrongly_predicted))
    if opposites := find_opposite_classes(records):
        mirror_effects(occurrences, is_omitted, opposites, ["effect"])
        is_omitted[:] = False
    toward_wrong_class = _summarize_occurrences(_divide_span_effects(occurrences[~is_omitted])).query("effect > 0")
    against_gold_class = _summarize_occurrences(_divide_span_effects(occurrences[is_omitted])).query("effect < 0")
    table = _sort_drivers(pd.concat([toward_wrong_class, against_gold_class], ignore_index=True))
    correct_texts = (record.words for record in [*records, *unexplained] if record.is_error is False)
    table.insert(_COLUMNS.index("rows"), "right", _count_texts_with_words(correct_texts, table["reason"]))
    return table


def _find_positions(record: ExplanationRecord, name: str) -> Positions:
    """Return the positions of the word or group whose `reason` is `name`."""
    candidates: list[Positions] = [(position,) for position in range(len(record.words))]
    candidates += [reason.positions for reason in record.reasons]
    matches = [positions for positions in candidates if _format_group(record, positions).lower() == name]
    return tuple(sorted({position for positions in matches for position in positions}))


def aggregate_drivers(
    records: Sequence[ExplanationRecord], errors: bool, unexplained: Sequence[PredictionRecord] = (), limit: int = 20
) -> pd.DataFrame:
    """Compute the top drivers for a view.

    Args:
        records: The run's explanations.
        errors: As for `drivers`.
        unexplained: The run's other rows, which count toward ``right``.
        limit: The maximum number of drivers.

    Returns:
        The first rows of `drivers`, with the driver's ``positions`` in each text of ``rows``.
    """
    table = _rank_error_drivers(records, unexplained) if errors else _rank_class_drivers(records)
    table = table.head(limit)
    positions = [
        [_find_positions(records[row], name) for row in rows] for name, rows in zip(table["reason"], table["rows"])
    ]
    return table.assign(positions=pd.Series(positions, dtype=object))


def drivers(run: RunSource, errors: bool = False) -> pd.DataFrame:
    """Rank the words and groups that move each class most, over all the texts of a run.

    A word is pooled without its case and surrounding punctuation, and counts in every text that has it. A group
    counts where it is a reason, and its effect is also in its words' rows. For a binary classifier, an effect against
    one class is reported as an effect toward the other. With more classes, HE-fast's explanations also contribute their
    `other_classes`, unless the run has a fixed `target`. If some texts were explained in log-odds and others in
    probabilities, the latter are converted to log-odds. The effect of a long text's span is divided among its words
    by a regression over all texts.

    Args:
        run: A run, a run's directory, or a list of explanations.
        errors: Use only the misclassified texts, and list what moves them toward a wrong class or against the gold one.

    Returns:
        A row for each driver. The conclusive ones come first, by the bound of the interval that is nearer to zero. The
        others follow by absolute `effect`. Within both parts, each word's strongest class precedes all rows that repeat
        a word for another class. If a run has several units, each is ranked separately. The columns are:

        - ``class``, ``reason``: The class, and the word or group in lower case.
        - ``effect``: The sum over the texts. It is negative if the driver counts against the class.
        - ``texts``, ``rows``: The number of texts, and their indices in the run, strongest first.
        - ``right``: With `errors`, the number of correctly classified texts that have the same words.
        - ``mean_effect``, ``low``, ``high``: The effect in one text, and its 95% interval.
        - ``conclusive``: Whether the interval excludes zero, which requires at least four texts.
        - ``unit``: The unit of the effects.
        - ``poor_fits``: The number of further texts, which are left out because their fidelity is too low.
        - ``phrase``: The most frequent spelling, for `hexp.measure_phrase`.

    Raises:
        InputError: `run` does not hold one method's explanations, or `errors` is set and it has no gold labels.
    """
    explanations = load_single_run(run)
    records = load_records(explanations)
    if not errors:
        return _rank_class_drivers(records)
    unexplained = get_unexplained(explanations)
    if all(record.is_error is None for record in [*records, *unexplained]):
        raise InputError("`errors=True` requires gold labels. Pass `labels` to hexp.explain_many.")
    return _rank_error_drivers(records, unexplained)
