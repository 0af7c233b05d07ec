import math
from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.metrics.faithfulness import Metric, scatter_group
from hexp.scoring import Scorer
from tests.toys import (
    create_scorer,
    load_game_model,
    load_toy_model,
    make_numbered_text,
    make_random_game,
    score_by_hash,
    score_by_keywords,
    score_worked_example,
)


def compute_metric(model, explanation, metric, **options):
    return hexp.evaluate(model, [explanation], [metric], **options)[metric].item()


# Leave-one-out ranks the worked example's words 0, 2, 1, 3, 4, and p(all) is 0.88.
@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("aopc_del_20", 0.88 - 0.32),
        ("aopc_del_1", 0.88 - 0.32),
        ("aopc_del_30", 0.88 - 0.40),
        ("aopc_del_21", 0.88 - 0.32),
        ("aopc_del_21_ceil", 0.88 - 0.40),
        ("aopc_del_20_ceil", 0.88 - 0.32),
        ("comprehensiveness_del_20_40", 0.88 - (0.32 + 0.40) / 2),
        ("sufficiency_del_20_40", 0.88 - (0.40 + 0.60) / 2),
        ("log_odds_del_2w", math.log(0.4 / 0.6) - math.log(0.88 / 0.12)),
        ("log_ratio_del_20", math.log(0.32 / 0.88)),
    ],
)
def test_top_k_metrics_match_hand_worked_values(metric, expected):
    model = load_game_model(score_worked_example)
    assert compute_metric(model, hexp.explain(model, make_numbered_text(5), "loo"), metric) == pytest.approx(
        expected, abs=1e-4
    )


def test_mask_and_k_come_from_the_name_or_from_arguments():
    model = load_toy_model(lambda text: {"_ b": 0.5, "b": 0.2}.get(text, 0.9))
    explanation = hexp.explain(model, "a b", "loo")
    assert compute_metric(model, explanation, "aopc_pad_50", replacement="_") == pytest.approx(0.4)
    assert compute_metric(model, explanation, "aopc", mask="del", k=50) == pytest.approx(0.7)
    with pytest.raises(hexp.InputError, match="no pad token"):
        compute_metric(model, explanation, "aopc_pad_50")


@pytest.mark.parametrize("name", ["aopk", "aopc_pad_0", "aopc_200", "cohesion_20", "aopcw", "aopc_5w_ceil"])
def test_metric_parse_rejects_an_invalid_name(name):
    with pytest.raises(hexp.InputError):
        Metric.parse(name)


def test_metric_from_function_receives_the_explanation_and_scorer():
    model = load_game_model(score_worked_example)
    explanation = hexp.explain(model, make_numbered_text(5), "loo")
    metric = Metric.from_function("rest", lambda explanation, scorer: scorer.score_dropped([explanation.select(1)])[0])
    assert metric.compute(explanation, Scorer.from_explanation(model, explanation)) == pytest.approx(0.32)


def test_degradation_matches_a_hand_worked_value():
    # Only the first of ten words matters. One order removes it at the first step, and the other at the last.
    model = load_game_model(lambda kept: 0.3 + 0.6 * (0 in kept))
    table = hexp.evaluate(model, hexp.explain(model, make_numbered_text(10), "loo"), "degradation", mask="del")
    assert table[["degradation", "degradation_normalised"]].iloc[0].tolist() == pytest.approx([0.54, 0.9])


@given(st.integers(2, 12), st.integers(0, 99))
def test_degradation_changes_sign_when_the_ranking_is_reversed(word_count, seed):
    model = load_game_model(make_random_game(word_count, seed))
    explanation = hexp.explain(model, make_numbered_text(word_count), "random")
    negated = replace(explanation, word_scores=tuple(-score for score in explanation.word_scores))
    expected = -compute_metric(model, explanation, "degradation_del")
    assert compute_metric(model, negated, "degradation_del") == pytest.approx(expected)


def test_cohesion_is_zero_only_if_the_model_ignores_word_order():
    text = "it is not good at all"
    bag_of_words = load_toy_model(score_by_keywords)
    assert compute_metric(bag_of_words, hexp.explain(bag_of_words, text, "hedge"), "cohesion") == 0
    bigram_model = load_toy_model(lambda text: 0.9 if "not good" in text else 0.1)
    assert compute_metric(bigram_model, hexp.explain(bigram_model, text, "he-loo"), "cohesion") > 0.6


def test_cohesion_is_nan_without_a_group():
    model = load_toy_model(score_by_hash)
    assert math.isnan(compute_metric(model, hexp.explain(model, "a b", "loo"), "cohesion"))


@given(st.integers(0, 999))
def test_scatter_group_moves_only_the_group_within_each_text(seed):
    group = (12, 13, 14)
    order = scatter_group(16, group, boundary=13, rng=np.random.default_rng(seed)).tolist()
    assert [word for word in order if word not in group] == [*range(12), 15]
    assert sorted(order[:13]) == list(range(13))


def test_score_reordered_moves_all_tokens_of_a_word(distilbert):
    output = create_scorer(distilbert, "unwatchably good film", target=1).score_reordered([np.array([2, 1, 0])])
    assert output == pytest.approx(distilbert.predict(["film good unwatchably"])[:, 1], rel=1e-4)


@pytest.mark.parametrize(("method", "options"), [("he-lime", {}), ("lime", {"runs": 10})])
def test_paper_protocol_keeps_the_best_level(method, options):
    probability = make_random_game(10, 4)
    model = load_game_model(probability)
    explanation = hexp.explain(model, make_numbered_text(10), method, samples=15, target="yes", **options)

    def compute_aopc(level):
        return explanation.probability - probability(set(range(10)) - set(explanation.select(3, level=level)))

    by_level = [compute_aopc(level) for level in range(10)]
    assert len(set(by_level)) > 1
    assert compute_metric(model, explanation, "aopc_del_30", protocol="paper") == pytest.approx(max(by_level))
    assert compute_metric(model, explanation, "aopc_del_30") == pytest.approx(compute_aopc(None))


def test_scatter_group_treats_the_second_text_of_a_pair_like_a_single_text():
    rng = np.random.default_rng(0)
    in_pair = np.mean([scatter_group(38, (30, 31), 30, rng)[30:].argsort() for _ in range(2000)], axis=0)
    alone = np.mean([scatter_group(8, (0, 1), None, rng).argsort() for _ in range(2000)], axis=0)
    assert in_pair == pytest.approx(alone, abs=0.3)
