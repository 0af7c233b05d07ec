import copy

import numpy as np
import pandas as pd
import pytest

import hexp
from hexp.metrics.bootstrap import bootstrap_interval
from hexp.metrics.evaluation import estimate_text_calls
from hexp.metrics.faithfulness import Metric
from tests.toys import load_toy_model, make_numbered_text, score_by_hash, score_by_keywords


def test_evaluate_names_the_methods_after_the_keys_of_a_dict():
    model = load_toy_model(score_by_keywords)
    explanations = [hexp.explain(model, "good day", "loo")]
    assert hexp.evaluate(model, {"a": explanations, "b": explanations})["method"].tolist() == ["a", "b"]


def test_evaluate_shares_batches_between_texts_without_changing_values():
    model = load_toy_model(score_by_hash)
    explanations = [hexp.explain(model, make_numbered_text(word_count), "loo") for word_count in range(1, 71)]
    expected = pd.concat([hexp.evaluate(model, explanation) for explanation in explanations], ignore_index=True)
    model.function.batches.clear()
    pd.testing.assert_frame_equal(hexp.evaluate(model, explanations), expected)
    assert len(model.function.batches) <= 8


@pytest.mark.parametrize("other_probability", [lambda text: 0.5, lambda text: 0.99 * score_by_keywords(text)])
def test_evaluate_rejects_another_function_unless_allowed(other_probability):
    explanation = hexp.explain(load_toy_model(score_by_keywords), "good day", "loo")
    other_model = load_toy_model(other_probability)
    with pytest.raises(hexp.InputError, match="allow_other_model=True"):
        hexp.evaluate(other_model, explanation)
    table = hexp.evaluate(other_model, explanation, "aopc_del_50", allow_other_model=True)
    assert table["aopc_del_50"].item() == pytest.approx(other_probability("good day") - other_probability("day"))


def test_evaluate_rejects_other_weights_with_the_same_prediction(networks):
    model = networks["cnn"]
    explanation = hexp.explain(model, "good film", "loo")
    other_model = copy.deepcopy(model)
    assert len(hexp.evaluate(other_model, explanation)) == 1
    other_model = copy.deepcopy(model)
    other_model.backend.head.bias.data += 1
    with pytest.raises(hexp.InputError, match="weights"):
        hexp.evaluate(other_model, explanation)


def test_evaluate_rejects_what_is_not_an_explanation():
    with pytest.raises(hexp.InputError, match="got a str"):
        hexp.evaluate(load_toy_model(score_by_hash), {"loo": ["good day"]})


def test_estimate_text_calls_adds_the_metrics_to_the_method():
    metrics = [Metric.parse("aopc_del_10_20"), Metric.parse("cohesion")]
    assert estimate_text_calls("he-loo", 6, metrics=metrics) == 32 + 2 + 100
    assert estimate_text_calls("lime", 20, {"samples": 50, "seed": 1}) == 50
    assert estimate_text_calls(lambda value, count: None, 20) == 21


def test_bootstrap_interval_matches_the_normal_approximation():
    sample = np.random.default_rng(0).normal(3, 2, 400)
    half_width = 1.96 * sample.std() / 20
    expected = (sample.mean(), sample.mean() - half_width, sample.mean() + half_width, 400)
    assert bootstrap_interval([*sample, np.nan]) == pytest.approx(expected, abs=0.02)


def test_summarize_pairs_differences_by_id():
    scores = np.random.default_rng(0).normal(0, 10, 30)
    baseline = pd.DataFrame({"id": range(30), "method": "a", "score": scores})
    reversed_subset = baseline.assign(method="b", score=scores + 0.5).iloc[:4:-1]
    summary = hexp.summarize(pd.concat([baseline, reversed_subset]), against="a")
    assert summary.loc["b", "score"].tolist() == pytest.approx([0.5, 0.5, 0.5, 25])


def test_evaluate_normalizes_each_degradation_by_its_own_mask():
    model = load_toy_model(lambda text: 0.3 + 0.5 * ("good" in text) + 0.1 * ("_" in text))
    explanation = hexp.explain(model, "a good day", "loo")
    metrics = ["degradation_del", "degradation_pad"]
    table = hexp.evaluate(model, explanation, metrics, replacement="_")
    denominators = [(table[name] / table[f"{name}_normalised"]).item() for name in metrics]
    assert denominators == pytest.approx([0.8 - 0.3, 0.8 - 0.4])
