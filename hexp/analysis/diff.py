"""`hexp.diff`: the predictions and effects that differ between two runs on the same texts."""

from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import batched
from typing import Literal, override

import pandas as pd

from hexp.analysis.drivers import (
    DRIVER_KEY,
    build_occurrence_table,
    convert_to_common_unit,
    find_opposite_classes,
    get_effect_unit,
    is_poor_fit,
    mirror_effects,
    restate_for_each_class,
)
from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.reasons import Positions, select_reasons
from hexp.runs.records import ExplanationRecord, PredictionRecord, load_records
from hexp.runs.run_directory import Run
from hexp.runs.sources import RunSource, get_unexplained, load_single_run, match_rows
from hexp.text import escape_control_characters

type Change = Literal["fixed", "broken", "changed"]
type Record = ExplanationRecord | PredictionRecord
type RecordPair = tuple[ExplanationRecord, ExplanationRecord]

_PRINTED_REASON_COUNT = 8


@dataclass(frozen=True, repr=False)
class Diff:
    """How two models differ on the same texts.

    Attributes:
        texts: The texts whose prediction differs. ``change`` is ``fixed``, ``broken``, or ``changed`` if both
            predictions are wrong or there is no gold label. ``old_row`` and ``new_row`` are indices into the runs,
            and are missing where a run did not explain the text.
        reasons: Each reason's total effect toward ``class`` in the ``old`` and the ``new`` run, in ``unit``,
            by descending absolute ``change``.
        paired: The number of texts that both runs have.
        compared: The number of those that `reasons` sums over: both runs explain them, with good fits and in
            the same unit.
    """

    texts: pd.DataFrame
    reasons: pd.DataFrame
    paired: int
    compared: int

    @property
    def fixed(self) -> pd.DataFrame:
        """The rows of `texts` that were misclassified and are now correct."""
        return self.texts[self.texts["change"] == "fixed"]

    @property
    def broken(self) -> pd.DataFrame:
        """The rows of `texts` that were correct and are now misclassified."""
        return self.texts[self.texts["change"] == "broken"]

    @override
    def __repr__(self) -> str:
        lines = [
            f"{len(self.texts):,} of {self.paired:,} predictions differ: "
            f"{len(self.fixed):,} fixed, {len(self.broken):,} broken."
        ]
        if self.compared < self.paired:
            lines.append(
                f"Effects are summed over the {self.compared:,} texts that both runs explain well, in one unit."
            )
        if len(self.reasons):
            lines += self.reasons.head(_PRINTED_REASON_COUNT).round(1).to_string(index=False).split("\n")
        return "\n".join(map(escape_control_characters, lines))


def _get_predicted_labels(record: Record) -> set[str]:
    return {record.predicted} if record.predicted_labels is None else set(record.predicted_labels)


def _get_gold_labels(record: Record) -> set[str] | None:
    if record.gold_labels is not None:
        return set(record.gold_labels)
    return None if record.gold is None else {record.gold}


def _get_labelled_record(old: Record, new: Record) -> Record:
    """Return the record whose gold label applies to both: the new one, unless it has none."""
    return old if new.is_error is None else new


def _fold_case(labels: Iterable[str]) -> set[str]:
    return set(map(str.casefold, labels))


def _get_classes(run: Sequence[Explanation]) -> Sequence[str]:
    """Return the class names of the run's model, or none if they are unknown."""
    return run.settings.get("classes", ()) if isinstance(run, Run) else ()


def have_unrelated_classes(old_run: Sequence[Explanation], new_run: Sequence[Explanation]) -> bool:
    """Return whether the runs' models are known to share no class name, so that every prediction would differ."""
    old_classes = _fold_case(_get_classes(old_run))
    new_classes = _fold_case(_get_classes(new_run))
    return bool(old_classes and new_classes) and old_classes.isdisjoint(new_classes)


def _rename_classes(record: ExplanationRecord, names: Mapping[str, str]) -> ExplanationRecord:
    """Return `record` with the spelling of its classes that `names` has for their case-folded form."""

    def rename(name: str) -> str:
        return names.get(name.casefold(), name)

    return replace(
        record,
        target=rename(record.target),
        predicted=rename(record.predicted),
        gold=record.gold and rename(record.gold),
        versus=record.versus and rename(record.versus),
        other_classes=tuple(replace(other, label=rename(other.label)) for other in record.other_classes),
    )


def _format_labels(labels: set[str] | None) -> str | None:
    return None if labels is None else ", ".join(sorted(labels))


def classify_change(old: Record, new: Record) -> Change | None:
    """Return how the prediction for one text changed from `old` to `new`, or None if it is the same."""
    old_labels = _fold_case(_get_predicted_labels(old))
    new_labels = _fold_case(_get_predicted_labels(new))
    if old_labels == new_labels:
        return None
    labelled = _get_labelled_record(old, new)
    gold_labels = _fold_case(_get_gold_labels(labelled) or ())
    if labelled.gold_labels is None:
        was_correct = bool(gold_labels & old_labels)
        is_correct = bool(gold_labels & new_labels)
    else:
        was_correct = gold_labels == old_labels
        is_correct = gold_labels == new_labels
    if was_correct == is_correct:
        return "changed"
    return "fixed" if is_correct else "broken"


