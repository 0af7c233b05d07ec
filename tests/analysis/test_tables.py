import pytest

import hexp


def test_table_per_text_names_the_top_reason_and_the_flip(run):
    row = hexp.table(run, per="text").iloc[3]
    assert (row["reason"], row["flip"], row["scale"]) == ("Webform", "Webform", "log-odds")


def test_table_per_reason_ranks_the_reasons(run):
    assert hexp.table(run).query("row == 3")[["rank", "reason"]].values.tolist() == [[1, "Webform"], [2, "good"]]


def test_table_per_word_has_effects_that_sum_to_the_change_from_the_baseline(run):
    texts = hexp.table(run, per="text")
    totals = hexp.table(run, per="word").groupby("row")["effect"].sum()
    assert totals.tolist() == pytest.approx((texts["value"] - texts["baseline"]).tolist())


def test_table_names_several_runs(run):
    assert set(hexp.table({"old": run, "new": list(run)})["method"]) == {"old", "new"}


def test_table_lists_every_label_of_a_multi_label_model():
    def predict(texts):
        return [[0.9 if label in text else 0.1 for label in "ab"] for text in texts]

    model = hexp.load(predict, labels=["a", "b"], output="multi-label")
    table = hexp.table(hexp.explain_many(model, ["x y", "a b"], labels=[[], ["a", "b"]]), per="text")
    assert table["predicted"].tolist() == table["gold"].tolist() == ["", "a, b"]
