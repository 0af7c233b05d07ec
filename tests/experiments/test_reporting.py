"""From constructed result files to tables and figures."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from hexp import InputError
from hexp.experiments import Results, claims, compare_methods, figure, means, table, write_all
from hexp.experiments.definitions.babiker2023_tables import count_cnn_parameters
from hexp.experiments.reporting.export import TABLES
from hexp.experiments.reporting.typesetting import Grid
from hexp.experiments.specs import AOPC_CEIL_METRICS, AOPC_METRICS
from hexp.models.networks import CNN


def add_results(directory, rows, options=None, **labels):
    """Write `rows` as a result file of version 2, which is plain JSON Lines, and read the whole directory."""
    defaults = {"preset": "standard", "experiment": "sst2", "data": "sst2", "network": "distilbert-sst2"}
    labels = {**defaults, "variant": "plain", "run": 0, **labels}
    for method in dict.fromkeys(row.get("method") for row in rows):
        header = {
            "format": "hexp-results",
            "version": 2,
            **labels,
            "settings": {"model": {"network": labels["network"], "rows": None, "options": options or {}}},
            "weights": "0",
            "rows": {"method": method, "seed": 0, "method_version": 1} if method else {},
            "history": [],
            "versions": {},
        }
        lines = [header, *(row for row in rows if row.get("method") == method)]
        path = directory / f"{len(list(directory.iterdir()))}.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Results.read(directory)


def build_rows(method, values, metrics=AOPC_METRICS):
    return [
        {"example": str(index), "split": "test", "method": method, **dict.fromkeys(metrics, float(value))}
        for index, value in enumerate(values)
    ]


def test_means_compares_methods_only_on_shared_texts(tmp_path):
    """The first ten texts are hard, and only they have the costly method, which is the better one."""
    results = add_results(tmp_path, build_rows("loo", [0.1] * 10 + [0.9] * 30) + build_rows("hedge", [0.2] * 10))
    rows = means(results, "ju-table-1").query("metric == 'aopc_mean'")

    assert rows[["block", "method", "n", "mean"]].round(6).to_numpy().tolist() == [
        [0, "loo", 40, 0.7],
        [1, "loo", 10, 0.1],
        [1, "hedge", 10, 0.2],
    ]
    assert "| LOO | 0.100 (0.348) |" in table(results, "ju-table-1")


def test_table_has_the_papers_rows_columns_and_average(tmp_path):
    add_results(tmp_path, build_rows("he-loo", [0.25, 0.75]) + build_rows("shap", [0.1]))
    results = add_results(tmp_path, build_rows("he-loo", [1.0]), experiment="mnli", data="mnli", network="minilm-nli")
    text = table(results, "ju-table-1")

    sst2_cells = "0.500 (0.439) | 0.500 (0.590) | 0.500 (0.429) | 0.500 (0.563)"
    mnli_cells = "1.000 (0.763) | 1.000 (0.785) | 1.000 (0.747) | 1.000 (0.768)"
    assert f"| HE-LOO | {sst2_cells} | {mnli_cells} | 0.750 (0.636) |" in text
    assert "shap" not in text
    assert "shap †" in table(results, "ju-table-1", details=True)


def test_table_and_claims_show_each_model_under_the_first_rounding_that_it_has(tmp_path):
    both_roundings = (*AOPC_METRICS, *AOPC_CEIL_METRICS)
    add_results(tmp_path, build_rows("loo", [0.1], both_roundings) + build_rows("he-loo", [0.2], both_roundings))
    results = add_results(tmp_path, build_rows("loo", [0.1]) + build_rows("he-loo", [0.2]), network="bert-base")

    assert re.findall(r": k rounded (\w+)", table(results, "ju-table-1")) == ["up", "to"]
    assert re.findall(r"SST-2, (\S+, k [\w ]+) \|", claims(results, "ju-table-1")) == [
        "DistilBERT, k rounded up",
        "BERT-base, k to the nearest",
    ]


def test_table_shows_a_complete_setting_before_an_unfinished_one(tmp_path):
    add_results(tmp_path, build_rows("loo", [0.1]))
    results = add_results(tmp_path, build_rows("loo", [0.1]) + build_rows("he-loo", [0.2]), network="bert-base")

    assert re.findall(r"\*\*(.+):", table(results, "ju-table-1")) == ["BERT-base", "Public checkpoints"]


@pytest.mark.parametrize(("text_count", "expected"), [(99, {"bert-base"}), (100, {"bert-base", "distilbert-sst2"})])
def test_means_omits_a_small_sample_beside_a_large_one(tmp_path, text_count, expected):
    add_results(tmp_path, build_rows("loo", [0.1] * text_count))
    results = add_results(tmp_path, build_rows("loo", [0.1] * 100), network="bert-base")

    assert set(means(results, "ju-table-1")["network"]) == expected


def test_training_seeds_lists_each_seeds_paired_difference_and_their_deviation(tmp_path):
    for run, sffa_score in enumerate((0.5, 0.6, 0.7)):
        rows = [
            *build_rows("sffa", [sffa_score] * 2, ["comprehensiveness_del"]),
            *build_rows("lime", [0.5, 0.7], ["comprehensiveness_del"]),
        ]
        labels = {"experiment": "training-seeds", "data": "imdb", "network": "cnn", "run": run}
        add_results(tmp_path, [*rows, {"correct": "1110"}], variant="sffa", **labels)
        results = add_results(tmp_path, [{"correct": "1100"}], variant="plain", **labels)
    text = table(results, "training-seeds")

    assert "| SFFA − LIME in comprehensiveness | 2 | 0.100 | -0.100 | 0.000 | 0.100 |" in text
    assert "| accuracy with − without the loss term | 4 | 0.000 | 0.250 | 0.250 | 0.250 |" in text


def test_means_selects_the_best_run_per_text_and_per_data_set(tmp_path):
    runs = [[0.5, 0.1], [0.0, 0.8], [0.3]]
    rows = [
        row | {f"{metric} by level": values for metric in AOPC_METRICS}
        for row, values in zip(build_rows("lime (paper)", map(max, runs)), runs)
    ]
    results = add_results(tmp_path, rows + build_rows("lime", [0] * 3))

    assert means(results, "ju-protocol")["mean"].tolist() == pytest.approx([1.6 / 3, 1.2 / 3])


def test_means_sorts_lambda_as_a_number_and_subtracts_loo_on_the_same_model(tmp_path):
    for lam, run, sffa_score in ((100, 0, -1), (1e-6, 0, -4), (1e-6, 1, -6), (20, 0, -2), (0.8, 0, -3)):
        rows = build_rows("sffa", [sffa_score], ["log_odds_zero_5w"]) + build_rows("loo", [-2], ["log_odds_zero_5w"])
        labels = {"experiment": "lambda", "data": "imdb", "network": "cnn", "variant": f"{lam:g}", "run": run}
        results = add_results(tmp_path, rows, {"lam": lam}, **labels)
    rows = means(results, "babiker-figure-3").query("metric == 'log_odds_minus_loo'")

    assert list(zip(rows["method"], rows["mean"])) == [("1e-06", -3), ("0.8", -1), ("20", 0), ("100", 1)]


@pytest.mark.parametrize(("error_count", "expected"), [(5, "reproduced"), (20, "inconclusive"), (50, "reversed")])
def test_claims_judges_accuracy_against_the_margin(tmp_path, error_count, expected):
    for variant, count in (("plain", 0), ("sffa", error_count)):
        rows = [{"correct": "0" * count + "1" * (1000 - count)}]
        results = add_results(tmp_path, rows, experiment="cnn", data="imdb", network="cnn", variant=variant)

    assert f"| 1,000 | {expected}" in claims(results, "babiker-table-2")


def test_compare_methods_judges_a_users_method_against_any_row(tmp_path):
    noise = 0.01 * (-1) ** np.arange(20)
    levels = {"random": 0.0, "loo": 0.4, "he-loo": 0.5, "shap": 0.3}
    rows = [row for method, level in levels.items() for row in build_rows(method, np.full(40, level))]
    results = add_results(tmp_path, rows + build_rows("mine | <b>", 0.4 + noise))
    lines = compare_methods(results, "mine | <b>", ["shap", "loo", "he-loo"]).splitlines()

    assert [line.split(" | ")[-2:] for line in lines[-3:]] == [
        ["20", f"{verdict} |"] for verdict in ("better", "no difference", "worse")
    ]
    assert "| mine &#124; &lt;b> † | 0.400 |" in table(results, "ju-table-1")
    with pytest.raises(InputError, match="Unknown method 'hedge'"):
        compare_methods(results, "mine | <b>", "hedge")


def test_table_says_if_rows_come_from_an_earlier_method_version(tmp_path):
    """The rows have version 1, which is LOO's current version and not HE-fast's."""
    results = add_results(tmp_path, build_rows("loo", [0.5]) + build_rows("he-fast", [0.5]))

    assert "The rows of HE-fast come from an earlier version" in table(results, "ju-table-1", details=True)


@pytest.mark.parametrize("name", ["ju-table-1", "ju-figure-5"])
def test_figure_shows_a_users_model_beside_the_defined_ones(tmp_path, name):
    rows = build_rows("loo", [0.1, 0.2]) + build_rows("he-loo", [0.2, 0.4])
    add_results(tmp_path, rows)
    results = add_results(tmp_path, rows, network="my-model")

    titles = [panel.get_title().splitlines()[0] for panel in figure(results, name).axes]
    assert titles == ["SST-2, my-model", "SST-2, DistilBERT"]


def test_every_table_renders_with_almost_no_rows(tmp_path):
    results = add_results(tmp_path, build_rows("shap", [0.5]))

    assert all(table(results, name, details=True).startswith("### ") and figure(results, name) for name in TABLES)
    assert "(0.643)" in table(results, "babiker-table-3")
    assert "not run" in claims(results)
    with pytest.raises(InputError, match="Unknown table 'ju-table-2'"):
        table(results, "ju-table-2")


def test_write_all_keeps_another_readme_and_the_committed_figures(tmp_path):
    (tmp_path / "rows").mkdir()
    results = add_results(tmp_path / "rows", build_rows("loo", [0.4, 0.6]), preset="quick")
    (tmp_path / "README.md").write_text("Mine")
    paths = write_all(results, tmp_path)

    assert (tmp_path / "README.md").read_text() == "Mine"
    assert {path.suffix for path in paths if path.stem == "ju-table-1"} == {".md", ".tex", ".csv", ".png", ".pdf"}
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="standard preset's figures"):
        write_all(results, tmp_path)


def test_grid_escapes_latex():
    latex = Grid([["", "10% ↓"], ["[a]_b & c", r"\input"]]).to_latex("50%")

    assert r"\caption{50\%}" in latex
    assert r"{[}a{]}\_b \& c & \textbackslash{}input \\" in latex


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="LaTeX is not installed")
@pytest.mark.parametrize("column_count", [1, 12])
def test_grid_to_latex_compiles_and_fits_the_line(tmp_path, column_count):
    rows = [["", *["SST-2, pad 10% ↓"] * column_count], ["[a]_b † | `c`", *["-0.1 [-0.2, 0.0] (0.3)"] * column_count]]
    latex = Grid(rows).to_latex("50% < 1e-6")
    document = rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{latex}\end{{document}}"
    (tmp_path / "table.tex").write_text(document)
    subprocess.run(["pdflatex", "-interaction=batchmode", "table.tex"], cwd=tmp_path, check=True)

    assert "Overfull" not in (tmp_path / "table.log").read_text()
    assert latex.count("$-$") == 2 * column_count


def test_count_cnn_parameters_matches_the_network_and_the_paper(tmp_path):
    network = CNN(100, 4, 256, 0.0)
    listing = means(add_results(tmp_path, build_rows("loo", [0])), "cnn-parameters").set_index("Parameters")

    assert sum(count_cnn_parameters(100, 4).values()) == sum(weights.numel() for weights in network.parameters())
    assert listing.loc["with both"].tolist() == ["3,361,282", "16,079,364"]


CNN_LABELS = {"experiment": "cnn", "data": "imdb", "network": "cnn"}


def test_means_omits_every_method_on_the_control_model(tmp_path):
    metrics = ["comprehensiveness_del"]
    add_results(tmp_path, build_rows("loo", [0.9], metrics), **CNN_LABELS, variant="plain")
    results = add_results(tmp_path, build_rows("loo", [0.3], metrics), **CNN_LABELS, variant="sffa")
    assert means(results, "babiker-table-3")["mean"].tolist() == [0.3]


def test_means_averages_only_the_training_runs_that_all_methods_have(tmp_path):
    metrics = ["comprehensiveness_del"]
    rows = build_rows("sffa", [0.2], metrics) + build_rows("lime", [0.3], metrics)
    add_results(tmp_path, rows, **CNN_LABELS, variant="sffa")
    results = add_results(tmp_path, build_rows("sffa", [0.9], metrics), **CNN_LABELS, variant="sffa", run=1)
    assert means(results, "babiker-table-3").set_index("method")["mean"].to_dict() == {"sffa": 0.2, "lime": 0.3}


def test_means_rejects_two_presets_of_one_setting(tmp_path):
    add_results(tmp_path, build_rows("loo", [0.1]))
    results = add_results(tmp_path, build_rows("loo", [0.9]), preset="quick")
    with pytest.raises(InputError, match="their preset differs"):
        means(results, "ju-table-1")


def test_claims_use_deletion_alone_for_a_model_without_a_pad_token(tmp_path):
    metrics = ["aopc_del_10_ceil", "aopc_del_20_ceil"]
    rows = build_rows("loo", [0.1] * 12, metrics) + build_rows("he-loo", [0.3] * 12, metrics)
    results = add_results(tmp_path, rows, network="function")
    assert "| 0.200 [0.200, 0.200] | 12 | reproduced |" in claims(results, "ju-table-1")
