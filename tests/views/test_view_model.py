import copy
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import hexp
from hexp.scoring import Scorer
from hexp.summary import format_effect
from hexp.text import get_segments
from hexp.views import view_model
from hexp.views.view_model import Hierarchy, Legend
from tests.toys import (
    load_game_model,
    load_toy_model,
    make_numbered_text,
    make_random_game,
    score_by_hash,
    score_by_keywords,
)
from tests.views.helpers import create_long_hierarchy, create_span_tree, create_topic_model


def test_build_tree_has_one_layer_for_each_merge_with_the_last_on_top():
    explanation = hexp.explain(load_game_model(make_random_game(12, seed=0)), make_numbered_text(12), "he-loo")
    hierarchy = Hierarchy(explanation)
    tree = hierarchy.build_tree()
    assert not tree.is_top_down
    assert [row.number for row in tree.rows] == list(range(11, 0, -1))
    nodes = [node for row in reversed(tree.rows) for node in row.nodes]
    assert [hierarchy.get_positions(node) for node in nodes] == [group.positions for group in explanation.groups]
    assert [float(node.score) for node in nodes] == pytest.approx([g.score for g in explanation.groups], abs=0.005)


def test_build_tree_arranges_spans_by_depth_and_marks_a_change_of_label():
    tree = Hierarchy(create_span_tree()).build_tree()
    assert tree.is_top_down
    assert [(row.number, node.label, node.score, node.changes_label) for row in tree.rows for node in row.nodes] == [
        (0, "no", "+0.60", False),
        (1, "no", "+0.70", True),
        (2, "yes", "-0.50", False),
    ]
    assert [cell.node.label for cell in tree.words] == ["no", "no", "yes", "yes"]


def test_build_tree_limits_the_groups_of_a_long_text_and_says_so():
    hierarchy = Hierarchy(create_long_hierarchy(200))
    tree = hierarchy.build_tree()
    assert (len(tree.rows), len(tree.words)) == (10, 200)
    assert "10 of 199 groups shown" in tree.notes
    assert hierarchy.build_tree(max_groups=199).hidden_count == 0


@pytest.mark.parametrize(("method", "options"), [("he-loo", {}), ("he-lime", {"samples": 40}), ("he-fast", {})])
def test_build_levels_replays_to_the_levels_of_the_explanation(method, options):
    explanation = hexp.explain(load_game_model(make_random_game(6, seed=1)), make_numbered_text(6), method, **options)
    hierarchy = Hierarchy(explanation)
    scores_by_position = {}
    for nodes, level in zip(hierarchy.build_levels(), explanation.levels, strict=True):
        for node in nodes:
            positions = hierarchy.get_positions(node)
            scores_by_position.update(dict.fromkeys(positions, (positions, float(node.score))))
        assert dict(scores_by_position.values()) == pytest.approx(dict(zip(*level)), abs=0.005)


def test_build_bars_leads_from_the_empty_text_to_the_prediction():
    explanation = hexp.explain(load_toy_model(score_by_keywords), "not at all good")
    empty, reason, remainder, whole = view_model.build_bars(explanation)
    assert [bar.label for bar in (empty, reason, remainder)] == ["empty text", "not … good", "2 other words"]
    assert (empty.end, reason.start) == (explanation.baseline, explanation.baseline)
    assert (remainder.start, remainder.end, whole.end) == pytest.approx((reason.end, *[explanation.value] * 2))


def test_build_bars_formats_a_tiny_effect_without_an_exponent():
    explanation = hexp.explain(load_toy_model(score_by_keywords), "a good day", "loo")
    reasons = (hexp.Reason((1,), 2.0), hexp.Reason((0,), 3e-3), hexp.Reason((2,), -2e-9))
    bars = view_model.build_bars(copy.replace(explanation, reasons=reasons))
    assert [bar.value for bar in bars] == ["+2.00", "0.00", "0.00"]


