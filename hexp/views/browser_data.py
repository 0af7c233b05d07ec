"""The data from which the front end draws the widget and the report."""

import copy
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from hexp import summary
from hexp.analysis.diff import Change, classify_change, have_unrelated_classes
from hexp.analysis.drivers import aggregate_drivers, convert_to_common_unit, get_effect_unit, is_poor_fit
from hexp.analysis.phrases import find_texts_with_phrase
from hexp.explanation import Explanation
from hexp.garbage_collection import pause_garbage_collection
from hexp.models.identity import is_same_model
from hexp.reasons import Positions
from hexp.runs.records import ExplanationRecord, PredictionRecord, load_records
from hexp.runs.sources import get_unexplained, match_rows
from hexp.text import get_segments
from hexp.views import view_model
from hexp.views.html import render_template
from hexp.views.view_model import Bar, Legend, Node, Tree, ViewStruct

MAX_DRIVER_COUNT = 10
MIN_INTERVAL_TEXT_COUNT = 4
"""With fewer texts, a driver's interval always includes zero."""
MAX_MATRIX_CLASSES = 12
MAX_ROW_REASONS = 4
MAX_TREE_GROUPS = 300
"""A larger tree takes a web browser many seconds to lay out."""
CONFIDENCE_DECIMALS = 5

type WordSpan = tuple[int, int, int]
"""A word's segment index, and its start and end offsets in that segment."""


class Detail(ViewStruct):
    """Everything that the panels show of one explanation.

    Attributes:
        segments: As from `view_model.split_segments`.
        unseen: The positions of the words that were truncated.
        has_fixed_target: Whether the caller chose the target, so that an edited text keeps it.
        scale, tree_scale: The units of the bars' effects and of the nodes' scores.
        group_members, levels: As from `Hierarchy.list_members` and `Hierarchy.build_levels`.
        tree, full_tree: The tree that `hexp.plot` draws by default and, if that omits groups, the whole one.
    """

    headline: str
    metadata: str
    notes: list[str]
    legend: Legend
    target: str
    has_fixed_target: bool
    segments: list[list[tuple[str, int | None]]]
    boundary: int | None
    unseen: list[int]
    bars: list[Bar]
    scale: str
    tree_scale: str
    group_members: list[list[int]]
    levels: list[list[Node]]
    tree: Tree
    full_tree: Tree | None = None


class Row(ViewStruct):
    """One text in the list.

    Attributes:
        key: A number that is the same for this text in every run.
        predicted, gold: The labels. There is one of each, unless the model is multi-label.
        confidence: The model's output for its prediction.
        segments: The text or the pair. It is None for a row that a report counts but does not list.
        target: The explained class, or None if the row was only predicted.
        reason_spans: Each word of the top reasons, as a `WordSpan` followed by its intensity.
        details: In a report, the explanation for `target` and for any other class of another run or of a driver.
    """

    key: int
    predicted: tuple[str, ...]
    gold: tuple[str, ...] | None = None
    is_error: bool | None = None
    confidence: float | None = None
    unseen_count: int = 0
    id: str | None = None
    segments: tuple[str, ...] | None = None
    target: str | None = None
    reason_spans: tuple[tuple[int, int, int, float], ...] = ()
    details: tuple[Detail, ...] = ()


class Driver(ViewStruct):
    """A driver's display name, its spelling for `hexp.measure_phrase`, and its words in each of its `rows`.

    `target` is the class that the panels explain while the driver is selected. It is None for a binary classifier.
    """

    label: str
    phrase: str
    rows: list[int]
    positions: list[Positions]
    spans: list[list[WordSpan]]
    target: str | None = None


