"""The committed tables, and the findings in the manual and the notebooks, follow from the committed rows."""

import re
import runpy
from pathlib import Path

import pytest

from hexp.experiments import Results, claims, means, table
from hexp.experiments.reporting.claims import EQUIVALENCE_MARGIN, LOG_ODDS_MARGIN
from hexp.experiments.reporting.export import TABLES_BY_SECTION, render_gallery

ROOT = Path(__file__).parents[2]
FIGURES = ROOT / "figures"


@pytest.fixture(scope="module")
def results():
    return Results.read(FIGURES / "data")


def test_committed_tables_follow_from_the_committed_rows(results):
    expected_pages = {FIGURES / "claims.md": claims(results), FIGURES / "README.md": render_gallery(results)}
    for section, specs in TABLES_BY_SECTION.items():
        expected_pages |= {FIGURES / section / f"{name}.md": table(results, name, details=True) for name in specs}
    script = runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))
    for path in script["list_pages"]():
        expected_pages[path] = script["update_page"](path.read_text(encoding="utf-8"), results)

    outdated = [path.name for path, page in expected_pages.items() if path.read_text(encoding="utf-8") != page]
    assert outdated == [], "Run `make figures`."


def test_readmes_differences_and_verdicts_are_those_of_the_claims(results):
    rows = re.findall(r"\| ([\d.]+ \| -?[\d.]+ \[.+\]) \| ([a-z,: ]+) \|", (ROOT / "README.md").read_text("utf-8"))
    page = claims(results)

    assert len(rows) == 7
    for differences, verdict in rows:
        assert re.search(rf"{re.escape(differences)} \| [\d,]+ \| {verdict}", page)


def get_means(results, name, metric, column="mean", block=0):
    """Return one column of a table's block, with a row for each setting and a column for each method."""
    rows = means(results, name)
    rows = rows[(rows["metric"] == metric) & (rows["block"] == block)]
    return rows.pivot(index=["network", "data"], columns="method", values=column)


def get_differences_from_loo(results, setting):
    """Return the mean, both bounds and the text count of each tree's difference from LOO, with k rounded up."""
    return [
        get_means(results, "ju-he-loo-gap", "aopc_mean_ceil", column).loc[setting].round(3)
        for column in ("mean", "low", "high", "n")
    ]


@pytest.mark.parametrize(
    ("setting", "expected_advantage", "expected_scores", "expected_rule_gains", "expected_agreement"),
    [
        (("distilbert-sst2", "sst2"), [0.08, 0.067, 0.094, 872], [0.518, 0.438], [0.114, 0.064, 0.001], 0.22),
        (("bert-base", "sst2"), [0.095, 0.081, 0.111, 872], [0.459, 0.365], [0.133, 0.062, 0.03], 0.27),
        (("minilm-nli", "mnli"), [0.076, 0.064, 0.089, 1000], [0.72, 0.644], [0.143, 0.141, 0.019], 0.26),
    ],
)
def test_findings_on_he_loo_hold(
    results, setting, expected_advantage, expected_scores, expected_rule_gains, expected_agreement
):
    mean, low, high, text_count = get_differences_from_loo(results, setting)
    assert [column["he-loo"] for column in (mean, low, high, text_count)] == expected_advantage
    assert mean[["he-loo (best layer)", "he-random (best layer)", "he-loo (new words)"]].tolist() == expected_rule_gains
    assert (low["he-loo (new words)"] < 0 < high["he-loo (new words)"]) == (setting[0] == "distilbert-sst2")
    assert high["he-random"] < 0
    assert mean["he-random"] < mean["he-adjacent"] < mean["he-loo"]
    assert low["he-adjacent"] > 0 if setting[1] == "mnli" else mean["he-adjacent"] < 0

    scores = get_means(results, "ju-table-1", "aopc_mean_ceil").loc[setting]
    assert scores[["he-loo", "loo"]].round(3).tolist() == expected_scores
    assert round(get_means(results, "ju-trees", "first_merge_agrees").loc[setting, "he-loo"], 2) == expected_agreement


def test_authors_model_is_more_saturated_than_ours(results):
    moderate = get_means(results, "ju-confidence", "best_word_is_moderate").xs("sst2", level="data").round(2)

    assert moderate["he-loo"].to_dict() == {"bert-base": 0.12, "distilbert-sst2": 0.19}
    assert (moderate["he-loo (authors)"] == 0.06).all()


