"""Functions and estimators."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, LinearSVC

import hexp
from tests.models.helpers import fit_text_estimator, score_sentiment
from tests.toys import LABELS, create_scorer, load_toy_model, score_by_hash

TONES = ["bad", "neutral", "good"]


@pytest.fixture(params=[["pos", "neg"], [1, 0]])
def estimator(request):
    return make_pipeline(CountVectorizer(), LogisticRegression()).fit(["good film", "bad film"], request.param)


def load_constant(row, labels=TONES, **options):
    return hexp.load(lambda texts: [row] * len(texts), labels=labels, **options)


def test_load_takes_labels_from_estimator(estimator):
    model = hexp.load(estimator.predict_proba)
    assert model.labels == [str(label) for label in estimator.classes_]
    assert model.predict(["good"]) == pytest.approx(estimator.predict_proba(["good"]))
    explanation = hexp.explain(model, "a good film")
    assert explanation.select(1) == (1,)
    assert explanation.settings["mask"] == "del"


def test_load_rejects_predict_method_of_classifier(estimator):
    with pytest.raises(hexp.InputError, match="predict_proba, not predict"):
        hexp.load(estimator.predict)


def test_explain_rejects_estimator_refitted_with_other_classes(estimator):
    model = hexp.load(estimator)
    estimator.fit(["good film", "bad film"], ["ham", "spam"])
    with pytest.raises(hexp.InputError, match="refitted"):
        hexp.explain(model, "a good film")


def test_load_rejects_clusterer():
    clusterer = fit_text_estimator(KMeans(2, random_state=0))
    for source in (clusterer, clusterer.predict):
        with pytest.raises(hexp.InputError, match="hard labels"):
            hexp.load(source)


def test_load_rejects_one_versus_one_margins():
    with pytest.raises(hexp.InputError, match="ovr"):
        hexp.load(fit_text_estimator(SVC(decision_function_shape="ovo"), "abc"))


def test_load_reports_estimator_that_cannot_read_strings():
    with pytest.raises(hexp.InputError, match=r"ValueError.*(?s:.*)vectorizer"):
        hexp.load(LogisticRegression().fit([[0], [1]], LABELS))


def test_load_reports_keras_like_model_that_cannot_read_strings():
    class KerasLikeModel:
        def fit(self): ...

        def predict(self, inputs):
            raise ValueError(f"Unrecognized data type: x={inputs}")

    with pytest.raises(hexp.InputError, match=r"Unrecognized data type.*Wrap it in a function"):
        hexp.load(KerasLikeModel(), labels=LABELS)


def test_load_does_not_take_unknown_predict_method_for_regressor():
    class LabelPredictor:
        def fit(self): ...

        def predict(self, texts):
            return [len(text) % 3 for text in texts]

    with pytest.raises(hexp.InputError, match="`labels`"):
        hexp.load(LabelPredictor())
    with pytest.raises(hexp.InputError, match="hard labels"):
        hexp.explain(hexp.load(LabelPredictor(), labels=TONES), "cold soup")


def test_load_accepts_estimator_that_reads_only_pairs():
    join_pairs = FunctionTransformer(lambda pairs: [f"{first} {second}" for first, second in pairs])
    pairs = [("warm", "soup"), ("cold", "soup")]
    estimator = make_pipeline(join_pairs, CountVectorizer(), LogisticRegression()).fit(pairs, LABELS)
    assert hexp.load(estimator).predict(pairs) == pytest.approx(estimator.predict_proba(pairs))


@pytest.mark.parametrize("options", [{}, {"retries": 1}])
def test_predicted_class_follows_estimator_threshold(options):
    estimator = fit_text_estimator(FixedThresholdClassifier(LogisticRegression(), threshold=0.3))
    assert 0.3 < estimator.predict_proba(["soup"])[0, 1] < 0.5
    model = hexp.load(estimator, **options)
    for text in ("soup", "cold bread"):
        assert hexp.explain(model, text).predicted == estimator.predict([text])[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: [[np.nan, 1]] * len(texts), "NaN"),
        (lambda texts: [[0.5, 0.5]], "wrong number of rows"),
        (lambda texts: [[-2, 3]] * len(texts), "softmax"),
        (lambda texts: [[0.9, 0]] * len(texts), "do not sum to 1"),
        (lambda texts: ["yes"] * len(texts), "hard labels"),
        (lambda texts: [{"no": None, "yes": 1.0}] * len(texts), "not scores"),
        (lambda texts: np.eye(2)[[int("a" in text) for text in texts]], "hard labels"),
    ],
)
def test_explain_rejects_invalid_outputs(function, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain(hexp.load(function, labels=LABELS), "a b")


def test_predict_accepts_rounded_probabilities_of_confident_texts():
    model = hexp.load(lambda texts: [[0, 1] if "good" in text else [0.4, 0.6] for text in texts], labels=LABELS)
    assert model.predict(["good", "so good", "very good"]).tolist() == [[0, 1]] * 3


def test_predict_accepts_estimator_with_unanimous_neighbors():
    estimator = fit_text_estimator(KNeighborsClassifier(n_neighbors=1))
    texts = ["warm soup", "cold soup", "cold bread"]
    assert hexp.load(estimator).predict(texts).tolist() == estimator.predict_proba(texts).tolist()


def test_predict_accepts_saturated_probabilities_beside_others():
    model = hexp.load(lambda texts: [[0, 1] if text else [0.5, 0.5] for text in texts], labels=LABELS, batch_size=1)
    assert model.predict(["a", "b", "c", ""])[:, 1].tolist() == [1, 1, 1, 0.5]


@pytest.mark.parametrize(
    ("text", "dropped", "options", "expected"),
    [
        (" a  b\nc ", [], {}, " a  b\nc "),
        ("a b c", [0], {}, "b c"),
        ("a b c", [1], {"replacement": "_"}, "a _ c"),
        ("服务很差", [2], {}, "服务差"),
        ("so 很bad", [1], {}, "so bad"),
        (("a b", "c d"), [1, 2], {}, hexp.Pair("a", "d")),
    ],
)
def test_function_receives_masked_string(text, dropped, options, expected):
    model = load_toy_model(score_by_hash)
    create_scorer(model, text, **options).score_dropped([dropped])
    assert model.function.texts[-1] == expected
    assert type(model.function.texts[-1]) is type(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": "pad"}, "no pad token"),
        ({"mask": "zero"}, "embeddings"),
        ({"mask": "[MASK]"}, "Choose from"),
        ({"mask": "del", "replacement": "x"}, "requires mask='pad'"),
        ({"samples": 5}, "he-fast option"),
        ({"method": "lme"}, "he-lime"),
        ({"budget": "many"}, "must be an integer"),
        ({"method": "sffa"}, "sffa=True"),
        ({"method": "acd"}, "BERT"),
        ({"method": "integrated-gradients"}, "embeddings"),
    ],
)
def test_explain_rejects_options_that_function_cannot_support(options, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain(load_toy_model(score_by_hash), "a b", **options)


def test_function_requires_load_and_labels():
    with pytest.raises(hexp.InputError, match="labels="):
        hexp.load(lambda texts: texts)
    with pytest.raises(hexp.InputError, match=r"ZeroDivisionError.*labels="):
        hexp.load(lambda texts: 1 / 0)
    with pytest.raises(hexp.InputError, match=r"hexp\.load"):
        hexp.explain(lambda texts: texts, "a")


def score_both_classes(texts):
    return np.column_stack([1 - score_sentiment(texts), score_sentiment(texts)])


FUNCTIONS_BY_RESULT_TYPE = {
    "vector": score_sentiment,
    "column": lambda texts: score_sentiment(texts)[:, None],
    "dicts": lambda texts: [{"good": good, "bad": bad} for bad, good in score_both_classes(texts)],
    "records": lambda texts: [
        [{"label": "GOOD", "score": good}, {"label": "BAD", "score": bad}] for bad, good in score_both_classes(texts)
    ],
    "DataFrame": lambda texts: pd.DataFrame(score_both_classes(texts)[:, ::-1], columns=["good", "bad"]),
    "rounded above 1": lambda texts: score_both_classes(texts) + 1e-5,
}


@pytest.mark.parametrize("result_type", FUNCTIONS_BY_RESULT_TYPE)
def test_predict_parses_result_type(result_type):
    function = FUNCTIONS_BY_RESULT_TYPE[result_type]
    texts = ["bad soup", "good " * 9]
    expected = score_both_classes(texts)
    assert hexp.load(function, labels=["bad", "good"]).predict(texts) == pytest.approx(expected, abs=2e-5)
    if result_type in ("dicts", "DataFrame"):
        assert hexp.load(function).predict(texts) == pytest.approx(expected)


def test_predict_distinguishes_labels_that_differ_in_case():
    assert load_constant({"us": 0.25, "US": 0.75}, ["US", "us"]).predict(["a"]).tolist() == [[0.75, 0.25]]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"good": 0.7, "bad": 0.2}, [0.2, 0.1, 0.7]),
        ({"good": math.log(0.7), "bad": math.log(0.2)}, [0.2, 0.1, 0.7]),
        ({"good": math.log(0.5), "bad": math.log(0.1)}, [1 / 7, 1 / 7, 5 / 7]),
        ([{"token": " Good", "logprob": math.log(0.7)}, {"token": "bad", "logprob": math.log(0.2)}], [0.2, 0.1, 0.7]),
        ({"good": math.log(0.5), " Good": math.log(0.2), "bad": math.log(0.2)}, [0.2, 0.1, 0.7]),
        ({"good": math.log(0.6), "The": math.log(0.2)}, [1 / 8, 1 / 8, 6 / 8]),
    ],
)
def test_predict_bounds_labels_omitted_from_top_k(row, expected):
    assert load_constant(row).predict(["a"])[0] == pytest.approx(expected)


@given(st.lists(st.floats(-8, 8), min_size=3, max_size=3))
def test_top_two_of_three_log_probabilities_determine_all(logits):
    log_probabilities = np.array(logits) - np.logaddexp.reduce(logits)
    row = {TONES[index]: log_probabilities[index] for index in np.argsort(logits)[1:]}
    assert np.log(load_constant(row).predict(["a"])[0]) == pytest.approx(log_probabilities, abs=1e-6)


@pytest.mark.parametrize("row", [{"good": 0.7, "awful": 0.2}, {"neu": -0.1, "good": -3.0}, {"Sorry": -0.1, "I": -3.0}])
def test_predict_rejects_top_k_with_other_names(row):
    with pytest.raises(hexp.InputError, match="under those names"):
        load_constant(row).predict(["a"])


@pytest.mark.parametrize(
    ("function", "labels", "message"),
    [
        (score_sentiment, ["good"], "Name both classes"),
        (score_sentiment, {"bad", "good"}, "no order"),
        (lambda texts: (score_sentiment(texts) > 0.5) * 1.0, ["bad", "good"], "hard labels"),
        (lambda texts: [2] * len(texts), TONES, "hard labels"),
        (lambda texts: [{"label": "good", "score": 0.9}] * len(texts), ["bad", "good"], "top_k=None"),
        (lambda texts: pd.DataFrame(score_both_classes(texts), columns=["p_good", "p_bad"]), ["bad", "good"], "names"),
        (lambda texts: [1 / (1 + 1 / len(text.split())) for text in texts], LABELS, "empty text.*replacement="),
    ],
)
def test_explain_rejects_ambiguous_results(function, labels, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain(hexp.load(function, labels=labels), "cold soup today", "he-loo")


@pytest.mark.parametrize("labels", [["good", "bad"], ["Goodness", "BAD"]])
def test_load_matches_reordered_labels_by_name(labels):
    estimator = fit_text_estimator(LogisticRegression())
    with pytest.warns(UserWarning, match="matched by name"):
        assert hexp.explain(hexp.load(estimator, labels=labels), "cold soup").predicted == labels[1]
    with pytest.raises(hexp.InputError, match="conflicts"):
        hexp.load(estimator, labels=["good", "awful"])


def test_get_label_index_rejects_integer_that_is_both_name_and_index():
    model = load_constant([0.2, 0.3, 0.5], [1, 2, 3])
    assert [model.get_label_index(label) for label in (0, "2", 3)] == [0, 1, 2]
    with pytest.raises(hexp.InputError, match="ambiguous"):
        model.get_label_index(2)


def test_load_uses_margins_without_predict_proba():
    binary = fit_text_estimator(LinearSVC())
    for source in (binary, binary.decision_function):
        explanation = hexp.explain(hexp.load(source), "cold soup")
        assert explanation.predicted == "bad"
        assert explanation.probability == pytest.approx(-binary.decision_function(["cold soup"])[0])
    multiclass = fit_text_estimator(LinearSVC(), "abc")
    assert hexp.load(multiclass).predict(["cold"]) == pytest.approx(multiclass.decision_function(["cold"]))


def test_load_uses_value_of_regressor():
    regressor = fit_text_estimator(Ridge(), [5, 1, 2])
    assert hexp.load(regressor).predict(["cold"])[0] == pytest.approx(regressor.predict(["cold"]))


@pytest.mark.parametrize(
    "final_estimator",
    [
        MultiOutputClassifier(LogisticRegression()),
        OneVsRestClassifier(LogisticRegression()),
        ClassifierChain(LogisticRegression()),
        MLPClassifier(4, solver="lbfgs", random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_load_detects_multi_label_estimator(final_estimator):
    estimator = fit_text_estimator(final_estimator, [[0, 1], [1, 1], [1, 0]])
    texts = ["cold bread", "warm"]
    expected = estimator.predict_proba(texts)
    if isinstance(expected, list):
        expected = np.column_stack([probabilities[:, 1] for probabilities in expected])
    model = hexp.load(estimator, labels=["cold", "soup"])
    assert model.output == "multi-label"
    assert model.predict(texts) == pytest.approx(expected)
    assert (model.predict_classes(texts, expected) == estimator.predict(texts)).all()


def test_load_applies_options_to_copy_of_loaded_model(estimator):
    model = hexp.load(estimator)
    assert hexp.load(model) is model
    renamed = hexp.load(model, name="candidate", batch_size=3)
    assert (renamed.name, renamed.batch_size) == ("candidate", 3)
    assert model.name != "candidate" and model.batch_size != 3


@pytest.mark.parametrize("options", [{"labels": ["a", "b"]}, {"output": "multi-label"}, {"device": "cpu"}])
def test_load_rejects_other_options_for_loaded_model(estimator, options):
    with pytest.raises(hexp.InputError, match="already loaded"):
        hexp.load(hexp.load(estimator), **options)


def test_multi_label_margins_give_the_estimators_labels_and_its_weights_as_effects():
    texts = ["goal team", "bank stock", "goal bank", "hello there"]
    estimator = make_pipeline(CountVectorizer(), OneVsRestClassifier(LinearSVC()))
    estimator.fit(texts, np.array([[1, 0], [0, 1], [1, 1], [0, 0]]))
    model = hexp.load(estimator, labels=["sport", "money"])
    predicted_labels = [hexp.explain(model, text).predicted_labels for text in texts]
    assert predicted_labels == [("sport",), ("money",), ("sport", "money"), ()]
    weight = estimator[-1].estimators_[0].coef_[0, estimator[0].vocabulary_["goal"]]
    assert hexp.explain(model, "goal bank", target="sport").word_effects[0] == pytest.approx(weight, abs=1e-6)


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        ([2], "Weekly update\n report\tlate"),
        ([0, 1], "\nthe report\tlate"),
        ([4], "Weekly update\nthe report\t"),
        ([0, 1, 2, 3, 4], ""),
    ],
)
def test_deleting_words_keeps_line_breaks_and_tabs(dropped, expected):
    model = load_toy_model(score_by_hash)
    create_scorer(model, "Weekly update\nthe report\tlate", target=1).score_dropped([dropped], "del")
    assert model.function.texts[-1] == expected
