"""`explain_many` and `compare` in one process."""

import inspect
import json
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest

import hexp
from hexp.methods import UnseenWords
from hexp.runs import FailedRows
from hexp.runs.sources import get_unexplained, load_single_run
from tests.toys import LABELS, load_toy_model, score_by_hash, score_by_keywords

TEXTS = [f"text {i} has {'a few more ' * (i % 3)}words" for i in range(40)]


def test_explain_many_equals_explain_in_any_order(tmp_path):
    model = load_toy_model(score_by_hash)
    run = hexp.explain_many(model, TEXTS, "he-lime", samples=20, labels=[0, "YES"] * 20, out=tmp_path)
    reversed_run = hexp.explain_many(model, TEXTS[::-1], "he-lime", samples=20)
    assert list(hexp.read(tmp_path)) == run[:]
    assert [(explanation.id, explanation.gold) for explanation in run[:2]] == [(0, "no"), (1, "yes")]
    for text, first, second in zip(TEXTS, run, reversed(reversed_run), strict=True):
        assert first.fits == second.fits == hexp.explain(model, text, "he-lime", samples=20).fits


@pytest.mark.parametrize("function", [hexp.explain_many, hexp.compare])
def test_signature_lists_the_options_of_explain(function):
    parameters = inspect.signature(function).parameters
    for name, parameter in inspect.signature(hexp.explain).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name not in ("words", "gold"):
            assert parameters[name].default == parameter.default


def test_explain_many_shares_batches_between_texts():
    model = load_toy_model(score_by_hash)
    hexp.explain_many(model, TEXTS, "loo")
    assert len(model.function.batches) < 10


def test_explain_many_shares_calls_between_methods_and_reports_each_methods_own():
    model = load_toy_model(score_by_hash)
    runs = hexp.explain_many(model, TEXTS[:8], ["he-loo", "loo", "shap"])
    call_count = len(model.function.texts)
    for method, run in runs.items():
        for text, explanation in zip(TEXTS[:8], run, strict=True):
            expected = hexp.explain(model, text, method)
            assert (explanation.calls, explanation.word_scores) == (expected.calls, expected.word_scores)
    assert call_count <= sum(explanation.calls for name in ("he-loo", "shap") for explanation in runs[name])


def test_compare_equals_explain_many_then_evaluate():
    model = load_toy_model(score_by_hash)
    metrics = ["aopc", "cohesion"]
    table = hexp.compare(model, TEXTS[:5], {"flat": {"method": "loo"}, "he-fast": {"budget": 20}}, metrics)
    expected = hexp.evaluate(model, hexp.explain_many(model, TEXTS[:5], budget=20), metrics)
    pd.testing.assert_frame_equal(table[5:].reset_index(drop=True), expected)
    assert set(table[:5]["method"]) == {"flat"}


@pytest.mark.parametrize(
    "make_column",
    [
        lambda texts: pd.Series(texts, index=[9, 8, 7]),
        lambda texts: datasets.Dataset.from_dict({"text": texts})["text"],
        np.array,
        iter,
    ],
    ids=["pandas", "datasets", "array", "iterator"],
)
def test_explain_many_accepts_column_types(make_column):
    run = hexp.explain_many(load_toy_model(score_by_hash), make_column(TEXTS[:3]), ids=np.array([5, 6, 7]))
    assert [(explanation.id, explanation.text) for explanation in run] == list(zip([5, 6, 7], TEXTS))


def test_compare_escapes_a_lone_surrogate_in_an_id():
    table = hexp.compare(load_toy_model(score_by_hash), ["good film"], ["loo"], ids=[json.loads('"a\\ud83d"')])
    assert table["id"].tolist() == ["a\\ud83d"]


def test_out_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run = hexp.explain_many(load_toy_model(score_by_hash), TEXTS[:2], ["loo"], out="~/runs")["loo"]
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert list(hexp.read("~/runs/loo")) == list(load_single_run("~/runs")) == list(run)


