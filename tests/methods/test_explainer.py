import inspect

import numpy as np
import pytest
import tqdm
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline

import hexp
from hexp.methods import METHODS, UnseenWords
from tests.toys import LABELS, load_toy_model, make_numbered_text, score_by_hash, score_by_keywords


@pytest.fixture
def multi_label_model():
    def predict(texts):
        return [[0.01 + 0.9 * ("buy" in text), 0.02 + 0.7 * ("idiot" in text), 0.01] for text in texts]

    return hexp.load(predict, labels=["spam", "insult", "threat"], output="multi-label")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("text", ["superb", "so bad", "the plot was not good"])
def test_explain_supports_every_method_down_to_one_word(networks, method, text):
    model = networks["cnn"]
    explanation = hexp.explain(model, text, method)
    assert len(explanation.word_scores) == len(text.split())
    assert len(explanation.words) > 1 or not explanation.groups
    assert np.isfinite(hexp.evaluate(model, explanation).select_dtypes("number")).all(axis=None)
    assert hexp.Explanation.from_dict(explanation.to_dict()) == explanation == hexp.explain(model, text, method)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_explain_documents_every_option_with_its_default(method):
    bullet = next(bullet for bullet in inspect.getdoc(hexp.explain).split(" - ")[1:] if f"``{method.name}``" in bullet)
    for name, default in method.defaults.items():
        assert f"``{name}={default!r}``".replace("'", '"') in bullet


def test_explain_does_not_depend_on_earlier_texts():
    model = load_toy_model(score_by_keywords)
    first = hexp.explain(model, "not at all good", "he-lime", samples=30)
    hexp.explain(model, "bad", "he-lime", samples=30)
    assert hexp.explain(model, "not at all good", "he-lime", samples=30) == first


@pytest.mark.parametrize("target", ["no", "NO", 0, np.int64(0)])
def test_explain_accepts_a_target_name_or_index(target):
    explanation = hexp.explain(load_toy_model(score_by_keywords), "good", target=target)
    assert (explanation.predicted, explanation.target) == ("yes", "no")
    assert explanation.probability == pytest.approx(1 - score_by_keywords("good"))
    assert explanation.predicted_probability == pytest.approx(score_by_keywords("good"))


@pytest.mark.parametrize("target", ["nope", 2, -1, True])
def test_explain_lists_the_labels_for_an_unknown_target(target):
    with pytest.raises(hexp.InputError, match=r"\['no', 'yes'\]"):
        hexp.explain(load_toy_model(score_by_keywords), "good", target=target)


@pytest.mark.parametrize(
    ("method", "options", "word_count", "message"),
    [
        ("lime", {"samples": 10**8}, 3, "`samples` must be at most 1,000,000"),
        ("lime", {"samples": 90_000}, 1000, "`samples` must be at most 50,000 for a text of 1,000 words"),
        ("lime", {"runs": 10**8}, 3, "`runs` must be at most"),
        ("lime", {"samples": None}, 3, "`samples` must be an integer >= 2, got None"),
        ("integrated-gradients", {"steps": 50_000}, 3, "`steps` must be at most"),
        ("hedge", {"window": 10**9}, 40, "over a trillion model calls"),
        ("l-shapley", {"radius": 10**9}, 20_000, "over a trillion model calls"),
        ("he-loo", {}, 400, "about 159,602 model calls"),
        ("he-lime", {}, 601, "limit is 600 words"),
        ("he-loo", {"merge": "nearest"}, 3, "Unknown merge 'nearest'"),
        ("he-fast", {"budget": 1}, 3, "`budget` must be an integer >= 2, got 1"),
        ("he-fast", {"versus": {"no"}}, 3, "must be JSON values"),
        ("hedge", {"tree": "no"}, 3, "`tree` must be True or False, got 'no'"),
        ("acd", {"percentile": "90"}, 3, "`percentile` must be a number"),
        ("loo", {"budget": 10}, 3, "Unknown loo option 'budget'"),
        ("loo", {"gold": ["no", "yes"]}, 3, "is single-label. Pass one label"),
        ("loo", {"target": "gold"}, 3, "needs exactly one gold label, and the text has 0"),
    ],
)
def test_explain_rejects_invalid_options_before_any_model_call(method, options, word_count, message):
    model = load_toy_model(score_by_hash)
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain(model, make_numbered_text(word_count), method, **options)
    assert not model.function.batches


