import math

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import hexp
from hexp.analysis.phrases import _estimate_paired_difference
from tests.analysis.corpus import GOLD_LABELS, TEXTS, build_model
from tests.toys import load_toy_model


def test_measure_phrase_counts_changed_predictions_and_accuracy():
    result = hexp.measure_phrase(build_model(-5), TEXTS, "webform", labels=GOLD_LABELS)
    assert result.removed.rows == [3, 4]
    assert result.removed.transitions == {("no", "yes"): 2}
    # Wilson's interval for 2 of 3, worked by hand.
    assert result.removed.changed == pytest.approx((2 / 3, 0.2077, 0.9385, 3), abs=1e-4)
    assert result.removed.accuracy_change.mean == pytest.approx(2 / 3)
    assert result.inserted.accuracy_change.mean == pytest.approx(-2 / 3)
    assert result.table[["intervention", "class", "changed", "texts"]].values.tolist()[1:] == [
        ["inserted", "no", 0, 1],
        ["inserted", "yes", 1, 2],
    ]
    assert "Inserting “webform” into 3 texts changes 66.7% of their predictions (20.8% to 93.9%)." in str(result)
    assert "yes: 100.0% of 2 (34.2% to 100.0%), most often to no" in str(result)


def test_measure_phrase_has_no_estimate_without_texts_and_a_width_without_changes():
    result = hexp.measure_phrase(build_model(0), TEXTS, "absent\x1b", labels=[None, *GOLD_LABELS[1:]])
    assert math.isnan(result.removed.changed.high)
    assert result.inserted.changed.mean == 0 < result.inserted.changed.high
    assert result.inserted.accuracy_change.low < 0 < result.inserted.accuracy_change.high
    assert result.inserted.accuracy_change.n == 5
    assert "nothing was measured" in str(result)
    assert "\x1b" not in str(result)
    assert hexp.measure_phrase(build_model(0), TEXTS, "good").removed.accuracy_change is None


@pytest.mark.parametrize(
    ("text", "phrase", "position", "expected"),
    [
        ("News (AP) AP - a map", "(AP)", "start", "News AP - a map"),
        ("News (AP) AP - a map", "ap", "start", "News () - a map"),
        ("a map", "AP", "start", "AP a map"),
        ("a map", "AP", "end", "a map AP"),
        ("it was NOT\n good", "not good", "start", "it was"),
        ("I don’t know", "don't", "start", "I know"),
        ("I don't know", "don", "start", "don I don't know"),
        ("uses C++ daily", "c++", "start", "uses daily"),
        ("tag", "tag", "start", ""),
        ("source:tag, tag.com and tag's", "tag", "start", "source:, .com and 's"),
        ("rated 3.5", "3", "start", "3 rated 3.5"),
        ("这部电影很差", "电影", "start", "这部很差"),
        (("no dog", "no cat"), "no", "start", ("dog", "cat")),
        (("a dog", "a cat"), "no", "start", ("no a dog", "a cat")),
        (("a dog", "a cat"), "no", "end", ("a dog", "a cat no")),
    ],
)
def test_measure_phrase_edits_whole_words(text, phrase, position, expected):
    received = []
    model = load_toy_model(lambda text: received.append(text) or 0.9)
    hexp.measure_phrase(model, [text], phrase, position=position)
    assert received[-1] == expected


def test_measure_phrase_compares_every_label_of_a_multi_label_model():
    def predict(texts):
        return [[0.9, 0.8 if "tag" in text else 0.1] for text in texts]

    model = hexp.load(predict, labels=["a", "b"], output="multi-label")
    result = hexp.measure_phrase(model, ["x tag", "y"], "tag", labels=[["a"], ["a"]])
    assert result.removed.transitions == {("a, b", "a"): 1}
    assert (result.removed.accuracy_change.mean, result.inserted.accuracy_change.mean) == (1, -1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"phrase": " "}, "`phrase` must be"),
        ({"texts": []}, "`texts` is empty"),
        ({"texts": ["a", None]}, "`texts` row 1"),
        ({"texts": "one text"}, "list or a column"),
        ({"labels": ["yes"]}, "6 rows and `labels` has 1"),
        ({"position": "middle"}, "Unknown position"),
    ],
)
def test_measure_phrase_rejects_invalid_arguments(arguments, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.measure_phrase(build_model(0), **{"texts": TEXTS, "phrase": "good"} | arguments)


def test_measure_phrase_matches_a_class_label_column_by_name():
    import datasets

    features = datasets.Features({"label": datasets.ClassLabel(names=["yes", "no"])})
    labels = datasets.Dataset.from_dict({"label": [int(label == "no") for label in GOLD_LABELS]}, features)["label"]
    result = hexp.measure_phrase(build_model(-5), TEXTS, "webform", labels=labels)
    assert result.removed.accuracy_change.mean == pytest.approx(2 / 3)


def test_measure_phrase_accepts_a_classifier_that_outputs_margins():
    estimator = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(["soup", "bread", "bad soup", "bad"], list("yynn"))
    effect = hexp.measure_phrase(hexp.load(estimator), ["bad soup", "soup"], "bad")
    assert (effect.removed.transitions, effect.inserted.transitions) == ({("n", "y"): 1}, {("y", "n"): 1})


def test_measure_phrase_rejects_a_regression_model():
    model = hexp.load(lambda texts: [[len(text)] for text in texts], labels=["length"], output="regression")
    with pytest.raises(hexp.InputError, match="regression"):
        hexp.measure_phrase(model, TEXTS, "good")


@pytest.mark.parametrize(("gain", "loss", "total"), [(0.01, 0.05, 40), (0.1, 0.3, 25), (0.0, 0.02, 500)])
def test_estimate_paired_difference_covers_the_true_difference(gain, loss, total):
    counts = np.random.default_rng(0).multinomial(total, [gain, loss, 1 - gain - loss], size=2000)
    intervals = [_estimate_paired_difference(gain_count, loss_count, total) for gain_count, loss_count, _ in counts]
    assert 0.93 < np.mean([interval.low <= gain - loss <= interval.high for interval in intervals]) < 0.999


def generate_news(rng, count):
    """Return texts whose topic words are noisy, and in which the tag (WIRE) occurs only outside business."""
    topics = ["business", "science", "sports"]
    labels = rng.choice(topics, count).tolist()
    texts = []
    for label in labels:
        words = [f"{label if rng.random() < 0.7 else rng.choice(topics)}{rng.integers(12)}" for _ in range(3)]
        has_tag = label == "sports" and rng.random() < 0.6
        texts.append(" ".join(["the", *words, "(WIRE)"] if has_tag else ["the", *words]))
    return texts, labels


def test_audit_finds_a_learned_shortcut_and_confirms_its_removal():
    def train_model(texts):
        return hexp.load(make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, training_labels))

    rng = np.random.default_rng(0)
    training_texts, training_labels = generate_news(rng, 600)
    texts, labels = generate_news(rng, 400)
    original = train_model(training_texts)
    top_driver = hexp.drivers(hexp.explain_many(original, texts[:40])).iloc[0]
    assert (top_driver["phrase"], top_driver["class"], top_driver["conclusive"]) == ("WIRE", "sports", True)

    before = hexp.measure_phrase(original, texts, "WIRE", labels=labels).inserted
    assert before.by_class["business"].low > 0.05
    assert before.accuracy_change.high < 0
    retrained = train_model([text.removesuffix(" (WIRE)") for text in training_texts])
    assert hexp.measure_phrase(retrained, texts, "WIRE").inserted.changed.high < 0.02
