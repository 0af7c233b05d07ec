"""Verdicts on constructed values, whose intervals can be worked by hand."""

import math
from copy import replace

import numpy as np
import pandas as pd
import pytest

from hexp.experiments.reporting.claims import (
    Ceiling,
    Claim,
    classify_difference,
    classify_non_inferiority,
    evaluate_claim,
)
from hexp.metrics.bootstrap import Interval

CLAIM = Claim(text="", metrics=("aopc_mean",), method="he-loo", baselines=("loo",), control=("loo", "random"))
PUBLISHED_DIFFERENCE = (0.439 + 0.590 + 0.429 + 0.563 - 0.348 - 0.433 - 0.346 - 0.420) / 4


def build_values(scores_by_method, metric="aopc_mean", data="sst2", network="bert-base"):
    rows = [
        (data, network, method, metric, str(index), score)
        for method, scores in scores_by_method.items()
        for index, score in enumerate(scores)
    ]
    return pd.DataFrame(rows, columns=["data", "network", "method", "metric", "example", "value"])


def alternate(mean, deviation, count=100):
    """Return values with exactly this mean and standard deviation."""
    return mean + deviation * (-1.0) ** np.arange(count)


def evaluate(values, claim=CLAIM):
    return evaluate_claim(claim, claim.metrics[0], values)[-1]


@pytest.mark.parametrize(
    ("low", "mean", "high", "published", "expected"),
    [
        (0.01, 0.061, 0.11, 0.09, "reproduced"),
        (0.01, 0.059, 0.11, 0.09, "holds, but smaller"),
        (0.01, 0.03, 0.05, math.nan, "reproduced"),
        (0.004, 0.008, 0.012, 0.009, "reproduced"),
        (0.004, 0.008, 0.012, 0.09, "no difference"),
        (0.004, 0.008, 0.012, math.nan, "no difference"),
        (-0.02, 0.0, 0.02, 0.09, "no difference"),
        (-0.002, -0.001, -0.0005, 0.09, "no difference"),
        (-0.05, -0.03, -0.021, 0.09, "reversed"),
        (-0.05, -0.03, -0.019, 0.09, "inconclusive"),
        (0.0, 0.1, 0.2, 0.09, "inconclusive"),
        (-0.01, 0.005, 0.021, 0.09, "inconclusive"),
    ],
)
def test_classify_difference_follows_the_rules(low, mean, high, published, expected):
    assert classify_difference(Interval(mean, low, high, 100), published, margin=0.02) == expected


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-0.019, -0.001, "reproduced"),
        (0.03, 0.05, "reproduced"),
        (-0.03, -0.01, "inconclusive"),
        (-0.05, -0.021, "reversed"),
    ],
)
def test_classify_non_inferiority_compares_with_the_negative_margin(low, high, expected):
    assert classify_non_inferiority(Interval((low + high) / 2, low, high, 100), margin=0.02) == expected


def test_evaluate_claim_pairs_the_texts():
    """The texts differ far more than the methods do, so an unpaired interval would include zero."""
    base = np.random.default_rng(0).uniform(-3, 3, 100)
    evaluation = evaluate(build_values({"loo": base, "he-loo": base + alternate(0.05, 0.1)}))

    half_width = 1.96 * 0.1 / math.sqrt(100)
    assert evaluation.difference == pytest.approx((0.05, 0.05 - half_width, 0.05 + half_width, 100), abs=0.003)
    assert evaluation.published == pytest.approx(PUBLISHED_DIFFERENCE)
    assert evaluation.verdict == "holds, but smaller"


@pytest.mark.parametrize(("difference", "negative_verdict"), [(0.0, "no difference"), (-0.1, "reversed")])
def test_evaluate_claim_requires_the_positive_control_on_the_same_texts(difference, negative_verdict):
    scores = {"he-loo": alternate(difference, 0.01, 20), "loo": np.zeros(200)}
    visible_on_all_texts = np.full(200, -0.3)
    visible_only_on_other_texts = np.r_[alternate(0, 0.3, 20), np.full(180, -0.3)]

    assert evaluate(build_values({**scores, "random": visible_on_all_texts})).verdict == negative_verdict
    assert evaluate(build_values(scores)).verdict == "inconclusive"
    evaluation = evaluate(build_values({**scores, "random": visible_only_on_other_texts}))
    assert evaluation.verdict == "inconclusive"
    assert "positive control" in evaluation.reason


