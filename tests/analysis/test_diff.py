from copy import replace

import pytest

import hexp
from tests.analysis.corpus import (
    GOLD_LABELS,
    TEXTS,
    TOPIC_TEXTS,
    build_explanation,
    build_model,
    build_suppressor_model,
)


def test_diff_pairs_reordered_rows_and_ranks_the_changed_effects(run):
    result = hexp.diff(run, hexp.explain_many(build_model(1.5), TEXTS[::-1], labels=GOLD_LABELS[::-1]))
    assert result.fixed["text"].tolist() == TEXTS[3:5]
    assert result.broken[["text", "old_row", "new_row"]].values.tolist() == [[TEXTS[5], 5, 0]]
    assert result.reasons.round(1).values.tolist()[0] == ["no", "webform", 15, -4.5, -19.5, "log-odds"]
    assert "3 of 6 predictions differ: 2 fixed, 1 broken" in repr(result)


def test_diff_compares_effects_on_a_class_that_neither_model_predicts():
    result = hexp.diff(*(hexp.explain_many(build_suppressor_model(weight), TOPIC_TEXTS) for weight in (-9, 0)))
    assert result.reasons.round(1).values.tolist()[0] == ["c", "tag", -72, 0, 72, "log-odds"]


def test_diff_includes_the_rows_that_were_not_explained():
    runs = [hexp.explain_many(build_model(weight), TEXTS, labels=GOLD_LABELS, only="errors") for weight in (-5, 1.5)]
    result = hexp.diff(*runs)
    assert (len(result.fixed), len(result.broken), result.paired, result.compared) == (2, 1, 6, 0)
    assert result.fixed["old_row"].tolist() == [0, 1]
    assert result.fixed["new_row"].isna().all()
    assert "the 0 texts" in repr(result)


def test_diff_pairs_an_edited_text_by_its_id(run):
    assert hexp.diff([replace(run[0], id="a")], [replace(run[2], id="a")]).texts["new"].tolist() == ["no"]
    with pytest.raises(hexp.InputError, match="in common"):
        hexp.diff(run[:1], [replace(run[2], id=0)])


@pytest.mark.parametrize("fields", [{"scale": "output", "versus": "b"}, {"fidelity": 0.1}], ids=str)
def test_diff_leaves_out_effects_that_cannot_be_compared(fields):
    old_run = [build_explanation([("x", 1.0)]), build_explanation([("y", 9.0)])]
    new_run = [build_explanation([("x", 3.0)]), build_explanation([("y", 0.5)], **fields)]
    result = hexp.diff(old_run, new_run)
    assert result.reasons[["reason", "change"]].values.tolist() == [["x", 2]]
    assert (result.paired, result.compared) == (2, 1)


def test_diff_rejects_the_scores_of_different_methods(run):
    with pytest.raises(hexp.InputError, match=r"'log-odds'.*'loo score'"):
        hexp.diff(run, hexp.explain_many(build_model(0), TEXTS, "loo"))


def test_diff_compares_every_label_of_a_multi_label_model():
    old = build_explanation([("x", 1.0)], output="multi-label", predicted_labels=("a",), gold_labels=("a", "b"))
    result = hexp.diff([old], [replace(old, predicted_labels=("a", "b"))])
    assert result.texts[["gold", "old", "new", "change"]].values.tolist() == [["a, b", "a", "a, b", "fixed"]]


def test_diff_counts_a_recurring_group_once_and_a_rare_one_as_its_words():
    def explain_all(effect):
        reasons = (hexp.Reason((0, 1), 3 * effect, 1.0),)
        words = ["good", "good", "good", "ok"]
        return [build_explanation([("not", 2 * effect), (word, effect), ("a", 0.1)], reasons=reasons) for word in words]

    reasons = hexp.diff(explain_all(1.0), explain_all(2.0)).reasons
    assert reasons[["reason", "change"]].values.tolist() == [["not good", 9], ["not", 2], ["ok", 1]]


def test_diff_matches_class_names_in_any_case():
    model = build_model(-5)
    upper_case_model = hexp.load(model.function, labels=["NO", "YES"])
    result = hexp.diff(*(hexp.explain_many(each, TEXTS, labels=GOLD_LABELS) for each in (upper_case_model, model)))
    assert result.texts.empty
    assert sorted(result.reasons["reason"]) == ["bad", "good", "webform"]
    assert result.reasons["change"].abs().max() < 1e-6


def test_diff_rejects_models_without_a_common_class_name(run):
    other_model = hexp.load(build_model(-5).function, labels=["LABEL_0", "LABEL_1"])
    with pytest.raises(hexp.InputError, match=r"LABEL_0.*the same `labels`"):
        hexp.diff(hexp.explain_many(other_model, TEXTS), run)


@pytest.mark.parametrize("row_id", ["1", "1.0", "nan", ""])
def test_diff_does_not_pair_different_texts_by_a_row_number_or_a_missing_id(run, row_id):
    with pytest.raises(hexp.InputError, match="in common"):
        hexp.diff([replace(run[0], id=row_id)], [replace(run[2], id=row_id)])