def _list_changed_texts(
    old_records: Sequence[Record], new_records: Sequence[Record], pairs: Mapping[int, int]
) -> pd.DataFrame:
    rows = []
    for old_row, new_row in pairs.items():
        old = old_records[old_row]
        new = new_records[new_row]
        if change := classify_change(old, new):
            gold = _get_gold_labels(_get_labelled_record(old, new))
            labels = map(_format_labels, (gold, _get_predicted_labels(old), _get_predicted_labels(new)))
            old_index = old_row if isinstance(old, ExplanationRecord) else None
            new_index = new_row if isinstance(new, ExplanationRecord) else None
            rows.append((new.id, new.text, *labels, change, old_index, new_index))
    table = pd.DataFrame(rows, columns=["id", "text", "gold", "old", "new", "change", "old_row", "new_row"])
    return table.astype({"old_row": "Int64", "new_row": "Int64"})


def _pair_classes(old: ExplanationRecord, new: ExplanationRecord) -> list[RecordPair]:
    """Pair the two records' effects on each class that both have. If they share none, pair their own targets."""

    def index_by_class(record: ExplanationRecord) -> dict[str, ExplanationRecord]:
        records = {record.target: record}
        for restated in restate_for_each_class(record)[1:]:
            word_effects = enumerate(restated.word_effects or ())
            effects: dict[Positions, float] = {(position,): effect or 0.0 for position, effect in word_effects}
            records[restated.target] = replace(restated, reasons=select_reasons(effects, {}))
        return records

    new_by_class = index_by_class(new)
    pairs = [(record, new_by_class[name]) for name, record in index_by_class(old).items() if name in new_by_class]
    return pairs or [(old, new)]


def _compare_effects(text_pairs: Sequence[RecordPair]) -> pd.DataFrame:
    new_names = {
        name.casefold(): name
        for _, new in text_pairs
        for name in (new.target, new.predicted, new.gold, new.versus, *(other.label for other in new.other_classes))
        if name
    }
    pairs = [pair for old, new in text_pairs for pair in _pair_classes(_rename_classes(old, new_names), new)]
    records = [*(old for old, _ in pairs), *(new for _, new in pairs)]
    occurrences = build_occurrence_table(dict(enumerate(records)), only_reasons=True)
    opposites = find_opposite_classes(records)
    if opposites:
        mirror_effects(occurrences, occurrences["class"] != min(opposites), opposites, ["effect"])
    is_old = occurrences["row"] < len(pairs)
    occurrences["old"] = occurrences["effect"].where(is_old, 0.0)
    occurrences["new"] = occurrences["effect"].where(~is_old, 0.0)
    table = occurrences.groupby(DRIVER_KEY, as_index=False)[["old", "new"]].sum()
    if opposites:  # Name the class that the larger of the two effects favours.
        mirror_effects(table, table["old"] + table["new"] < 0, opposites, ["old", "new"])
    table["change"] = table["new"] - table["old"]
    table = table.sort_values("change", key=abs, ascending=False, ignore_index=True)
    return table[["class", "reason", "old", "new", "change", "unit"]]


def _are_comparable(old: ExplanationRecord, new: ExplanationRecord) -> bool:
    """Return whether the effects can be subtracted. The scores of different methods raise `InputError`."""
    old_unit = get_effect_unit(old)
    new_unit = get_effect_unit(new)
    if old_unit != new_unit and None in (old.scale, new.scale):
        raise InputError(
            f"`old_run` has the unit {old_unit!r} and `new_run` has {new_unit!r}. Use one method for both."
        )
    return old_unit == new_unit and not is_poor_fit(old) and not is_poor_fit(new)


def _load_all_records(run: Sequence[Explanation]) -> list[Record]:
    """Return the explained rows, followed by those that were only predicted."""
    return [*load_records(run), *get_unexplained(run)]


def diff(old_run: RunSource, new_run: RunSource) -> Diff:
    """Find the texts on which two models disagree, and the reasons whose effects changed most.

    Args:
        old_run, new_run: Each is a run, a run's directory, or a list of explanations. Rows are paired by id and text,
            or else by text, or else by an id that is not a number. Class names are matched in any case.

    Returns:
        The changed predictions and effects.

    Raises:
        InputError: The runs have no text or no class in common, or their methods' scores cannot be compared.
    """
    runs = [load_single_run(old_run), load_single_run(new_run)]
    if have_unrelated_classes(*runs):
        raise InputError(
            f"`old_run` has the classes {_get_classes(runs[0])} and `new_run` has {_get_classes(runs[1])}. Load both "
            "models with the same `labels`."
        )
    old_records, new_records = map(_load_all_records, runs)
    pairs = match_rows(old_records, new_records)
    if not pairs:
        raise InputError("`old_run` and `new_run` have no text or id in common.")
    paired_records = [(old_records[old_row], new_records[new_row]) for old_row, new_row in pairs.items()]
    explained = [
        (old, new)
        for old, new in paired_records
        if isinstance(old, ExplanationRecord) and isinstance(new, ExplanationRecord)
    ]
    converted = convert_to_common_unit([record for pair in explained for record in pair])
    comparable = [(old, new) for old, new in batched(converted, 2, strict=True) if _are_comparable(old, new)]
    return Diff(
        texts=_list_changed_texts(old_records, new_records, pairs),
        reasons=_compare_effects(comparable),
        paired=len(pairs),
        compared=len(comparable),
    )
