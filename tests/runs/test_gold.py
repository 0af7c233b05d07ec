"""Matching gold labels to a model's classes."""

import datasets
import numpy as np
import pytest

import hexp
from hexp.runs import FailedRows
from hexp.runs.gold import ClassName, resolve_gold_labels
from tests.toys import LABELS, load_toy_model, score_by_hash

GLUE_CLASSES = ["entailment", "neutral", "contradiction"]


def make_oracle(classes, **options):
    """Return a model that gives 0.8 to each class that the text names."""

    def predict(texts):
        scores = np.array([[0.8 if str(name) in text.split() else 0.1 for name in classes] for text in texts])
        return scores if options else scores / scores.sum(axis=1, keepdims=True)

    return hexp.load(predict, labels=classes, **options)


def make_class_label_column(names, values):
    feature = datasets.ClassLabel(names=names)
    features = datasets.Features({"label": datasets.List(feature) if isinstance(values[0], list) else feature})
    return datasets.Dataset.from_dict({"label": values}, features=features)["label"]


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (LABELS, ["1", 0.0, -1], ["yes", "no", None]),
        (LABELS, [" Yes", None, np.nan], ["yes", None, None]),
        (LABELS, [["yes"], [], ["no"]], ["yes", None, "no"]),
        (LABELS, np.array([[0, 1], [1, 0]]), ["yes", "no"]),
        (LABELS, [ClassName("YES", 0), ClassName("no", 1), None], ["yes", "no", None]),
        ([0, 1], [ClassName("1", 0), ClassName("1", 0)], ["0", "0"]),
        ([1, 2], [2, 1, 1], ["2", "1", "1"]),
        ([1, 2], [0, 1, 1], ["1", "2", "2"]),
        ([-1, 1], [-1, 1], ["-1", "1"]),
    ],
)
def test_resolve_gold_labels_matches_a_column(classes, labels, expected):
    assert resolve_gold_labels(make_oracle(classes), labels) == expected


@pytest.mark.parametrize("labels", [[1, 2], [-1, 1], ["cat", "dog"], [["no", "yes"], ["no", "yes"]]])
def test_labels_that_do_not_fit_are_rejected_before_any_call(labels):
    model = load_toy_model(score_by_hash)
    with pytest.raises(hexp.InputError, match="gold label"):
        hexp.explain_many(model, ["a", "b"], labels=labels)
    assert not model.function.batches


@pytest.mark.filterwarnings("ignore:.*no longer in the input")
def test_an_unknown_label_fails_its_row_also_on_a_rerun(tmp_path):
    model = load_toy_model(score_by_hash)
    hexp.explain_many(model, ["a", "b"], out=tmp_path)
    with pytest.warns(FailedRows, match="Row 0: The gold label 'yse'"):
        run = hexp.explain_many(model, ["a", "b"], labels=["yse", "no"], out=tmp_path)
    assert [explanation.gold for explanation in run] == ["no"]
    run = hexp.explain_many(model, ["a", "b"], labels=["yes", "no"], out=tmp_path)
    assert ([explanation.gold for explanation in run], run.failures) == (["yes", "no"], [])
    with pytest.raises(hexp.InputError, match="row 0"):
        resolve_gold_labels(model, ["yse", "no"])


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["CONTRADICTION", "ENTAILMENT", "NEUTRAL"], ["ENTAILMENT", "CONTRADICTION", "NEUTRAL", None]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["LABEL_0", "LABEL_2", "LABEL_1", None]),
        (["entails", "neutral", "contradicts"], ["entails", "contradicts", "neutral", None]),
    ],
)
def test_class_label_column_is_matched_by_name_or_else_by_position(classes, expected):
    labels = make_class_label_column(GLUE_CLASSES, [0, 2, 1, -1])
    run = hexp.explain_many(make_oracle(classes), list("abcd"), "loo", labels=labels)
    assert [explanation.gold for explanation in run] == expected


def test_class_label_column_is_rejected_if_names_and_positions_disagree():
    with pytest.raises(hexp.InputError, match="neither by name nor by position"):
        resolve_gold_labels(make_oracle(["no", "yes", "neutral"]), make_class_label_column(GLUE_CLASSES, [0, 1, 2]))


@pytest.mark.parametrize(
    "classes",
    [["contradiction", "entailment", "neutral"], ["contradiction", "neutral", "entailment"]],
    ids=["below chance", "at chance"],
)
def test_integers_in_another_class_order_are_rejected_with_the_mapping(classes, tmp_path):
    texts = [f"{name} {i}" for i in range(12) for name in GLUE_CLASSES]
    expected = "read as 0 = 'contradiction'.*The order 0 = 'entailment', 1 = 'neutral', 2 = 'contradiction'.*100%"
    with pytest.raises(hexp.InputError, match=expected):
        hexp.explain_many(make_oracle(classes), texts, labels=[0, 1, 2] * 12, out=tmp_path)
    assert not (tmp_path / "explanations.jsonl").exists()
    assert len(hexp.explain_many(make_oracle(GLUE_CLASSES), texts, "loo", labels=[0, 1, 2] * 12)) == 36


@pytest.mark.parametrize(("labels", "row_count"), [(["no"], 40), ([0], 3)], ids=["names", "too few integers"])
def test_a_set_of_errors_is_accepted(labels, row_count):
    run = hexp.explain_many(make_oracle(LABELS), ["yes"] * row_count, "loo", labels=labels * row_count)
    assert [explanation.is_error for explanation in run] == [True] * row_count


@pytest.mark.parametrize(
    "labels",
    [
        [["spam", "rude"], ["Spam"], []],
        [[0, 1], [0], []],
        np.array([[1, 1, 0], [1, 0, 0], [0, 0, 0]]),
        make_class_label_column(["urgent", "rude", "spam"], [[2, 1], [2], []]),
    ],
    ids=["names", "indices", "multi-hot", "ClassLabel"],
)
def test_multi_label_model_takes_lists_of_gold_labels(labels, tmp_path):
    model = make_oracle(["spam", "rude", "urgent"], output="multi-label")
    texts = ["spam rude", "spam rude too", "fine"]
    hexp.explain_many(model, texts[:1], "loo", out=tmp_path)
    run = hexp.explain_many(model, texts, "loo", labels=labels, out=tmp_path)
    assert list(run) == list(hexp.explain_many(model, texts, "loo", labels=labels))
    assert [explanation.gold_labels for explanation in run] == [("spam", "rude"), ("spam",), ()]
    errors = hexp.explain_many(model, texts, "loo", labels=labels, only="errors")
    assert [explanation.id for explanation in errors] == [1]