def test_findings_on_table_1s_costly_methods_hold(results):
    measured, published = (
        get_means(results, "ju-table-1", "aopc_mean_ceil", column, block=1).droplevel("data")
        for column in ("mean", "published")
    )
    networks = ["bert-base", "distilbert-sst2", "minilm-nli"]
    gaps = (measured - published).loc[networks].round(2)
    assert gaps[["loo", "l-shapley", "acd", "he-lime (paper)"]].abs().max(axis=None) <= 0.06
    assert gaps["lime (paper)"].tolist() == [0.01, 0.07, 0.04]
    assert gaps["he-loo"].tolist() == [-0.09, -0.01, -0.06]
    assert gaps["hedge"].tolist() == [-0.19, -0.08, -0.36]
    assert (measured["hedge (by removal)"] - published["hedge"])[networks].abs().lt([0.05, 0.04, 0.04]).all()

    gains = get_means(results, "ju-protocol", "aopc_mean_ceil").droplevel("data").loc[networks].round(3)
    assert gains["he-lime (paper)"].tolist() == [0.015, 0.021, 0.047]
    assert gains["lime (paper)"].tolist() == [0.031, 0.022, 0.042]
    assert (gains["he-lime (paper, per data set)"] == 0).all()


def test_single_columns_of_table_1_differ_by_at_most_the_stated_amounts(results):
    rows = means(results, "ju-table-1").query("method != 'hedge' and metric.str.endswith('0_ceil')")

    assert (rows["mean"] - rows["published"]).abs().groupby(rows["block"]).max().round(2).tolist() == [0.07, 0.14]


def test_authors_code_does_not_give_he_lime_its_published_advantage(results):
    difference = means(results, "ju-released-code").set_index("metric").loc["aopc_mean_ceil"]
    assert [round(difference[column], 3) for column in ("mean", "low", "high", "n")] == [-0.004, -0.01, 0.003, 150]

    verdicts = re.findall(r"\| 150 \| ([a-z ]+) \|", claims(results, "ju-released-code", details=True))
    assert verdicts == ["no difference", "no difference"]


def test_he_loos_advantage_falls_short_by_the_stated_amounts(results):
    rows = means(results, "ju-figure-5").query("method == 'he-loo' and metric.str.endswith('_ceil')")
    shortfalls = (rows["published"] - rows["mean"]).round(2)

    assert shortfalls[rows["metric"] == "aopc_mean_ceil"].agg(["min", "max"]).tolist() == [0.02, 0.04]
    assert shortfalls.max() == 0.08
    assert rows.loc[shortfalls.idxmax(), ["network", "metric"]].tolist() == ["distilbert-sst2", "aopc_del_20_ceil"]


def test_published_trees_fit_the_published_aopc_only_with_k_rounded_up(results):
    rows = means(results, "ju-rounding").query("data == 'sst2'").set_index("metric")
    errors = (rows["mean"] - rows["published"]).abs()

    assert errors[["best_node_10_ceil", "best_node_20_ceil"]].max() < 0.01
    assert errors[["best_node_10", "best_node_20"]].min() > 0.025


def test_findings_on_he_fast_hold(results):
    low = means(results, "exact-lead").groupby("metric")["low"]
    assert low.min()["smallest_flip"] > 0 > low.max()["strongest_pair"]
    against_shap = get_means(results, "he-fast-against-shap", "aopc_mean")["he-fast"].droplevel("network")
    assert against_shap[["sst2", "mnli", "imdb"]].round(2).tolist() == [0.1, 0.1, 0.15]

    difference = means(results, "long-texts-differences").set_index("metric").loc["comprehensiveness_del"]
    assert [round(difference[column], 2) for column in ("mean", "low", "high", "n")] == [0.14, 0.08, 0.19, 80]
    scores = get_means(results, "long-texts", "comprehensiveness_del")[["he-fast", "shap"]]
    assert scores.round(2).to_numpy().tolist() == [[0.6, 0.46]]

    precision = get_means(results, "shortcut", "shortcut_precision")[["he-fast", "he-fast (pad)", "shap"]]
    assert precision.round(2).to_numpy().tolist() == [[0.8, 1, 0.95], [0.75, 0.91, 0.7]]


def test_findings_on_accuracy_hold(results):
    small_networks = means(results, "babiker-table-2")
    assert (small_networks["mean"] - small_networks["published"]).abs().max() < 0.04

    encoders = get_means(results, "babiker-table-6", "accuracy").loc["distilroberta-base"]
    assert encoders.loc["imdb", ["plain", "sffa"]].round(3).tolist() == [0.891, 0.834]

    sst2 = means(results, "ju-accuracy").query("data == 'sst2'")
    assert (sst2["published"] - sst2["mean"]).abs().max() < 0.01