def test_explain_many_lists_invalid_rows_and_retries_them(tmp_path):
    def flaky_model(text):
        if "boom" in text and not is_fixed:
            raise OSError("server down")
        return score_by_hash(text)

    texts = [*TEXTS[:4], "", "  ", None, np.nan, "boom now", *TEXTS[4:8]]
    is_fixed = False
    with pytest.warns(FailedRows, match="5 of 13"):
        run = hexp.explain_many(load_toy_model(flaky_model), texts, out=tmp_path)
    assert [explanation.text for explanation in run] == TEXTS[:8]
    assert [failure.row for failure in hexp.read(tmp_path).failures] == [4, 5, 6, 7, 8]
    assert run.failures[-1].error == "OSError: server down"
    is_fixed = True
    with pytest.warns(FailedRows):
        run = hexp.explain_many(load_toy_model(flaky_model), texts, out=tmp_path)
    assert (run[4].text, len(run.failures)) == ("boom now", 4)


def test_custom_algorithm_finishes_one_text_before_the_next():
    def use_global_rng(value, count):
        np.random.seed(0)  # noqa: NPY002
        value(np.eye(count))
        return np.random.rand(count)  # noqa: NPY002

    model = load_toy_model(score_by_hash)
    for text, explanation in zip(TEXTS[:10], hexp.explain_many(model, TEXTS[:10], use_global_rng), strict=True):
        assert explanation.fits == hexp.explain(model, text, use_global_rng).fits