def test_explain_propagates_the_models_exceptions():
    def failing_model(texts):
        raise RuntimeError("shapes differ")

    with pytest.raises(RuntimeError, match="shapes differ"):
        hexp.explain(hexp.load(failing_model, labels=LABELS), "a b")


@pytest.mark.parametrize("threshold", [0.2, 0.8])
def test_explain_follows_an_estimators_own_threshold(threshold):
    estimator = make_pipeline(CountVectorizer(), FixedThresholdClassifier(LogisticRegression(), threshold=threshold))
    estimator.fit(["good film", "fine plot", "bad film", "dull plot"] * 6, ["yes", "yes", "no", "no"] * 6)
    words = ["good", "bad", "plot", "dull", "fine", "good" if threshold > 0.5 else "bad"]
    text = " ".join([*words, "dull" if threshold > 0.5 else "fine", "fine" if threshold > 0.5 else "dull"])
    explanation = hexp.explain(hexp.load(estimator), text)
    assert explanation.predicted == explanation.target == estimator.predict([text])[0]
    assert explanation.predicted_probability < 0.5
    after_flip = " ".join(np.delete(explanation.words, explanation.flip.positions))
    assert estimator.predict([after_flip])[0] == explanation.flip.predicted != explanation.predicted
    kept_alone = " ".join(np.take(explanation.words, explanation.enough.positions))
    assert estimator.predict([kept_alone])[0] == explanation.enough.predicted == explanation.predicted


@pytest.mark.parametrize(
    ("text", "expected"), [("hello there", ()), ("buy this", ("spam",)), ("buy this idiot", ("spam", "insult"))]
)
def test_explain_records_every_predicted_label(multi_label_model, text, expected):
    assert hexp.explain(multi_label_model, text).predicted_labels == expected


@pytest.mark.parametrize(
    ("gold", "gold_labels", "is_error"),
    [(["INSULT", 0], ("spam", "insult"), False), (["spam"], ("spam",), True), ([], (), True), ("spam", None, False)],
)
def test_explain_accepts_a_list_of_gold_labels(multi_label_model, gold, gold_labels, is_error):
    explanation = hexp.explain(multi_label_model, "buy this idiot", gold=gold)
    assert (explanation.gold_labels, explanation.is_error) == (gold_labels, is_error)


def test_explain_rejects_a_multi_hot_gold_row(multi_label_model):
    with pytest.raises(hexp.InputError, match="not a row of 0 and 1"):
        hexp.explain(multi_label_model, "buy this", gold=[1, 0, 0])


def test_explain_records_the_model_hash(networks):
    model = networks["cnn"]
    assert hexp.explain(model, "good", "loo").model_hash == model.compute_hash() is not None
    assert hexp.explain(load_toy_model(score_by_hash), "good", "loo").model_hash is None


@pytest.mark.parametrize("method", ["he-fast", "he-lime"])
def test_explain_marks_truncated_words_and_warns_the_caller(method):
    model = hexp.train("cnn", ["a b c", "c b b"] * 4, [0, 1] * 4, width=4, epochs=1, max_words=3, keep="last")
    with pytest.warns(UnseenWords) as warnings:
        explanation = hexp.explain(model, "x y a b c", method)
    assert warnings.pop(UnseenWords).filename == __file__
    assert explanation.seen == explanation.groups[-1].positions == explanation.levels[-1].groups[0] == (2, 3, 4)
    assert explanation.word_scores[2:] == pytest.approx(hexp.explain(model, "a b c", method).word_scores, abs=0.01)
    assert np.isnan(explanation.word_scores[:2]).all()


def test_explain_many_shows_one_progress_bar_for_all_texts(monkeypatch):
    updates = []
    monkeypatch.delenv("TQDM_DISABLE")
    monkeypatch.setattr(tqdm.tqdm, "update", lambda bar, count: updates.append((id(bar), count)))
    hexp.explain_many(load_toy_model(score_by_hash), ["a b", "c d", "e"])
    bar_ids, counts = zip(*updates)
    assert len(set(bar_ids)) == 1
    assert sum(counts) == 3
