import dataclasses
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.explanation import Group, Level
from hexp.summary import format_headline
from hexp.text import split_text
from tests.toys import load_toy_model, make_numbered_text, score_by_hash


def make_explanation(word_scores, groups=(), text=None, **fields):
    document = split_text(text or make_numbered_text(len(word_scores)))
    fields = {"predicted": "a", "target": "a", "probability": 1.0, "method": "m"} | fields
    return hexp.Explanation(**vars(document), word_scores=word_scores, groups=groups, **fields)


TREE = make_explanation(
    (0.1, 0.5, 0.2, -0.3),
    (
        Group((0, 2), 0.7, ((0,), (2,))),
        Group((0, 2, 3), 0.6, ((0, 2), (3,))),
        Group((0, 1, 2, 3), 0.9, ((0, 2, 3), (1,))),
    ),
)


@pytest.mark.parametrize(
    ("k", "expected"), [(0, ()), (1, (1,)), (2, (0, 2)), (3, (0, 2, 1)), (4, (0, 1, 2, 3)), (9, (0, 1, 2, 3))]
)
def test_select_takes_the_best_groups_that_fit(k, expected):
    assert TREE.select(k) == expected


def test_select_breaks_ties_by_position_and_skips_truncated_words():
    assert make_explanation((0.2, math.nan, 0.2)).select(3) == (0, 2)


def test_select_uses_the_fitted_level_with_the_largest_summed_score():
    fits = (Level(((0,), (1,), (2,)), (0.3, 0.2, 0.1)), Level(((0,), (1, 2)), (0.1, 0.6)))
    explanation = make_explanation((0.3, 0.2, 0.1), fits=fits)
    assert explanation.select(1) == (0,)
    assert explanation.select(2) == (1, 2)
    assert explanation.select(2, level=0) == (0, 1)


def test_levels_follow_the_merges():
    assert TREE.levels[1] == (((0, 2), (1,), (3,)), (0.7, 0.5, -0.3))
    assert [len(level.groups) for level in TREE.levels] == [4, 3, 2, 1]


def test_strongest_excludes_the_root():
    assert TREE.strongest().positions == (0, 2)


def test_phrase_marks_gaps_and_the_pair_boundary():
    assert TREE.phrase((0, 2, 3)) == "w0 … w2 w3"
    assert make_explanation((1, 1, 1), text=("a b", "c")).phrase((2, 1)) == "b ‖ c"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, None),
        ({"gold": "a"}, False),
        ({"gold": "b"}, True),
        ({"predicted_labels": ("a", "b"), "gold": "b"}, False),
        ({"predicted_labels": (), "gold": "a"}, True),
        ({"predicted_labels": ("a", "b"), "gold_labels": ("b", "a")}, False),
        ({"predicted_labels": ("a", "b"), "gold_labels": ("a",)}, True),
        ({"predicted_labels": (), "gold_labels": ()}, False),
    ],
)
def test_is_error_compares_the_prediction_with_the_gold_labels(fields, expected):
    assert make_explanation((1.0,), **fields).is_error is expected


@pytest.mark.parametrize(
    ("fields", "summary_start", "headline"),
    [
        ({"probability": 0.8}, "The model predicts a (80%).", "Predicted: a (80%)"),
        ({"output": "regression", "class_count": 1, "probability": 8.64}, "The model's score is 8.64.", "Score: 8.64"),
        (
            {"predicted_labels": (), "probability": 0.02},
            "No label applies: the model gives a 2%.",
            "Predicted: no label · explaining a (2%)",
        ),
        (
            {"predicted_labels": ("a", "b"), "probability": 0.9},
            "The model predicts a and b, and gives a 90%.",
            "Predicted: a, b · explaining a (90%)",
        ),
    ],
)
def test_summary_and_headline_state_the_prediction(fields, summary_start, headline):
    explanation = make_explanation((1.0,), **fields)
    assert explanation.summary().startswith(summary_start)
    assert format_headline(explanation) == headline


def test_summary_escapes_control_characters():
    summary = make_explanation((1.0,), text="a\x1b[2J\x07", predicted="x\x9b", target="x\x9b").summary()
    assert summary.isprintable()
    assert r"a\x1b[2J\x07" in summary


TEXTS = st.text("ab é很<\n", min_size=1, max_size=14).filter(str.strip)


@given(st.one_of(TEXTS, st.tuples(TEXTS, TEXTS)), st.sampled_from(["he-fast", "he-loo", "he-lime", "loo"]))
def test_from_dict_inverts_to_dict(text, method):
    options = {"samples": 20} if method == "he-lime" else {}
    original = hexp.explain(load_toy_model(score_by_hash), text, method, **options)
    restored = hexp.Explanation.from_dict(json.loads(json.dumps(original.to_dict(), allow_nan=False)))
    assert dataclasses.astuple(restored) == dataclasses.astuple(original)
    assert type(restored.text) is type(original.text)


def test_to_dict_stores_nan_as_null():
    data = make_explanation((math.nan, 1.0)).to_dict()
    assert data["word_scores"] == [None, 1.0]
    assert math.isnan(hexp.Explanation.from_dict(data).word_scores[0])


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 99}, "Upgrade"), ({"format": "x"}, "format"), ({"groups": [{}]}, "damaged")]
)
def test_from_dict_rejects_invalid_data(change, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.Explanation.from_dict(TREE.to_dict() | change)


def test_explanation_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        TREE.target = "b"


def test_summary_quotes_the_markup_that_remains_when_every_word_is_deleted():
    model = load_toy_model(lambda text: 0.9 if "<br" in text else 0.1)
    summary = hexp.explain(model, "good film<br />fine plot").summary()
    assert "The text without its words (with “<br />” left in) already gives yes at 90%" in summary


def test_summary_of_leave_one_out_does_not_call_redundant_words_ignored():
    model = load_toy_model(lambda text: 0.9 if "refund" in text else 0.1)
    assert "or some can replace each other" in hexp.explain(model, "refund my refund", "loo").summary()


@pytest.mark.parametrize(("other_baseline", "expected"), [(0.5, True), (2.0, False)])
def test_summary_says_that_the_empty_text_leans_only_to_the_largest_margin(other_baseline, expected):
    def predict(texts):
        return [[1 + 3 * ("goal" in text), other_baseline + 5 * (text == "team"), -1] for text in texts]

    model = hexp.load(predict, labels=["sport", "money", "tech"], output="regression")
    assert ("already leans to sport" in hexp.explain(model, "goal team").summary()) == expected
