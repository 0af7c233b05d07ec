"""A published claim, and the verdict that follows from the paired 95% interval of our difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from hexp.experiments.reporting.aggregation import iterate_settings, pivot_methods
from hexp.experiments.reporting.metadata import get_metric_info, get_published_value
from hexp.metrics.bootstrap import Interval, bootstrap_interval

EQUIVALENCE_MARGIN = 0.02
"""Smaller differences in probability or accuracy are practically equivalent.

It must be no smaller than the standard deviation between training seeds, which ``training-seeds`` measures.
"""
LOG_ODDS_MARGIN = 0.3
"""The same margin for metrics whose unit is log-odds."""
REPRODUCED_FRACTION = 2 / 3
"""The fraction of the published difference that counts as reproducing it."""
MIN_TEXT_COUNT = 10
"""A bootstrap interval over fewer texts is too narrow to support a verdict."""


class Verdict(StrEnum):
    REPRODUCED = "reproduced"
    SMALLER = "holds, but smaller"
    NO_DIFFERENCE = "no difference"
    REVERSED = "reversed"
    NOT_COMPARABLE = "not comparable"
    INCONCLUSIVE = "inconclusive"


POSITIVE_VERDICTS = (Verdict.REPRODUCED, Verdict.SMALLER)
NEGATIVE_VERDICTS = (Verdict.NO_DIFFERENCE, Verdict.REVERSED)


class Ceiling(NamedTuple):
    """The row whose mean is about the highest score that our model allows, and what that mean is."""

    method: str
    metric: str
    description: str


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A paper's claim that `method` is better than every one of `baselines`.

    Attributes:
        metrics: Alternative definitions of the metric. A setting's headline is the first for which it has rows.
        baselines: All our versions of the baselines. The claim is judged against the strongest that has rows.
        control: The positive control: a method, and the method or constant that it is known to beat.
        ceiling: If its mean is below the published score of `method`, our model cannot test the claim.
        is_non_inferiority: The claim is only that `method` is not worse by more than the margin.
        pooled_networks: The models whose settings the summary pools into one verdict.
    """

    text: str
    metrics: tuple[str, ...]
    method: str
    baselines: tuple[str, ...]
    control: tuple[str, str | float]
    ceiling: Ceiling | None = None
    is_non_inferiority: bool = False
    pooled_networks: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The verdict on a claim in one setting, or in several pooled.

    Attributes:
        setting: The keys of the data set and the model. None if pooled.
        baseline: The key of the strongest baseline. None if pooled.
        published: The published difference, or NaN. Like `difference`, it is positive if it favours the claim.
        reason: What a reader needs to know besides the interval, to follow the verdict.
        components: The evaluations that are pooled.
    """

    metric: str
    setting: tuple[str, str] | None
    baseline: str | None
    published: float
    difference: Interval
    verdict: Verdict
    reason: str = ""
    components: Sequence[Evaluation] = ()


def get_margin(metric: str) -> float:
    return LOG_ODDS_MARGIN if get_metric_info(metric).is_log_odds else EQUIVALENCE_MARGIN


def classify_difference(difference: Interval, published: float, margin: float) -> Verdict:
    """Return the verdict on a claim of superiority. `published` is NaN if the paper gives no value."""
    is_positive = difference.low > 0
    if is_positive and published > 0 and difference.mean >= REPRODUCED_FRACTION * published:
        return Verdict.REPRODUCED
    if -margin <= difference.low and difference.high <= margin:
        return Verdict.NO_DIFFERENCE
    if is_positive:
        return Verdict.SMALLER if published > 0 else Verdict.REPRODUCED
    return Verdict.REVERSED if difference.high < -margin else Verdict.INCONCLUSIVE


def classify_non_inferiority(difference: Interval, margin: float) -> Verdict:
    """Return the verdict on a claim that the difference is above `-margin`."""
    if difference.low >= -margin:
        return Verdict.REPRODUCED
    return Verdict.REVERSED if difference.high < -margin else Verdict.INCONCLUSIVE


def evaluate_claim(claim: Claim, metric: str, values: pd.DataFrame) -> list[Evaluation]:
    """Evaluate `claim` on one of its metrics.

    Args:
        values: A loader's output.

    Returns:
        An evaluation for each setting that has the method and a baseline, and then the pooled one, if any.
    """
    evaluations = []
    pooled_pairs = []
    pooled_evaluations = []
    for data, network, rows in iterate_settings(values):
        paired = _pair_texts(claim, metric, (data, network), rows)
        if paired is not None:
            baseline, pairs = paired
            evaluations.append(_evaluate_pairs(claim, metric, pairs, setting=(data, network), baseline=baseline))
            if network in claim.pooled_networks:
                pooled_pairs.append(pairs.assign(data=data).reset_index())
                pooled_evaluations.append(evaluations[-1])
    if len(pooled_pairs) > 1:
        # Models share their texts, so each distinct text is one observation.
        pairs = pd.concat(pooled_pairs).groupby(["data", "example"]).mean()
        evaluations.append(_evaluate_pairs(claim, metric, pairs, components=pooled_evaluations))
    return evaluations


def _pair_texts(
    claim: Claim, metric: str, setting: tuple[str, str], rows: pd.DataFrame
) -> tuple[str, pd.DataFrame] | None:
    """Return the strongest baseline, and a row for each text that the method and all baselines with rows share."""
    sign = -1 if get_metric_info(metric).lower_is_better else 1
    control_method, control_baseline = claim.control
    methods = [claim.method, *claim.baselines, control_method, str(control_baseline)]
    scores = sign * pivot_methods(rows, metric, methods)
    baselines = [baseline for baseline in claim.baselines if scores[baseline].notna().any()]
    scores = scores.dropna(subset=[claim.method, *baselines])
    if not baselines or scores.empty:
        return None
    strongest = str(scores[baselines].mean().idxmax())
    published = pd.Series({method: sign * get_published_value(*setting, method, metric) for method in scores})
    control_reference = scores[control_baseline] if isinstance(control_baseline, str) else sign * control_baseline
    pairs = pd.DataFrame(
        {
            "difference": scores[claim.method] - scores[strongest],
            "control": scores[control_method] - control_reference,
            "published_difference": published[claim.method] - published[list(claim.baselines)].max(),
            "published_score": published[claim.method],
            "ceiling": math.nan,
        }
    )
    if claim.ceiling is not None:
        pairs["ceiling"] = pivot_methods(rows, claim.ceiling.metric, [claim.ceiling.method])[claim.ceiling.method]
    return strongest, pairs


def _evaluate_pairs(
    claim: Claim,
    metric: str,
    pairs: pd.DataFrame,
    *,
    setting: tuple[str, str] | None = None,
    baseline: str | None = None,
    components: Sequence[Evaluation] = (),
) -> Evaluation:
    difference = bootstrap_interval(pairs["difference"])
    means = pairs.mean()
    published = pairs["published_difference"].mean(skipna=False)
    if claim.is_non_inferiority:
        verdict = classify_non_inferiority(difference, get_margin(metric))
    else:
        verdict = classify_difference(difference, published, get_margin(metric))

    reason = ""
    if difference.n < MIN_TEXT_COUNT:
        verdict = Verdict.INCONCLUSIVE
        reason = f"fewer than {MIN_TEXT_COUNT} texts"
    elif verdict not in POSITIVE_VERDICTS and claim.ceiling and means["ceiling"] < means["published_score"]:
        verdict = Verdict.NOT_COMPARABLE
        reason = (
            f"{claim.ceiling.description} is {means['ceiling']:.3f}, "
            f"so our model is unlikely to reach the published {means['published_score']:.3f}"
        )
    elif verdict in NEGATIVE_VERDICTS and not _is_significant(pairs["control"]):
        verdict = Verdict.INCONCLUSIVE
        has_control = pairs["control"].notna().any()
        reason = "these texts do not show the positive control" if has_control else "the positive control was not run"
    elif verdict == Verdict.INCONCLUSIVE and difference.high < 0:
        reason = "below zero, but possibly within the margin"
    return Evaluation(
        metric=metric,
        setting=setting,
        baseline=baseline,
        published=published,
        difference=difference,
        verdict=verdict,
        reason=reason,
        components=components,
    )


def _is_significant(differences: pd.Series) -> bool:
    interval = bootstrap_interval(differences)
    return interval.n >= MIN_TEXT_COUNT and interval.low > 0
