from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

import hexp
from tests.toys import load_game_model, load_toy_model, make_numbered_text, score_by_keywords, score_worked_example

MODEL = load_game_model(score_worked_example)
EXPLANATION = hexp.explain(MODEL, make_numbered_text(5), "loo")  # It ranks the words 0, 2, 1, 3, 4.


def compute_agreement(explanation, rationale, model=MODEL):
    return (
        hexp.evaluate(model, [explanation], ["aopc_del_20"], rationales=[rationale])[["auprc", "token_f1"]]
        .iloc[0]
        .tolist()
    )


@pytest.mark.parametrize("rationale", [[1, 1, 0, 0, 0], [True, True, False, False, False], [(0, 2), (4, 5)], [(1, 4)]])
def test_agreement_matches_hand_worked_values_for_flags_and_spans(rationale):
    assert compute_agreement(EXPLANATION, rationale) == pytest.approx([(1 / 1 + 2 / 3) / 2, 1 / 2])


@given(
    st.lists(st.integers(-2, 2), min_size=5, max_size=5), st.lists(st.booleans(), min_size=5, max_size=5).filter(any)
)
def test_auprc_equals_scikit_learn_with_ties(scores, flags):
    explanation = replace(EXPLANATION, word_scores=tuple(map(float, scores)))
    assert compute_agreement(explanation, flags)[0] == pytest.approx(average_precision_score(flags, scores))


def test_token_f1_uses_the_words_of_he_fasts_first_reasons():
    model = load_toy_model(score_by_keywords)
    explanation = hexp.explain(model, "it was not at all good")
    assert compute_agreement(explanation, [0, 0, 1, 0, 0, 1], model)[1] == 1


@pytest.mark.parametrize("rationale", [None, [], [0] * 5, np.nan])
def test_agreement_is_nan_without_a_rationale(rationale):
    assert np.isnan(compute_agreement(EXPLANATION, rationale)).all()


@pytest.mark.parametrize(
    ("rationales", "message"),
    [
        ([[1, 0]], "2 flags, and the text has 5 words"),
        ([[(3, 99)]], "outside its 14 characters"),
        ([["w0"]], "must be a 0 or 1"),
        ([None, None], "1 explanations and 2 rationales"),
        ({"other": None}, "neither the id"),
    ],
)
def test_evaluate_rejects_a_rationale_that_does_not_fit(rationales, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.evaluate(MODEL, [EXPLANATION], rationales=rationales)