def test_findings_on_sffas_baselines_hold(results):
    measured, published = (
        get_means(results, "babiker-table-3", "comprehensiveness_del", column) for column in ("mean", "published")
    )
    gaps = measured - published
    assert round(measured.loc[("cnn-paper", "ag_news"), "lime"], 3) == 0.666
    assert gaps.loc["cnn-paper", "sffa"].abs().between(0.045, 0.07).all()
    assert gaps.loc["cnn-paper", "lime"].between(0.2, 0.4).all()
    assert gaps.loc["attbilstm-paper", "sffa"].round(2).agg(["min", "max"]).tolist() == [-0.28, -0.14]
    matching = gaps.loc["attbilstm-paper"].loc[["imdb", "yelp_polarity"], ["l-shapley", "integrated-gradients", "lime"]]
    assert matching.abs().max(axis=None) < 0.06
    assert (measured.max(axis=1) < published["sffa"])[["attbilstm", "attbilstm-paper"]].all()
    assert (measured["lime"] > measured["sffa"] - 0.01).all()
    closed_fraction = (measured["lime"] - measured["lime (absolute)"]) / gaps["lime"]
    assert closed_fraction["cnn-paper"].min() > 2 / 3


def test_deletion_explains_the_sufficiency_of_the_ag_news_bilstm(results):
    deleted, padded, random_deleted, random_padded = (
        get_means(results, "babiker-table-3", metric).loc[("attbilstm-paper", "ag_news")]
        for metric in ("sufficiency_del", "sufficiency_pad", "comprehensiveness_del", "comprehensiveness_pad")
    )
    methods = ["sffa", "l-shapley", "c-shapley", "integrated-gradients", "lime"]

    assert (deleted[methods].round(1) == 0.3).all()
    assert (padded[methods] < 0).all()
    assert round(random_deleted["random"] / random_padded["random"]) == 3


def test_margins_exceed_the_variation_between_training_seeds(results):
    listing = TABLES_BY_SECTION["babiker2023"]["training-seeds"].build_listing(results).set_index("Quantity")
    deviations = listing["Standard deviation"]
    is_log_odds = deviations.index.str.contains("log-odds")

    assert listing.notna().all(axis=None)
    assert round(deviations[~is_log_odds].max(), 3) == 0.012 < EQUIVALENCE_MARGIN
    assert round(deviations[is_log_odds].max(), 2) == 0.13 < LOG_ODDS_MARGIN


def test_each_training_seed_reverses_the_claim_on_lambda(results):
    values = results.get_values(["lambda"], ["log_odds_zero_5w"]).query("method == 'sffa'")
    scores = values.pivot_table(index=["data", "run"], columns="variant", values="value")

    assert len(scores) == 4
    assert (scores["1e-06"] - scores["0.8"]).min() > 0.7
    assert round(scores.loc[("imdb", 1), "0.8"] - scores.loc[("imdb", 0), "0.8"], 2) == 0.66


def test_sffas_spans_are_not_more_cohesive_at_equal_length(results):
    rows = means(results, "cohesion-lengths")
    is_length = rows["metric"] == "span_length"

    assert round(rows.loc[is_length, "mean"].min()) == -9
    assert rows.loc[~is_length, "low"].max() < 0
    assert rows.loc[~is_length, "mean"].abs().max() < 0.02


def test_findings_on_sffas_ablations_hold(results):
    loss_term = get_means(results, "loss-term", "comprehensiveness_del")
    assert (loss_term["sffa"] - loss_term["plain"]).min() > 0.1

    log_odds = get_means(results, "babiker-figure-3", "log_odds_zero_5w")
    assert (log_odds["1e-06"] - log_odds["0.0006"]).abs().max() < 0.1
    assert (log_odds[["1e-06", "0.0006", "0.1", "0.8"]].idxmin(axis=1) == "0.8").all()
    loo_log_odds = get_means(results, "babiker-figure-3", "loo_log_odds")
    gains = [(scores["1e-06"] - scores["0.8"])["cnn"].round(1).to_dict() for scores in (log_odds, loo_log_odds)]
    assert gains == [{"imdb": 1.0, "ag_news": 1.1}, {"imdb": 1.0, "ag_news": 0.8}]
    assert (log_odds - loo_log_odds)[["100", "10000"]].min(axis=None) > 1.5

    against_lime = get_means(results, "loss-target", "comprehensiveness_minus_lime").loc["cnn"]
    assert (against_lime.idxmax(axis=1) == "predicted").all()
    assert against_lime.loc["ag_news", "predicted"] > 0 > against_lime.loc["imdb", "predicted"]