class RunData(ViewStruct):
    """One run.

    Attributes:
        name, title: The run's name, and the same with its model's name if the runs' models differ.
        overview: The HTML of the summary, the confusion matrix and the drivers.
        rows: The explained rows in the run's order, followed by those that were only predicted.
        changes: For each run, how this one's predictions differ from it, by row key. None stands for the same model.
        model_notice: A warning if the widget's model is not the one that was explained.
    """

    name: str
    title: str
    overview: str
    classes: list[str]
    rows: list[Row]
    drivers: list[Driver]
    changes: list[dict[int, Change] | None]
    default_view: str
    unit: str
    has_gold: bool
    is_regression: bool
    is_multi_label: bool
    model_notice: str | None = None


class BrowserData(ViewStruct):
    """The runs, the index of the one that is shown first, and the labels of the widget's model if it has one."""

    runs: list[RunData]
    initial_run: int
    labels: list[str] | None = None


class _DriverTable(NamedTuple):
    """A table of overview.html. `first_index` is the index of its first row in `RunData.drivers`."""

    title: str
    rows: list[dict[Hashable, Any]]
    first_index: int
    unit: str
    largest_effect: float
    poor_fit_count: int
    other_unit_count: int


def convert_to_json_data(value: object) -> Any:
    """Convert the view model's types, and NumPy's scalars, to dicts, lists and numbers."""
    return msgspec.to_builtins(value, enc_hook=np.generic.item)


def build_detail(explanation: Explanation, classes: Sequence[str], target: str | None = None) -> Detail:
    """Describe one explanation for the panels.

    Args:
        explanation: The explanation.
        classes: The classes that occur in its run.
        target: The class to explain, if `view_model.restate_for_class` can.
    """
    explanation = view_model.restate_for_class(explanation, target, classes)
    hierarchy = view_model.Hierarchy(explanation)
    tree = hierarchy.build_tree()
    return Detail(
        headline=summary.format_headline(explanation),
        metadata=f"{explanation.model} · {view_model.format_metadata(explanation)}",
        notes=view_model.list_notes(explanation),
        legend=view_model.build_legend(explanation, classes),
        target=explanation.target,
        has_fixed_target=explanation.settings.get("target") is not None,
        segments=view_model.split_segments(explanation),
        boundary=explanation.boundary,
        unseen=list(explanation.truncated),
        bars=view_model.build_bars(explanation),
        scale=summary.describe_scale(explanation),
        tree_scale=f"{explanation.method}'s score for {explanation.target}",
        group_members=hierarchy.list_members(),
        levels=hierarchy.build_levels(),
        tree=tree,
        full_tree=hierarchy.build_tree(MAX_TREE_GROUPS) if tree.hidden_count else None,
    )


def _get_word_span(record: PredictionRecord, position: int) -> WordSpan:
    is_in_second_segment = record.boundary is not None and position >= record.boundary
    return int(is_in_second_segment), *record.offsets[position]


def _build_row(record: PredictionRecord, key: int) -> Row:
    target = None
    reason_spans: list[tuple[int, int, int, float]] = []
    if isinstance(record, ExplanationRecord):
        target = record.target
        reasons = record.reasons[:MAX_ROW_REASONS]
        intensities = view_model.compute_intensities([reason.effect for reason in reasons], record.word_effects)
        for reason, intensity in zip(reasons, intensities):
            reason_spans += [(*_get_word_span(record, position), intensity) for position in reason.positions]
    gold = record.gold_labels
    if gold is None and record.gold is not None:
        gold = (record.gold,)
    confidence = record.predicted_probability
    return Row(
        key=key,
        predicted=(record.predicted,) if record.predicted_labels is None else record.predicted_labels,
        gold=gold,
        is_error=record.is_error,
        confidence=None if confidence is None else round(confidence, CONFIDENCE_DECIMALS),
        unseen_count=record.unseen,
        id=None if record.id is None else str(record.id),  # JavaScript would round a large integer.
        segments=get_segments(record.text),
        target=target,
        reason_spans=tuple(reason_spans),
    )