def test_evaluate_claim_is_inconclusive_on_too_few_texts():
    assert evaluate(build_values({"he-loo": alternate(0.5, 0.01, 8), "loo": np.zeros(8)})).verdict == "inconclusive"


def test_evaluate_claim_uses_the_strongest_version_of_the_baseline():
    claim = replace(CLAIM, baselines=("hedge", "hedge (by removal)", "hedge (by padding)"))
    scores = {"he-loo": alternate(0.5, 0.01), "hedge": np.full(100, 0.2), "hedge (by removal)": np.full(100, 0.45)}
    evaluation = evaluate(build_values(scores), claim)

    assert (evaluation.baseline, evaluation.verdict) == ("hedge (by removal)", "holds, but smaller")
    assert evaluation.difference.mean == pytest.approx(0.05)
    assert evaluation.published == pytest.approx((2.021 - 1.591) / 4)


def test_evaluate_claim_reverses_the_sign_if_lower_is_better():
    claim = replace(CLAIM, metrics=("sufficiency_del",), method="sffa", baselines=("lime", "integrated-gradients"))
    scores = {"sffa": alternate(0.0, 0.01), "lime": np.full(100, 0.05), "integrated-gradients": np.full(100, 0.3)}
    evaluation = evaluate(build_values(scores, "sufficiency_del", "ag_news", "cnn-paper"), claim)

    assert (evaluation.baseline, evaluation.verdict) == ("lime", "reproduced")
    assert evaluation.difference.mean == pytest.approx(0.05)
    assert evaluation.published == pytest.approx(0.044 + 0.021)


def test_evaluate_claim_resamples_distinct_texts_when_pooling():
    """Two models with equal values on the same texts add no information, so the interval must not shrink."""
    scores = {"he-loo": alternate(0.05, 0.1), "loo": np.zeros(100)}
    values = pd.concat(build_values(scores, network=network) for network in ("first", "second"))
    claim = replace(CLAIM, pooled_networks=("first", "second"))
    first, second, pooled = evaluate_claim(claim, "aopc_mean", values)

    assert pooled.difference == pytest.approx(first.difference)
    assert pooled.components == [first, second]
    with_other_texts = pd.concat([values, build_values(scores, data="mnli", network="first")])
    assert evaluate(with_other_texts, claim).difference.n == 200


@pytest.mark.parametrize(("probability", "expected"), [(0.5, "not comparable"), (0.51, "reversed")])
def test_evaluate_claim_is_not_comparable_if_the_published_score_is_unreachable(probability, expected):
    """The published mean AOPC of HE-LOO on SST-2 is 0.505."""
    claim = replace(CLAIM, ceiling=Ceiling("loo", "probability", "the mean probability"))
    scores = build_values({"he-loo": alternate(0.2, 0.01), "loo": np.full(100, 0.3), "random": np.zeros(100)})
    probabilities = build_values({"loo": np.full(100, probability)}, "probability")

    assert evaluate(pd.concat([scores, probabilities]), claim).verdict == expected


def test_evaluate_claim_skips_a_setting_without_a_baseline():
    assert evaluate_claim(CLAIM, "aopc_mean", build_values({"he-loo": np.ones(20)})) == []


@pytest.mark.parametrize("metric", ["sufficiency", "sufficiency_del_20", "log_odds_zero_20", "log_ratio_pad_10"])
def test_lower_is_better_for_every_metric_of_such_a_kind(metric):
    scores = {"he-loo": alternate(1.5, 0.1), "loo": alternate(1, 0.2), "random": alternate(3, 0.1)}
    assert evaluate(build_values(scores, metric), replace(CLAIM, metrics=(metric,))).verdict == "reversed"