@pytest.mark.parametrize("method", ["he-fast", "loo"])
def test_swap_target_equals_explaining_the_other_class(method):
    model = load_toy_model(score_by_keywords)
    for_yes, for_no = (hexp.explain(model, "not good", method, target=target) for target in ("yes", "no"))
    swapped = view_model.swap_target(for_yes, "no")
    assert (swapped.target, swapped.probability) == ("no", pytest.approx(for_no.probability))
    assert swapped.word_scores == pytest.approx(for_no.word_scores)
    swapped_bars, expected_bars = map(view_model.build_bars, (swapped, for_no))
    assert [(bar.label, format_effect(bar.end)) for bar in swapped_bars] == [
        (bar.label, format_effect(bar.end)) for bar in expected_bars
    ]


@pytest.mark.parametrize("output", ["single-label", "multi-label"])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("rain or goal", {}),
        (("vote now", "rain or goal"), {"fixed": "first"}),
        (" ".join(["rain", *"abcdefghijklmnopqrstuvwxyz" * 3, "goal"]), {"budget": 120}),
    ],
    ids=["words", "fixed", "spans"],
)
def test_restate_for_class_equals_explaining_that_class(output, text, options):
    model = create_topic_model(output)
    explanation = hexp.explain(model, text, target="weather", **options)
    stored = hexp.Explanation.from_dict(json.loads(json.dumps(explanation.to_dict(), allow_nan=False)))
    restated = view_model.restate_for_class(stored, "sport")
    expected = hexp.explain(model, text, target="sport", **options)

    assert restated.target == "sport"
    for name in ("probability", "baseline", "value"):
        assert getattr(restated, name) == pytest.approx(getattr(expected, name))
    assert restated.reasons[0].positions[-1] == len(restated.words) - 1
    assert restated.reasons[0].effect == pytest.approx(expected.reasons[0].effect, rel=0.1)
    scorer = Scorer.from_explanation(model, restated)
    removals = [scorer.to_scorer_indices(node.positions) for node in restated.nodes]
    measured_scores = restated.probability - scorer.score_dropped(removals)
    assert [node.score for node in restated.nodes] == pytest.approx(measured_scores, abs=1e-4)


def test_restate_for_class_covers_the_five_most_probable_other_classes():
    def predict(texts):
        return softmax([np.arange(9) * (1 + len(text.split())) / 4 for text in texts], axis=1)

    explanation = hexp.explain(hexp.load(predict, labels=list("abcdefghi")), "two words")
    restated_targets = [view_model.restate_for_class(explanation, label).target for label in "abcdefgh"]
    assert restated_targets == list("iiidefgh")


def test_restate_for_class_returns_an_explanation_without_that_class_unchanged():
    explanation = hexp.explain(create_topic_model(), "rain today", "he-loo")
    assert view_model.restate_for_class(explanation, "sport") is explanation


def test_build_legend_names_the_other_class_only_if_there_is_exactly_one():
    binary = hexp.explain(load_toy_model(score_by_keywords), "a bad day", "loo")
    assert view_model.build_legend(binary, ["no", "yes"]) == Legend("toward no", "toward yes")
    topic = hexp.explain(create_topic_model(), "rain today", "loo")
    assert view_model.build_legend(topic, ["sport", "weather"]) == Legend("toward weather", "against weather")


@given(st.lists(st.text("a é🔥\n很.", min_size=1, max_size=12).filter(str.strip), min_size=1, max_size=2))
def test_split_segments_concatenates_to_the_text(segments):
    text = segments[0] if len(segments) == 1 else tuple(segments)
    explanation = hexp.explain(load_toy_model(score_by_hash), text, "random")
    pieces = view_model.split_segments(explanation)
    assert tuple("".join(piece for piece, _ in segment) for segment in pieces) == get_segments(text)
    assert tuple(word for segment in pieces for word, position in segment if position is not None) == explanation.words


def test_find_strongest_words_includes_one_that_opposes_the_prediction():
    model = load_game_model(lambda kept: 0.5 + 0.004 * len(kept) - 0.2 * (70 in kept))
    explanation = hexp.explain(model, make_numbered_text(100), "loo")
    assert view_model.find_strongest_words(explanation, 3)[0] == 70


def test_restate_for_class_does_not_negate_log_probabilities():
    explanation = hexp.explain(load_toy_model(score_by_keywords), "a good day", "l-shapley")
    assert view_model.restate_for_class(explanation, "no", ["no", "yes"]) is explanation