def _build_driver_tables(records: Sequence[PredictionRecord]) -> list[_DriverTable]:
    """Rank the drivers of the classes and of the errors. A table keeps only the unit that most texts have."""
    explained = convert_to_common_unit([record for record in records if isinstance(record, ExplanationRecord)])
    unexplained = records[len(explained) :]
    errors = [record for record in explained if record.is_error]
    tables: list[_DriverTable] = []
    for title, pooled in (("What decides each class", explained), ("What pushes toward wrong classes", errors)):
        is_of_errors = pooled is errors
        # With only the errors explained, the first table would repeat the second under a misleading title.
        if not pooled or (unexplained and not is_of_errors):
            continue
        table = aggregate_drivers(explained, errors=is_of_errors, unexplained=unexplained, limit=MAX_DRIVER_COUNT)
        if table.empty:
            continue
        unit = table["unit"].iloc[0]
        table = table[table["unit"] == unit]
        largest_effect = table["mean_effect"].abs().max()
        rows = table.to_dict("records")
        for row in rows:
            bounds = [summary.format_effect(row[name], largest_effect) for name in ("low", "high")]
            # The words of a group may stand apart, and `measure_phrase` would then find none of its occurrences.
            texts = [explained[index].text for index in row["rows"]]
            row["is_phrase"] = 2 * sum(find_texts_with_phrase(texts, row["phrase"])) >= len(texts)
            row["interval"] = " to ".join(bounds) if row["texts"] >= MIN_INTERVAL_TEXT_COUNT else "too few texts"
        tables.append(
            _DriverTable(
                title=title,
                rows=rows,
                first_index=sum(len(previous.rows) for previous in tables),
                unit=unit,
                largest_effect=largest_effect,
                poor_fit_count=sum(map(is_poor_fit, pooled)),
                other_unit_count=sum(get_effect_unit(record) != unit for record in pooled if not is_poor_fit(record)),
            )
        )
    return tables


def _build_driver(table_row: Mapping[Hashable, Any], records: Sequence[PredictionRecord]) -> Driver:
    return Driver(
        label=table_row["reason"],
        phrase=table_row["phrase"],
        rows=table_row["rows"],
        positions=table_row["positions"],
        spans=[
            [_get_word_span(records[row], position) for position in positions]
            for row, positions in zip(table_row["rows"], table_row["positions"])
        ],
        target=None if records[0].class_count == 2 and records[0].output == "single-label" else table_row["class"],
    )


def _count_classes(rows: Sequence[Row]) -> Counter[str]:
    return Counter(name for row in rows for name in (*row.predicted, *(row.gold or ()), row.target) if name is not None)


def _render_overview(
    rows: Sequence[Row],
    driver_tables: Sequence[_DriverTable],
    *,
    example: Explanation | None,
    is_multi_label: bool,
    has_partial_gold: bool,
    can_measure: bool,
) -> str:
    class_counts = _count_classes(rows)
    classes = sorted(name for name, _ in class_counts.most_common(MAX_MATRIX_CLASSES))
    labelled = [(row.gold, row.predicted) for row in rows if row.gold is not None]
    if is_multi_label:
        outcomes = ((name, name in gold, name in predicted) for gold, predicted in labelled for name in classes)
        counts = {"label_counts": Counter[tuple[object, ...]](outcomes)}
    else:
        counts = {"confusion": Counter[tuple[object, ...]]((*gold, *predicted) for gold, predicted in labelled)}
    return render_template(
        "overview.html",
        example=example,
        text_count=len(rows),
        explained_count=sum(row.target is not None for row in rows),
        labelled_count=len(labelled),
        error_count=sum(row.is_error is True for row in rows),
        truncated_count=sum(row.unseen_count > 0 for row in rows),
        classes=classes,
        class_count=len(class_counts),
        is_multi_label=is_multi_label,
        has_partial_gold=has_partial_gold,
        driver_tables=driver_tables,
        can_measure=can_measure,
        **counts,
    )


