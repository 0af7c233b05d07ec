import numpy as np
import pytest

import hexp
from hexp.experiments import runner
from hexp.experiments.datasets import Dataset, load_data
from hexp.experiments.definitions.registry import EXPERIMENTS
from hexp.experiments.overrides import apply_overrides
from hexp.experiments.runner import reproduce
from tests.toys import RecordingFunction, score_by_keywords

pytestmark = pytest.mark.filterwarnings("ignore::hexp.experiments.datasets.DemoDataWarning")
REVIEWS = load_data("demo-reviews", "train").sample(120)


@pytest.fixture
def function_model():
    return hexp.load(RecordingFunction(score_by_keywords), labels=["negative", "positive"])


def leave_one_out(value, count, words):
    return value(np.ones((1, count))) - value(1 - np.eye(count))


def test_extra_method_is_paired_with_the_others_and_a_change_is_detected(define_toy_experiment, tmp_path):
    define_toy_experiment()
    for _ in range(2):
        results = reproduce("toy", methods=["loo"], extra={"mine": leave_one_out}, out=tmp_path)
    values = results.rows.pivot(index="example", columns="method", values="aopc_del_20")
    assert len(values) == 6
    assert values["mine"].tolist() == values["loo"].tolist()
    with pytest.raises(hexp.InputError, match="'mine' now gives other scores"):
        reproduce("toy", methods=["loo"], extra={"mine": lambda words: range(len(words))}, out=tmp_path)


def test_extra_method_starts_from_the_committed_rows(no_data, tmp_path, monkeypatch):
    monkeypatch.setitem(EXPERIMENTS["sst2"].sizes, "standard", EXPERIMENTS["sst2"].sizes["quick"])
    monkeypatch.setattr("hexp.experiments.definitions.ju2023.get_dataset", lambda *_: Dataset("demo-reviews"))
    committed = tmp_path / "committed"
    committed.mkdir()
    monkeypatch.setattr(runner, "committed_folder", lambda: committed)
    reproduce("sst2", "standard", methods=["loo"])
    (path,) = committed.glob("*.parquet")
    content = path.read_bytes()

    results = reproduce("sst2", "standard", extra={"mine": leave_one_out}, methods=[], texts=2)
    values = results.rows.pivot(index="example", columns="method", values="aopc_pad_20_ceil")
    assert values.count().to_dict() == {"loo": 4, "mine": 2}
    assert (values["mine"] - values["loo"]).abs().max() < 2e-4
    assert path.read_bytes() == content

    reproduce("sst2", "standard", methods=["random"])  # A later commit adds rows.
    results = reproduce("sst2", "standard", extra={"mine": leave_one_out}, methods=[], texts=2)
    assert results.rows["method"].value_counts().to_dict() == {"loo": 4, "random": 4, "mine": 2}


def test_own_function_and_file_replace_the_model_and_texts(no_data, function_model, tmp_path):
    lines = [f"{text},{label}\n" for text, label in zip(REVIEWS.texts, REVIEWS.labels)]
    (tmp_path / "mine.csv").write_text("".join(["text,gold\n", *lines]))
    with pytest.warns(UserWarning, match="Omitted: .*acd"):
        results = reproduce(
            "sst2", "quick", model=function_model, data=hexp.read_texts(tmp_path / "mine.csv", label="gold")
        )
    assert {"he-loo", "hedge", "he-lime (paper)", "he-loo (new words)"} <= set(results.rows["method"])
    assert set(results.get_values(metrics=["aopc_del_20", "aopc_pad_20"])["metric"]) == {"aopc_del_20"}
    assert results.settings["data"].item().startswith("own-")


def test_own_texts_are_split_into_disjoint_training_and_test_sets():
    settings = EXPERIMENTS["lambda"].get_settings("quick")
    setting, *_ = apply_overrides(settings, extra=None, model=None, data=(REVIEWS.texts, REVIEWS.labels))
    training_texts = set(setting.model.training_data.load("train").texts)
    test_texts = {example.text for example in setting.sample.get_examples(None)}
    assert (len(training_texts), len(test_texts)) == (96, 24)
    assert training_texts | test_texts == set(REVIEWS.texts)


def test_exact_rejects_long_texts_before_any_model_call(function_model):
    function_model.function.batches.clear()
    data = ([f"good {'word ' * 24}", f"bad {'word ' * 24}"], ["positive", "negative"])
    with pytest.raises(hexp.InputError, match="texts of 2 to 14 words"):
        reproduce("exact", "quick", model=function_model, data=data)
    assert not function_model.function.batches


def test_invalid_data_row_is_named(function_model):
    with pytest.raises(hexp.InputError, match="`data` row 1 is invalid: text=None"):
        reproduce("sst2", "quick", model=function_model, data=(["good", None], ["positive", "negative"]))
