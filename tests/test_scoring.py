import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

import hexp
from hexp.scoring import Scorer, compute_class_margins, compute_log_ratios
from hexp.text import split_text
from tests.toys import create_scorer, load_toy_model, make_numbered_text, score_by_hash, score_by_keywords


def test_scorer_evaluates_each_distinct_input_once():
    model = load_toy_model(score_by_hash)
    scorer = create_scorer(model, "a b c")
    scorer.score_dropped([[0], [0], [1], []])
    scorer.score_dropped([[1]])
    assert model.function.batches == [["a b c", "b c", "a c"]]
    assert scorer.calls == 3


@given(arrays(bool, (12, 10)))
def test_scorer_matches_the_model_and_counts_distinct_texts(kept):
    words = np.array(list("aabaabbaab"))
    texts = [" ".join(words[row]) for row in kept]
    scorer = create_scorer(load_toy_model(score_by_hash), " ".join(words), target="yes")
    outputs = [*scorer.score_kept(kept[:5]), *scorer.score_kept(np.asfortranarray(kept[5:]))]
    assert outputs == [score_by_hash(text) for text in texts]
    assert scorer.calls == len({*texts, " ".join(words)})


def test_scorer_builds_no_row_for_a_repeated_mask(monkeypatch):
    scorer = create_scorer(load_toy_model(score_by_hash), "a b c", target="yes")
    scorer.score_dropped([[0], [1]])
    monkeypatch.setattr(scorer.encoded, "build_masked_rows", None)
    assert scorer.score_dropped([[1], [], [0]]).tolist() == [
        score_by_hash("a c"),
        score_by_hash("a b c"),
        score_by_hash("b c"),
    ]


def test_scorer_caches_each_mask_mode_separately():
    scorer = create_scorer(load_toy_model(score_by_hash), "a b", target="yes", replacement="_")
    assert scorer.score_dropped([[0]]).item() == score_by_hash("_ b")
    assert scorer.score_dropped([[0]], mask="del").item() == score_by_hash("b")


def test_scorer_gives_the_same_outputs_in_small_chunks(monkeypatch):
    monkeypatch.setattr("hexp.scoring._MAX_CHARACTERS_PER_REQUEST", 10)
    model = load_toy_model(score_by_hash)
    outputs = create_scorer(model, "a b c", target="yes").score_dropped([[0], [1], [2]])
    assert outputs.tolist() == [score_by_hash("b c"), score_by_hash("a c"), score_by_hash("a b")]
    assert [len(batch) for batch in model.function.batches] == [2, 2]


def test_shared_cache_saves_model_calls_but_not_their_count():
    model = load_toy_model(score_by_hash)
    cache = {}
    for _ in range(2):
        scorer = Scorer(model, split_text("a b c"), cache=cache)
        scorer.score_dropped([[0], [1]])
        assert scorer.calls == 3
    assert len(model.function.texts) == 3


def test_default_target_is_the_prediction_for_the_unmasked_text():
    explanation = hexp.explain(load_toy_model(score_by_keywords), "not bad", "loo")
    assert explanation.predicted == explanation.target == "yes"
    assert explanation.word_scores[0] == pytest.approx(score_by_keywords("not bad") - score_by_keywords("bad"))


def test_repeated_words_are_scored_separately():
    model = load_toy_model(lambda text: 0.9 if text.startswith("good") else 0.6)
    scores = hexp.explain(model, "good cast , not good plot", "loo").word_scores
    assert (scores[0], scores[4]) == pytest.approx((0.3, 0))


def test_scorer_enforces_max_calls_for_a_method_without_an_estimate():
    with pytest.raises(hexp.InputError, match="limit of 5"):
        hexp.explain(
            load_toy_model(score_by_hash),
            make_numbered_text(30),
            lambda value, count: value(np.eye(count)),
            max_calls=5,
        )


def test_compute_class_margins_matches_hand_worked_values():
    scores = np.array([[0.6, 0.3, 0.1], [0.2, 0.1, 0.7]])
    assert compute_class_margins(scores, 0) == pytest.approx([0.3, -0.5])
    assert compute_class_margins(scores, 0, multi_label=True) == pytest.approx([0.2, -0.6])
    assert compute_class_margins(scores, 0, log=True) == pytest.approx(np.log([2, 2 / 7]))


def test_compute_log_ratios_substitutes_for_zero():
    assert compute_log_ratios(np.array([1.0]), np.array([0.0])) == pytest.approx(np.log([1 / 5e-4]))
    assert compute_log_ratios(np.array([1.0, 1]), np.array([0, 1e-6])) == pytest.approx(np.log([2e6, 1e6]))
