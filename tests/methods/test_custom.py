import numpy as np
import pytest

import hexp
from tests.toys import (
    assert_full_tree,
    load_game_model,
    load_toy_model,
    make_numbered_text,
    make_random_game,
    score_by_keywords,
)

WORD_SCORES = {(0,): 0.0, (1,): 0.1, (2,): 0.2}


def test_custom_leave_one_out_equals_he_loo():
    def leave_one_out(value, count):
        return value(np.ones((1, count))) - value(1 - np.eye(count))

    model = load_game_model(make_random_game(6, 3))
    explanation = hexp.explain(model, make_numbered_text(6), leave_one_out)
    expected = hexp.explain(model, make_numbered_text(6), "he-loo")
    assert explanation.method == "he-leave_one_out"
    assert (explanation.groups, explanation.calls) == (expected.groups, expected.calls)


def test_custom_method_receives_the_arguments_that_it_names():
    def score_alone(words, model, target):
        return model.predict(words)[:, target]

    explanation = hexp.explain(load_toy_model(score_by_keywords), "good bad", score_alone, target="yes")
    assert (explanation.method, explanation.groups) == ("score_alone", ())
    assert explanation.word_scores == pytest.approx([score_by_keywords("good"), score_by_keywords("bad")])


def test_two_other_parameter_names_mean_value_and_count():
    assert_full_tree(
        hexp.explain(load_toy_model(score_by_keywords), "so very good", lambda value, words: value(np.eye(words)))
    )


def test_custom_method_can_return_groups():
    scores = WORD_SCORES | {(2, 0): 1, (0, 1, 2): 0.5}
    explanation = hexp.explain(load_toy_model(score_by_keywords), "not very good", lambda text: scores)
    assert_full_tree(explanation)
    assert explanation.select(2) == (0, 2)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda text: WORD_SCORES | {(0, 1): 1, (1, 2): 1}, "overlaps"),
        (lambda value, count: [1.0], "3 finite scores"),
        (lambda value, count: value(np.ones(count)), r"shape \(rows, 3\), got \(3,\)"),
        (lambda value, count, tokens: [1], "words, text, model"),
    ],
)
def test_explain_rejects_an_invalid_custom_method(method, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain(load_toy_model(score_by_keywords), "not very good", method)


def test_custom_method_gets_target_and_rng_despite_their_defaults():
    def list_arguments(words, target=0, rng=None, count=7):
        return [target, rng.random(), count]

    model = load_toy_model(score_by_keywords)
    first, second = (hexp.explain(model, "a good day", list_arguments, target="yes") for _ in range(2))
    assert first.word_scores == second.word_scores
    assert first.word_scores[::2] == (1, 7)


@pytest.mark.parametrize("key", [(4,), "good", 0])
def test_custom_method_rejects_a_key_that_is_not_among_the_scored_words(key):
    with pytest.raises(hexp.InputError, match="indices into `words`, the 3 words"):
        hexp.explain(load_toy_model(score_by_keywords), "a good day", lambda words: {**WORD_SCORES, key: 1.0})
