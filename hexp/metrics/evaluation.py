"""`hexp.evaluate`: a table of metrics with one row for each explanation."""

from __future__ import annotations  # `inspect.signature` would evaluate the names imported for type checking.

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import replace
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from hexp.batching import ModelRunner, iter_with_shared_batches
from hexp.errors import InputError, check_choice
from hexp.explanation import Explanation
from hexp.methods.registry import MethodArgument, MethodSpec
from hexp.metrics.faithfulness import ROUNDING, Metric
from hexp.metrics.plausibility import Rationale, compute_agreement
from hexp.models.classifier import MASKS, Classifier, check_model
from hexp.models.identity import check_same_model
from hexp.progress import show_progress
from hexp.scoring import OutputCache, RowRunner, Scorer
from hexp.storage import compute_hash
from hexp.text import to_list

if TYPE_CHECKING:
    import pandas as pd

PROTOCOLS = ("default", "paper")
LEVEL_SUFFIX = " by level"
"""Follows a metric's name in the key of its values for each level."""
_FULL_DROP = "full_drop"
"""The key of p(all) - p(no word), which normalizes degradation."""
_TEXTS_PER_CHUNK = 64
"""This many explanations share their batches."""

type MetricValues = dict[str, Any]
type Rationales = Sequence[Rationale] | Mapping[Any, Rationale]


def parse_metrics(
    model: Classifier,
    names: str | Iterable[str] | None,
    k: int | Sequence[int] | None = None,
    mask: str | None = None,
    replacement: str | None = None,
) -> list[Metric]:
    """Parse metric names. The arguments and their defaults are those of `evaluate`.

    Raises:
        InputError: A name, `k` or `mask` is invalid.
    """
    if names is None:
        masks = ("pad", "del") if "pad" in model.masks or replacement else ("del",)
        names = [f"aopc_{mask}_{percent}" for mask in masks for percent in (10, 20)]
        names += ["comprehensiveness", "sufficiency"]
    if mask is not None:
        check_choice("mask", mask, MASKS)
    ks = [] if k is None else np.atleast_1d(k).tolist()
    return [Metric.parse(name, mask, ks) for name in ([names] if isinstance(names, str) else names)]


def estimate_text_calls(
    method: MethodArgument, word_count: int, options: Mapping[str, Any] | None = None, metrics: Iterable[Metric] = ()
) -> int:
    """Estimate the number of masked texts that explaining and evaluating one text takes.

    Args:
        method: The method.
        word_count: The text's length.
        options: The method's options that differ from the defaults. Other keys are ignored.
        metrics: The metrics to compute.
    """
    method_calls = MethodSpec.resolve(method).estimate_calls(word_count, options)
    return method_calls + sum(metric.estimate_calls() for metric in metrics)


def evaluate_explanation(
    model: Classifier,
    explanation: Explanation,
    metrics: Sequence[Metric],
    protocol: str = "default",
    replacement: str | None = None,
    cache: OutputCache | None = None,
    run: RowRunner | None = None,
) -> MetricValues:
    """Compute the metrics of one explanation, without checking that `model` is the one that was explained.

    Args:
        model: The classifier.
        explanation: The explanation.
        metrics: The metrics.
        protocol: One of `PROTOCOLS`.
        replacement: A string that overrides the explanation's replacement.
        cache: See `Scorer`.
        run: See `Scorer`.

    Returns:
        Each metric's value by name. Degradation adds ``full_drop``. Where the best of several levels is kept, the
        list of their values is added, under the metric's name followed by `LEVEL_SUFFIX`.
    """
    scorer = _create_scorer(model, explanation, replacement, cache, run)
    return _compute_metrics(explanation, scorer, metrics, protocol)


def _create_scorer(
    model: Classifier,
    explanation: Explanation,
    replacement: str | None,
    cache: OutputCache | None = None,
    run: RowRunner | None = None,
) -> Scorer:
    """Each metric has its own mask mode, so `model` need not support the explanation's."""
    return Scorer(
        model,
        explanation.document,
        target=explanation.target,
        replacement=replacement or explanation.settings.get("replacement"),
        seen=explanation.seen,
        fixed=explanation.settings.get("fixed"),
        cache=cache,
        run=run,
    )


def _get_full_drop_keys(metrics: Sequence[Metric]) -> dict[str, str]:
    """Return the stored key of each degradation metric's denominator, which depends on the metric's mask."""
    names = [metric.name for metric in metrics if metric.kind == "degradation"]
    return {name: _FULL_DROP if name == names[-1] else f"{_FULL_DROP}_{name}" for name in names}


def _compute_metrics(
    explanation: Explanation, scorer: Scorer, metrics: Sequence[Metric], protocol: str
) -> MetricValues:
    values: MetricValues = {}
    full_drop_keys = _get_full_drop_keys(metrics)
    for metric in metrics:
        by_level = metric.compute_by_level(explanation, scorer, protocol)
        values[metric.name] = metric.reduce_levels(by_level)
        if len(by_level) > 1:
            values[metric.name + LEVEL_SUFFIX] = by_level.mean(axis=1).tolist()
        if metric.name in full_drop_keys:
            empty_text_output = scorer.score_dropped([range(scorer.word_count)], metric.mask).item()
            values[full_drop_keys[metric.name]] = scorer.probability - empty_text_output
    return values


