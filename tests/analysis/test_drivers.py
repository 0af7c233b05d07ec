import math
from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hexp
from hexp.analysis.drivers import aggregate_drivers
from hexp.runs.records import load_records
from tests.analysis.corpus import (
    GOLD_LABELS,
    TEXTS,
    TOPIC_TEXTS,
    build_explanation,
    build_model,
    build_suppressor_model,
)


def get_rows(table, *columns):
    return table[list(columns)].round(1).values.tolist()


def test_drivers_pools_case_punctuation_and_both_classes_of_a_binary_model(run):
    table = hexp.drivers(run)
    assert get_rows(table, "class", "reason", "effect", "texts", "mean_effect", "conclusive") == [
        ["yes", "good", 10, 4, 2.5, True],
        ["no", "webform", 15, 3, 5, False],
        ["no", "bad", 2, 2, 1, False],
    ]
    assert table["rows"][0][0] == 1
    assert table["phrase"].tolist() == ["good", "webform", "bad"]
    assert set(table["unit"]) == {"log-odds"}


def test_drivers_accepts_a_list_and_a_directory(tmp_path):
    run = hexp.explain_many(build_model(-5), TEXTS, "loo", out=tmp_path)
    table = hexp.drivers(run)
    assert set(table["unit"]) == {"loo score"}
    assert table.equals(hexp.drivers(list(run)))
    assert table.equals(hexp.drivers(tmp_path))


def test_drivers_ranks_a_strong_effect_against_a_class_above_a_frequent_weak_word():
    explanations = [build_explanation([("the", 0.3), ("x", 0.0)]) for _ in range(100)]
    explanations += [build_explanation([(tag, -2.0)]) for tag in ("(AP)", "AP", "AP,", "ap", "“AP”")]
    assert get_rows(hexp.drivers(explanations), "class", "phrase", "effect", "texts") == [
        ["a", "AP", -10, 5],
        ["a", "the", 30, 100],
    ]


def test_drivers_finds_a_word_that_keeps_every_text_out_of_a_class(tmp_path):
    run = hexp.explain_many(build_suppressor_model(), TOPIC_TEXTS, out=tmp_path)
    assert "c" not in {explanation.target for explanation in run}
    table = hexp.drivers(tmp_path)
    assert get_rows(table, "class", "reason", "mean_effect", "texts")[0] == ["c", "tag", -9, 8]
    assert table.equals(hexp.drivers(list(run)))


def test_drivers_lists_each_words_strongest_class_before_any_repeated_word():
    explanations = [
        build_explanation([(word, effect)], target)
        for word, target, effect in [("x", "a", 5.0), ("x", "b", -4.0), ("y", "a", 1.0)] * 5
    ]
    assert get_rows(hexp.drivers(explanations), "reason", "class") == [["x", "a"], ["y", "a"], ["x", "b"]]


def test_drivers_keeps_to_the_class_that_was_chosen_as_target():
    assert set(hexp.drivers(hexp.explain_many(build_suppressor_model(), TOPIC_TEXTS, target="a"))["class"]) == {"a"}


def test_drivers_of_errors_finds_a_word_that_counts_against_the_gold_class():
    run = hexp.explain_many(build_suppressor_model(), [f"vote tag rain day{day}" for day in range(5)], labels=["c"] * 5)
    assert get_rows(hexp.drivers(run, errors=True), "class", "reason", "mean_effect")[0] == ["c", "tag", -9]


@given(st.lists(st.floats(0.01, 50), min_size=1, max_size=8))
def test_drivers_interval_is_students_t_with_an_added_zero(effects):
    (driver,) = hexp.drivers([build_explanation([("word", effect)]) for effect in effects]).itertuples()
    low, high = stats.ttest_1samp([*effects, 0], 0).confidence_interval()
    assert (driver.low, driver.high) == pytest.approx((low, high))
    assert driver.low < driver.mean_effect < driver.high
    assert driver.conclusive == (low > 0)
    assert len(effects) > 3 or not driver.conclusive


def test_drivers_marks_few_words_of_random_effect_as_conclusive():
    rng = np.random.default_rng(0)
    explanations = [build_explanation([(f"w{index}", rng.normal()) for index in range(400)]) for _ in range(8)]
    assert hexp.drivers(explanations)["conclusive"].mean() < 0.07


def test_drivers_counts_a_word_inside_groups_and_lists_recurring_groups():
    reasons = (hexp.Reason((0, 1), -3.0, -4.0),)
    explanations = [build_explanation([("not", -2.0), (word, -1.0)], reasons=reasons) for word in ["good"] * 3 + ["ok"]]
    assert sorted(get_rows(hexp.drivers(explanations), "reason", "effect", "texts")) == [
        ["good", -3, 3],
        ["not", -8, 4],
        ["not good", -9, 3],
        ["ok", -1, 1],
    ]
    table = aggregate_drivers(load_records(explanations), errors=False).set_index("reason")
    assert table["positions"]["not good"] == [(0, 1)] * 3
    assert table["positions"]["ok"] == [(1,)]


