import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.experiments import stored_explanations
from hexp.experiments.datasets import find_local_file
from hexp.experiments.result_files import ResultFile, read_result_file, write_table
from hexp.experiments.result_store import Results
from hexp.experiments.runner import reproduce
from hexp.experiments.stored_explanations import (
    compare_with_published_trees,
    decode_explanation,
    encode_explanation,
    load_explanations,
    read_published_trees,
)
from hexp.experiments.verification import verify_results
from tests.toys import load_toy_model, score_by_hash

pytestmark = pytest.mark.filterwarnings("ignore::hexp.experiments.datasets.DemoDataWarning")
TEXT = "the plot was not bad , but the cast was dull"


def assert_nearly_equal(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_nearly_equal(actual[key], expected[key])
    elif isinstance(expected, list):
        for items in zip(actual, expected, strict=True):
            assert_nearly_equal(*items)
    else:
        assert actual == (pytest.approx(expected, rel=1e-3) if isinstance(expected, float) else expected)


def store_and_load(explanation, path):
    record = {"method": "any", "seed": 0, "method_version": 1, "example": "key", "calls": explanation.calls}
    record |= {"probability": explanation.probability, "explanation": encode_explanation(explanation)}
    write_table(path, ResultFile({"format": "hexp-results", "version": 3}, [record]))
    (record,) = read_result_file(path, explanations=True).records
    return decode_explanation(record, explanation.text)


@pytest.mark.parametrize(
    ("text", "method", "options"),
    [
        (TEXT, "loo", {}),
        (TEXT, "he-loo", {"unit": "glued"}),
        (("a dog sleeps", "no animal rests"), "he-loo", {}),
        (TEXT, "he-lime", {"samples": 50, "layers": 4}),
        (TEXT, "lime", {"samples": 50, "runs": 3}),
        (TEXT, "hedge", {}),
        (TEXT, "he-fast", {}),
        (TEXT, "he-fast", {"budget": 12}),
    ],
)
def test_decode_explanation_restores_every_field(text, method, options, tmp_path):
    explanation = hexp.explain(load_toy_model(score_by_hash), text, method, gold="yes", **options)
    loaded = store_and_load(explanation, tmp_path / "setting.parquet")
    assert_nearly_equal(loaded.to_dict(), explanation.to_dict() | {"id": "key"})
    assert all(loaded.select(k) == explanation.select(k) for k in (1, 2, 3))


def test_decode_explanation_restores_sffa_labels_and_unseen_words(tmp_path):
    model = hexp.train(
        "cnn", ["good film", "bad film"] * 4, ["yes", "no"] * 4, sffa=True, width=4, epochs=1, max_words=5
    )
    with pytest.warns(UserWarning):
        explanation = hexp.explain(model, TEXT, "sffa")
    loaded = store_and_load(explanation, tmp_path / "setting.parquet")
    assert_nearly_equal(loaded.to_dict(), explanation.to_dict() | {"id": "key"})


@given(st.lists(st.floats(2**-20, 1, width=32) | st.floats(-1, -(2**-20), width=32), min_size=1, max_size=40))
def test_round_scores_preserves_the_ranking(scores):
    rounded = np.float32(stored_explanations._round_scores(scores))
    assert np.array_equal(np.sign(np.subtract.outer(rounded, rounded)), np.sign(np.subtract.outer(scores, scores)))
    assert rounded == pytest.approx(scores, rel=1e-3)


def test_load_explanations_joins_the_texts_and_can_be_reported(define_toy_experiment, tmp_path):
    setting = define_toy_experiment()
    results = reproduce("toy", out=tmp_path / "out")
    run = load_explanations("demo-reviews", "he-loo", results=results)
    examples = setting.sample.get_examples(6)
    assert [(item.text, item.gold) for item in run] == [(example.text, example.label) for example in examples]
    expected = hexp.explain(setting.model.classifier, examples[0].text, "he-loo")
    assert [group.positions for group in run[0].groups] == [group.positions for group in expected.groups]
    hexp.browse([run, load_explanations("demo-reviews", "loo", results=results)])
    with pytest.raises(hexp.InputError, match=r"the methods are \['he-loo', 'loo'\]"):
        load_explanations("demo-reviews", "lime", results=results)


def test_load_explanations_opens_the_stored_example_of_version_3():
    directory = Path(__file__).parents[1] / "formats/v3/results"
    run = load_explanations("demo-reviews", "he-loo", results=Results.read(directory))
    expected = json.loads((directory / "expected.json").read_text())["first_merges"]
    assert [explanation.phrase(explanation.groups[0].positions) for explanation in run] == expected


def test_load_explanations_says_how_to_get_a_missing_data_set(no_data, tmp_path):
    result_file = read_result_file(
        next((Path(__file__).parents[1] / "formats/v3/results").glob("*.parquet")), explanations=True
    )
    result_file.header["data"] = "sst2"
    write_table(tmp_path / "setting.parquet", result_file)
    with pytest.raises(hexp.InputError, match="Set HEXP_DATA"):
        load_explanations("sst2", "he-loo", results=Results.read(tmp_path))


def test_compare_with_published_trees_pairs_texts_by_hash(define_toy_experiment, tmp_path, monkeypatch):
    define_toy_experiment()
    results = reproduce("toy", out=tmp_path)
    trees = stored_explanations.read_trees("demo-reviews", "he-loo", results=results).to_dict("records")
    other_merge = {**trees[1], "group_positions": [[0, 99]], "word_scores": [2.0] * len(trees[1]["word_scores"])}
    published = pd.DataFrame([other_merge, trees[0], {**trees[2], "word_scores": [0.0]}])
    monkeypatch.setattr(stored_explanations, "read_published_trees", lambda data: published)
    table = compare_with_published_trees("demo-reviews", results=results)
    assert table["first_merge_agrees"].tolist() == [True, False]
    assert table["published_best_word_score"].tolist() == [max(trees[0]["word_scores"]), 2.0]


def test_read_published_trees_has_whole_trees():
    trees = read_published_trees("sst2")
    assert len(trees) == 805
    assert (trees["group_positions"].map(len) == trees["word_scores"].map(len) - 1).all()


def test_verify_results_agrees_with_fresh_rows_and_detects_changed_ones(no_data, tmp_path):
    reproduce(["sst2", "mnli"], "quick", methods=["loo"], out=tmp_path / "out")
    path = next((tmp_path / "out").glob("sst2.*.parquet"))
    result_file = read_result_file(path)
    for record in result_file.records:
        record |= {name: record[name] + 0.01 for name in record if name == "aopc_pad_10_ceil"}
    write_table(path, result_file)
    table = verify_results(texts=2, methods=["loo"], directory=tmp_path / "out", preset="quick").set_index("data")
    assert table["agrees"].to_dict() == {"demo-reviews": False, "demo-pairs": True}
    assert table["max_difference"].tolist() == pytest.approx([0.01, 0], abs=2e-4)


def skip_without_public_data():
    if not (find_local_file("sst2", "validation") and find_local_file("mnli", "validation_matched")):
        pytest.skip("HEXP_DATA has no SST-2 or MNLI")


def test_verify_results_regenerates_committed_rows_from_the_public_checkpoints():
    skip_without_public_data()
    table = verify_results(texts=2, methods=["loo", "he-adjacent"])
    assert table["agrees"].tolist() == [True] * 4


def test_load_explanations_joins_the_committed_trees_to_the_public_texts():
    skip_without_public_data()
    run = load_explanations("sst2", "he-loo")
    assert len(run) == len(stored_explanations.read_trees("sst2", "he-loo")) > 0
    assert all(len(explanation.groups) == len(explanation.words) - 1 for explanation in run)
