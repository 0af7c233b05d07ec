"""The kernel's side of the widget."""

import copy
import json
import re

import ipywidgets
import pytest

import hexp
from tests.toys import load_toy_model, score_by_keywords
from tests.views.helpers import Page, create_negation_blind_model, create_topic_model

TEXTS = ["not at all good", "a good day", "a good day"]


def get_runs(widget):
    return json.loads(widget.data)["runs"]


def get_overview_text(widget):
    return " ".join(Page(get_runs(widget)[0]["overview"]).text.split())


def send_request(widget, request_type, **fields):
    return widget.handle_request({"type": request_type, "run": 0, "row": 0, "positions": [], "target": None, **fields})


def test_browse_opens_a_directory_and_gives_each_text_one_key(tmp_path):
    runs = hexp.explain_many(
        load_toy_model(score_by_keywords), TEXTS, ["he-fast", "loo"], ids=list("xyz"), out=tmp_path
    )
    assert isinstance(hexp.browse(tmp_path), ipywidgets.DOMWidget)
    first, second = get_runs(hexp.browse([runs["he-fast"], runs["loo"][::-1]]))
    first_keys, second_keys = ({row["id"]: row["key"] for row in run["rows"]} for run in (first, second))
    assert first_keys == second_keys == {"x": 0, "y": 1, "z": 2}


def test_browse_advises_a_list_for_two_run_arguments():
    with pytest.raises(hexp.InputError, match=re.escape("hexp.browse([old_run, new_run])")):
        hexp.browse("runs/old", "runs/new")


def test_browse_warns_of_another_model():
    run = hexp.explain_many(load_toy_model(score_by_keywords), TEXTS)
    assert "modelNotice" not in get_runs(hexp.browse(run, load_toy_model(score_by_keywords)))[0]
    widget = hexp.browse(run, load_toy_model(lambda text: 0.3))
    assert "not the one that was explained" in get_runs(widget)[0]["modelNotice"]
    assert send_request(widget, "knock-out", positions=[0])["modelNotice"]


def test_browse_starts_on_the_run_of_its_model_or_else_on_the_last_model():
    old = create_negation_blind_model()
    runs = [hexp.explain_many(model, TEXTS, "loo") for model in (old, load_toy_model(score_by_keywords, name="new"))]
    assert json.loads(hexp.browse(runs).data)["initialRun"] == 1
    assert json.loads(hexp.browse(runs, old).data)["initialRun"] == 0
    assert json.loads(hexp.browse(hexp.explain_many(old, TEXTS, ["loo", "he-loo"])).data)["initialRun"] == 0


def test_overview_names_one_unit_and_counts_other_units_and_poor_fits_apart():
    good = hexp.explain(load_toy_model(score_by_keywords), "good")
    in_another_unit = copy.replace(good, scale=None, word_effects=(0.5,))
    poor_fit = copy.replace(good, fidelity=0.1, word_effects=(50.0,))
    widget = hexp.browse([poor_fit, in_another_unit, *[good] * 5])
    overview = get_overview_text(widget)
    assert "Mean effect(log-odds)" in overview and "he-fast score" not in overview
    assert re.search(r"good toward yes \+3\.00? ", overview)
    assert "1 text with a poor fit" in overview and "1 text in another unit" in overview
    assert get_runs(widget)[0]["drivers"][0]["rows"] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["yes", "yes", "yes"], "Accuracy 66.7%: 1 of 3 is wrong"), (["no", "yes", "yes"], "Accuracy 100.0%: 0 of 3")],
)
def test_overview_counts_every_row_if_only_errors_are_explained(labels, expected):
    widget = hexp.browse(hexp.explain_many(load_toy_model(score_by_keywords), TEXTS, labels=labels, only="errors"))
    assert expected in get_overview_text(widget)
    assert 'aria-label="2 with gold yes, predicted yes"' in get_runs(widget)[0]["overview"]


@pytest.mark.parametrize(
    ("options", "masking"),
    [({}, "replaced by the pad token"), ({"mask": "del"}, "removed"), ({"replacement": "so"}, "replaced by “so”")],
)
def test_knock_out_masks_as_the_explanation_did(tiny_model, options, masking):
    model = tiny_model()
    explanation = hexp.explain(model, "the plot was good", "loo", target=0, **options)
    reply = send_request(hexp.browse([explanation], model), "knock-out", positions=[3])
    assert reply["sentence"].startswith(f"With “good” {masking},")
    assert reply["before"][0] - reply["after"][0] == pytest.approx(explanation.word_scores[3], abs=1e-5)


def test_knock_out_names_every_label_of_a_multi_label_model():
    model = create_topic_model("multi-label")
    widget = hexp.browse([hexp.explain(model, "rain goal vote", "loo")], model)
    assert send_request(widget, "knock-out", positions=[0])["sentence"].endswith("is sport, politics.")
    assert send_request(widget, "knock-out", positions=[0, 1, 2])["sentence"].endswith("is no label.")


@pytest.mark.parametrize(("text", "gold"), [("a good day", "yes"), ("not a good day", None)])
def test_explain_request_keeps_the_gold_label_only_for_the_same_text(text, gold):
    model = load_toy_model(score_by_keywords)
    widget = hexp.browse([hexp.explain(model, "a good day", gold="yes")], model)
    send_request(widget, "explain", segments=[text], target="no")
    assert widget.edits[0].gold == gold


@pytest.mark.parametrize(
    ("draft", "expected"),
    [("not good, not bad", "not good, bad"), ("so not good, not bad at all", "so not good, bad at all"), ("ok", "ok")],
)
def test_explain_request_deletes_the_knocked_out_word_from_the_draft(draft, expected):
    model = load_toy_model(score_by_keywords)
    widget = hexp.browse([hexp.explain(model, "not good, not bad", "loo")], model)
    send_request(widget, "explain", segments=[draft], positions=[2])
    assert widget.edits[0].text == expected


def test_explain_request_keeps_the_method_and_returns_errors_as_messages():
    model = load_toy_model(score_by_keywords)
    widget = hexp.browse(hexp.explain_many(model, TEXTS, "lime", samples=30), model)
    assert send_request(widget, "explain", segments=["so bad"], target="yes")["edit"] == 0
    assert widget.edits == [hexp.explain(model, "so bad", "lime", samples=30, target="yes")]
    assert "“bad” removed" in send_request(widget, "knock-out", edit=0, positions=[1])["sentence"]
    assert send_request(widget, "explain", segments=[" "]) == {"error": "The text is empty."}


def test_overview_has_no_measure_button_for_a_group_whose_words_stand_apart():
    model = load_toy_model(lambda text: 0.9 if "not" in text and "bad" in text else 0.1)
    texts = [f"not {adverb} bad" for adverb in ("so", "very", "too", "that")]
    overview = get_runs(hexp.browse(hexp.explain_many(model, texts), model))[0]["overview"]
    assert ">not bad<" in overview
    assert set(re.findall('aria-label="Measure ([^"]*)"', overview)) == {"not", "bad"}


def test_overview_does_not_call_one_gold_label_of_several_an_exact_match():
    model = hexp.load(lambda texts: [[0.9, 0.9]] * len(texts), labels=["a", "b"], output="multi-label")
    text = get_overview_text(hexp.browse(hexp.explain_many(model, ["x y"], labels=["a"])))
    assert "Gold label predicted 100.0%" in text