def test_drivers_keeps_units_apart_that_cannot_be_converted():
    contrast = build_explanation([("word", 0.25)], scale="output", versus="b")
    explanations = [contrast, contrast, build_explanation([("word", 4.0)])]
    assert get_rows(hexp.drivers(explanations), "unit", "effect") == [["probability", 0.5], ["log-odds", 4]]


def test_drivers_converts_probabilities_only_if_the_run_also_has_log_odds():
    # From 0.5 to 0.9 is a change of log(9) in log-odds. With no change, the slope at 0.9 is 1 / 0.09.
    rising = build_explanation([("a", 0.3), ("b", 0.1)], scale="output")
    cancelling = build_explanation([("c", 0.09), ("d", -0.09)], scale="output")
    assert set(hexp.drivers([rising, cancelling])["unit"]) == {"probability"}
    table = hexp.drivers([rising, cancelling, build_explanation([("a", 1.0)])])
    assert set(table["unit"]) == {"log-odds"}
    expected = {"a": 1 + 0.75 * math.log(9), "b": 0.25 * math.log(9), "c": 1, "d": -1}
    assert dict(zip(table["reason"], table["effect"])) == pytest.approx(expected)


def test_drivers_counts_poor_fits_apart_and_skips_truncated_words():
    poor_fit = build_explanation([("word", 50.0), ("other", 9.0)], fidelity=0.2)
    table = hexp.drivers([poor_fit, build_explanation([("word", 1.0), ("truncated", math.nan)])])
    assert get_rows(table, "reason", "effect", "texts", "rows", "poor_fits") == [["word", 1, 1, [1], 1]]
    assert list(hexp.drivers([poor_fit])) == list(table)


@pytest.mark.parametrize("options", [{}, {"target": "gold"}, {"only": "errors"}], ids=str)
def test_drivers_of_errors_counts_the_correct_texts_with_the_word(options):
    run = hexp.explain_many(build_model(-5), TEXTS, labels=GOLD_LABELS, **options)
    table = hexp.drivers(run, errors=True)
    assert get_rows(table, "class", "reason", "effect", "texts", "right") == [["no", "webform", 10, 2, 1]]


def test_drivers_of_errors_reports_an_effect_against_the_gold_class_as_such():
    missed = build_explanation([("tag", -2.0), ("topic", 1.0)], target="a", predicted="b", gold="a")
    unrelated = build_explanation([("tag", 7.0)], target="c", predicted="b", gold="a")
    assert get_rows(hexp.drivers([missed, unrelated], errors=True), "class", "reason", "effect") == [["a", "tag", -2]]


def test_drivers_of_errors_uses_every_label_of_a_multi_label_model():
    fields = {"output": "multi-label", "predicted_labels": ("a", "b"), "gold_labels": ("a",)}
    explanations = [build_explanation([("x", 1.0)], "a", **fields), build_explanation([("y", 2.0)], "b", **fields)]
    assert get_rows(hexp.drivers(explanations, errors=True), "class", "reason") == [["b", "y"]]


def test_drivers_of_errors_requires_gold_labels_and_is_empty_without_errors():
    with pytest.raises(hexp.InputError, match="gold labels"):
        hexp.drivers(hexp.explain_many(build_model(0), TEXTS, "loo"), errors=True)
    run = hexp.explain_many(build_model(0), TEXTS, labels=GOLD_LABELS, only="errors")
    assert hexp.drivers(run, errors=True).empty
    assert hexp.drivers(run).empty


def test_drivers_separates_the_words_of_spans_by_their_different_neighbours():
    rng = np.random.default_rng(0)
    weights = dict.fromkeys("abcdefghij", 0.0) | {"spam": 1.0, "ham": -0.5}
    explanations = []
    for _ in range(60):
        spans = rng.permutation(list(weights)).reshape(3, 4).tolist()
        shares = [(word, sum(map(weights.get, span)) / 4) for span in spans for word in span]
        explanations.append(replace(build_explanation(shares), word_scores=(math.nan,) * 12))
    table = hexp.drivers(explanations).set_index("reason")
    assert table["mean_effect"].to_dict() == pytest.approx({word: weights[word] for word in table.index}, abs=0.1)
    assert table.index[table["conclusive"]].tolist() == ["spam", "ham"]
    assert table.loc["spam", "low"] < 1 < table.loc["spam", "high"]