def build_metric_row(explanation: Explanation, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return one row for `build_metric_table`, from the `values` of `evaluate_explanation`. None becomes NaN."""
    row = {
        "id": compute_hash(explanation.text) if explanation.id is None else explanation.id,
        "method": explanation.method,
        "words": len(explanation.seen),
        "probability": explanation.probability,
        "calls": explanation.calls,
    }
    if unseen_count := len(explanation.truncated):
        row["unseen"] = unseen_count
    for name, value in values.items():
        if not name.endswith(LEVEL_SUFFIX):
            row[name] = math.nan if value is None else value
    return row


def build_metric_table(rows: Sequence[dict[str, Any]], metrics: Sequence[Metric], protocol: str) -> pd.DataFrame:
    """Return `rows` from `build_metric_row` as a table, with each degradation also normalized within its method."""
    import pandas as pd

    table = pd.DataFrame(rows, columns=None if rows else ["id", "method", *(metric.name for metric in metrics)])
    if "unseen" in table:
        unseen_counts = table.pop("unseen").fillna(0).astype(int)
        table.insert(list(table).index("calls") + 1, "unseen", unseen_counts)
    for name, key in _get_full_drop_keys(metrics).items():
        if key in table:
            mean_full_drop = table.pop(key).groupby(table["method"]).transform("mean")
            table[f"{name}_normalised"] = table[name] / mean_full_drop.where(mean_full_drop > 0)
    table.attrs = {"rounding": ROUNDING, "protocol": protocol}
    return table


def _validate_run(run: Iterable[object], method_name: str | None) -> Iterator[Explanation]:
    """Yield the explanations of `run`, with `method_name` as their method unless that is None."""
    for explanation in run:
        if not isinstance(explanation, Explanation):
            raise InputError(f"`explanations` must hold results of hexp.explain, got a {type(explanation).__name__}.")
        yield explanation if method_name is None else replace(explanation, method=method_name)


def _match_rationales(
    explanations: Iterable[Explanation], rationales: Rationales | None
) -> Iterator[tuple[Explanation, Rationale]]:
    """Yield each explanation with its rationale."""
    if rationales is not None and not isinstance(rationales, Mapping):
        explanations = list(explanations)
        rationales = to_list(rationales, "rationales")
        if len(explanations) != len(rationales):
            raise InputError(
                f"There are {len(explanations)} explanations and {len(rationales)} rationales. Pass one for each, or "
                "a dict by id or by text."
            )
    for index, explanation in enumerate(explanations):
        if not isinstance(rationales, Mapping):
            yield explanation, None if rationales is None else rationales[index]
            continue
        key = explanation.text if explanation.text in rationales else explanation.id
        if key not in rationales:
            raise InputError(
                f"`rationales` has neither the id {explanation.id!r} nor its text. Use None for a text without one."
            )
        yield explanation, rationales[key]


def evaluate(
    model: Classifier,
    explanations: Explanation | Iterable[Explanation] | Mapping[str, Iterable[Explanation]],
    metrics: str | Sequence[str] | None = None,
    *,
    k: int | Sequence[int] | None = None,
    mask: str | None = None,
    replacement: str | None = None,
    protocol: str = "default",
    rationales: Rationales | None = None,
    allow_other_model: bool = False,
) -> pd.DataFrame:
    """Measure how faithful explanations are to their model.

    Args:
        model: The classifier that was explained.
        explanations: One explanation, several, or a dict of runs whose keys become the ``method`` column.
        metrics: Names such as ``aopc_pad_10``, ``sufficiency`` or ``cohesion``; see ``docs/metrics.md``. The default
            is AOPC at 10% and 20% with each mask, comprehensiveness and sufficiency.
        k: Percentages of the words, for metrics whose names have none.
        mask: The mask mode, for metrics whose names have none.
        replacement: A string that takes the place of the pad token, for a model that has none.
        protocol: ``paper`` keeps whichever of HE-LIME's layers, or of LIME's runs, is best on the metric.
        rationales: The words that people marked, which adds the columns ``auprc`` and ``token_f1``. Pass a list with
            one for each text, or a dict by id or text. Each is a 0 or 1 for every word, or (start, end) character
            spans, or None.
        allow_other_model: Accept a `model` that is not the one that was explained.

    Returns:
        A row for each explanation, and a column for each metric.

    Raises:
        InputError: An argument is invalid, or `model` is not the model that was explained.
    """
    check_model(model)
    check_choice("protocol", protocol, PROTOCOLS)
    parsed_metrics = parse_metrics(model, metrics, k, mask, replacement)
    if isinstance(explanations, Explanation):
        explanations = [explanations]
    runs = explanations.items() if isinstance(explanations, Mapping) else [(None, explanations)]
    total = len(explanations) if isinstance(explanations, Sequence) else None

    def measure_explanation(explanation: Explanation, run: ModelRunner) -> tuple[MetricValues, Scorer]:
        scorer = _create_scorer(model, explanation, replacement, run=partial(run, model))
        return _compute_metrics(explanation, scorer, parsed_metrics, protocol), scorer

    pairs = (pair for name, run in runs for pair in _match_rationales(_validate_run(run, name), rationales))
    rows = []
    with model.backend.assume_unchanged(), show_progress("evaluating", total, "text") as advance:
        for chunk in batched(pairs, _TEXTS_PER_CHUNK):
            chunk_explanations = [explanation for explanation, _ in chunk]
            functions = [partial(measure_explanation, explanation) for explanation in chunk_explanations]
            results = list(iter_with_shared_batches([functions]))
            if parsed_metrics and not allow_other_model:
                check_same_model(
                    model,
                    chunk_explanations,
                    context="Cannot evaluate",
                    advice="To measure the explanations against this model, pass allow_other_model=True.",
                    outputs=np.array([scorer.original_outputs for _, scorer in results]),
                )
            for (explanation, rationale), (values, _) in zip(chunk, results):
                agreement = {} if rationales is None else compute_agreement(explanation, rationale)
                rows.append(build_metric_row(explanation, values | agreement))
            advance(len(chunk))
    return build_metric_table(rows, parsed_metrics, protocol)