def _assign_keys(runs_records: Sequence[Sequence[PredictionRecord]]) -> list[dict[int, PredictionRecord]]:
    """Return each run's records, in order, by a key that is the same for the same text in every run."""
    distinct_records: list[PredictionRecord] = []
    keyed_runs = []
    for records in runs_records:
        keys = match_rows(records, distinct_records) if distinct_records else {}
        for index, record in enumerate(records):
            if index not in keys:
                keys[index] = len(distinct_records)
                distinct_records.append(record)
        keyed_runs.append({keys[index]: record for index, record in enumerate(records)})
    return keyed_runs


class _KeyedRun(NamedTuple):
    """A run's records by key, its explanations, and the first of those, which is decoded only once."""

    name: str
    records: dict[int, PredictionRecord]
    explanations: Sequence[Explanation]
    example: Explanation | None


def _find_changes(old: _KeyedRun, new: _KeyedRun) -> dict[int, Change] | None:
    """Return how each prediction of `new` differs from that of `old`, or None if they cannot or do not differ."""
    if old is new or have_unrelated_classes(old.explanations, new.explanations):
        return None
    changes = {
        key: change
        for key, record in new.records.items()
        if key in old.records and (change := classify_change(old.records[key], record))
    }
    if not changes and old.example and new.example and is_same_model(old.example, new.example):
        return None
    return changes


def _build_run_data(run: _KeyedRun, all_runs: Sequence[_KeyedRun], has_model: bool) -> RunData:
    records = list(run.records.values())
    rows = [_build_row(record, key) for key, record in run.records.items()]
    driver_tables = _build_driver_tables(records)
    example = run.example
    model_name = records[0].model
    has_other_model = any(next(iter(other.records.values())).model != model_name for other in all_runs)
    is_regression = records[0].output == "regression"
    is_multi_label = records[0].predicted_labels is not None
    shows_tree = example is not None and bool(example.groups) and view_model.has_tree_by_default(example)
    can_measure = has_model and not (is_regression and records[0].class_count == 1)
    return RunData(
        name=run.name,
        title=f"{run.name} ({model_name})" if has_other_model and model_name not in run.name else run.name,
        overview=_render_overview(
            rows,
            driver_tables,
            example=example,
            is_multi_label=is_multi_label,
            has_partial_gold=is_multi_label and any(record.gold and record.gold_labels is None for record in records),
            can_measure=can_measure,
        ),
        classes=sorted(_count_classes(rows)),
        rows=rows,
        drivers=[_build_driver(row, records) for table in driver_tables for row in table.rows],
        changes=[_find_changes(other, run) for other in all_runs],
        default_view="tree" if shows_tree else "reasons",
        unit=example.unit if example else "word",
        has_gold=any(row.gold is not None for row in rows),
        is_regression=is_regression,
        is_multi_label=is_multi_label,
    )


# A large run allocates millions of containers and no cycle, so the search for cycles would dominate the time.
@pause_garbage_collection()
def build_run_data(runs: Mapping[str, Sequence[Explanation]], *, has_model: bool = False) -> list[RunData]:
    """Build the overview and the list of each run. `has_model` adds the buttons that need the model."""
    runs_records = [[*load_records(run), *get_unexplained(run)] for run in runs.values()]
    keyed_runs = [
        _KeyedRun(name, records, run, example=run[0] if run else None)
        for (name, run), records in zip(runs.items(), _assign_keys(runs_records))
    ]
    run_data = [_build_run_data(run, keyed_runs, has_model) for run in keyed_runs]
    class_lists = [run.classes for run in run_data]
    # A small run may name only some classes. Another run that names those and more supplies the rest.
    return [
        copy.replace(run, classes=max((names for names in class_lists if set(run.classes) <= set(names)), key=len))
        for run in run_data
    ]


def select_initial_run(runs: Sequence[RunData]) -> int:
    """Return the index of the run to show first.

    Runs of the widget's model come first. Of several methods, that is the first. Of several models it is the last,
    which `hexp.diff` also takes to be the new one.
    """
    candidates = [index for index, run in enumerate(runs) if run.model_notice is None] or list(range(len(runs)))
    compares_models = runs[candidates[-1]].changes[candidates[0]] is not None
    return candidates[-1] if compares_models else candidates[0]