@pytest.mark.filterwarnings("ignore::hexp.methods.UnseenWords")
def test_replacement_does_not_disable_truncation_for_other_texts(tiny_model):
    model = tiny_model(max_position_embeddings=12)
    texts = [f"{text} " * 4 for text in TEXTS[:20]]
    for text, explanation in zip(texts, hexp.explain_many(model, texts, "loo", replacement="thing"), strict=True):
        expected = hexp.explain(model, text, "loo", replacement="thing")
        assert explanation.word_scores == pytest.approx(expected.word_scores, abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("only", [None, "errors"])
def test_truncation_warns_once_with_a_count_and_again_on_a_rerun(tiny_model, tmp_path, only):
    model = tiny_model(max_position_embeddings=12)
    texts = ["good", "good film " * 10, "bad film " * 10]
    for _ in range(2):
        with pytest.warns(UnseenWords, match="2 of the 3 texts") as caught:
            hexp.explain_many(model, texts, "loo", labels=[model.labels[0], None, None], only=only, out=tmp_path)
        assert [warning.filename for warning in caught if warning.category is UnseenWords] == [__file__]


def test_keyboard_interrupt_keeps_the_costly_texts_that_are_finished(tmp_path):
    def interrupt_on_third(text):
        if "third" in text:
            raise KeyboardInterrupt
        return 0.5

    texts = [f"{name} " + "filler " * 13 for name in ("first", "second", "third")]
    with pytest.raises(KeyboardInterrupt):
        hexp.explain_many(load_toy_model(interrupt_on_third), texts, "lime", samples=10_000, out=tmp_path)
    assert [explanation.words[0] for explanation in hexp.read(tmp_path)] == ["first", "second"]


def test_keyboard_interrupt_propagates_from_a_shared_batch():
    def interrupt_on_nine(text):
        if "9" in text:
            raise KeyboardInterrupt
        return 0.5

    with pytest.raises(KeyboardInterrupt):
        hexp.explain_many(load_toy_model(interrupt_on_nine), TEXTS)


def test_explain_many_memory_does_not_grow_with_the_results():
    model = hexp.load(lambda texts: [[0.4, 0.6]] * len(texts), labels=LABELS)
    peaks = []
    for text_count in (3, 30, 300):
        texts = [" ".join(f"w{i}x{j}" for j in range(60)) for i in range(text_count)]
        tracemalloc.start()
        hexp.explain_many(model, texts, "loo")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


# `sentiment` predicts "yes" for the first and third, and "no" for the others.
REVIEWS = ["a good film", "a bad film", "not bad today", "not good today", "a bad plot"]
GOLD = ["yes", "yes", "no", "no", None]


def test_only_errors_explains_the_errors_and_keeps_every_prediction(tmp_path):
    model = load_toy_model(score_by_keywords)
    run = hexp.explain_many(model, REVIEWS, "loo", labels=GOLD, only="errors", out=tmp_path)
    assert set(model.function.texts) - set(REVIEWS) == {
        *("bad film", "a film", "a bad"),
        *("bad today", "not today", "not bad"),
    }
    full_run = hexp.explain_many(model, REVIEWS, "loo", labels=GOLD)
    assert list(run) == full_run[1:3]
    for stored in (run, hexp.read(tmp_path), full_run):
        assert [(record.id, record.text, record.gold) for record in stored.predictions] == list(
            zip(range(5), REVIEWS, GOLD)
        )
        assert [record.predicted for record in stored.predictions] == ["yes", "no", "yes", "no", "no"]
    assert [record.id for record in get_unexplained(run)] == [0, 3, 4]
    assert run.predictions[0].predicted_probability == pytest.approx(score_by_keywords(REVIEWS[0]))
    assert not get_unexplained(full_run)


def test_only_errors_rerun_follows_the_labels_and_reuses_saved_work(tmp_path):
    def rerun(labels, only="errors"):
        model = load_toy_model(score_by_keywords)
        run = hexp.explain_many(model, REVIEWS, "loo", labels=labels, only=only, out=tmp_path)
        assert [record.gold for record in run.predictions] == labels
        return [explanation.id for explanation in run], len(set(model.function.texts) - set(REVIEWS))

    assert rerun(GOLD) == ([1, 2], 6)
    # The identity check masks each saved text once.
    assert rerun(GOLD) == ([1, 2], 2)
    assert rerun(["yes", "no", "no", "yes", "no"]) == ([2, 3], 2 + 3)
    assert rerun(GOLD, only=None)[0] == [0, 1, 2, 3, 4]
    assert rerun(GOLD) == ([1, 2], 4)  # Two of the five masked texts are equal.


def test_only_errors_without_errors_is_an_empty_run_that_rejects_another_model(tmp_path):
    arguments = {"texts": REVIEWS[:2], "labels": ["yes", "no"], "only": "errors", "out": tmp_path}
    run = hexp.explain_many(load_toy_model(score_by_keywords), **arguments)
    assert (len(run), len(load_single_run(tmp_path).predictions)) == (0, 2)
    with pytest.raises(hexp.InputError, match="not the one that was explained"):
        hexp.explain_many(load_toy_model(lambda text: 0.3), **arguments)


def test_only_errors_lists_a_row_that_cannot_be_predicted():
    with pytest.warns(FailedRows, match="Row 1: The text is empty"):
        run = hexp.explain_many(
            load_toy_model(score_by_keywords), ["good", "", "bad"], labels=["no"] * 3, only="errors"
        )
    assert ([explanation.id for explanation in run], len(run.predictions)) == ([0], 2)


def test_only_errors_drops_an_earlier_failure_of_a_correct_row(tmp_path):
    arguments = (load_toy_model(score_by_keywords), ["bad", "a very long good text"], "loo")
    options = {"labels": ["yes", "yes"], "max_calls": 3, "out": tmp_path}
    with pytest.warns(FailedRows):
        hexp.explain_many(*arguments, **options)
    assert hexp.explain_many(*arguments, **options, only="errors").failures == []


def test_only_errors_predicts_in_large_batches():
    model = load_toy_model(lambda text: 0.9)
    hexp.explain_many(model, [f"text {i}" for i in range(1000)], labels=["yes"] * 1000, only="errors")
    assert (len(model.function.texts), len(model.function.batches) < 15) == (1000, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "errors"}, "requires gold labels"),
        ({"only": "mistakes", "labels": GOLD}, "Unknown only 'mistakes'"),
        ({"target": "gold"}, "requires gold labels"),
        ({"ids": [1]}, "5 rows and `ids` has 1"),
        ({"labels": ["yes"]}, "5 rows and `labels` has 1"),
        ({"method": ["loo", "loo"]}, "listed twice"),
        ({"method": {"a b": {"method": "loo"}, "A_b": {"method": "loo"}}}, "share a directory"),
        ({"out": __file__}, "is a file"),
        ({"worker_device": "cpu"}, "requires a Dask"),
        ({"client": "127.0.0.1"}, "must be a dask.distributed.Client"),
    ],
)
def test_explain_many_rejects_invalid_arguments_before_any_call(options, message):
    model = load_toy_model(score_by_hash)
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain_many(model, REVIEWS, **options)
    assert not model.function.batches
