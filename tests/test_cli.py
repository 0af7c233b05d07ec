"""The command line."""

import csv
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest

import hexp
from hexp.cli import main

SERVING_MODULE = """
import hexp
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

def predict(texts):
    return [[0.2, 0.8] if "good" in text else [0.9, 0.1] for text in texts]

pipeline = make_pipeline(CountVectorizer(), LogisticRegression()).fit(["good", "bad"], ["positive", "negative"])
loaded = hexp.load(predict, labels=["negative", "positive"])
"""
MODEL = "cli_serving:loaded"


class TagCollector(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "cli_serving.py").write_text(SERVING_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def write_reviews(*rows):
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["ref", "review", "gold"], *rows])
    return ["explain", MODEL, "in.csv", "--out", "out", "--id-column", "ref", "--label-column", "gold"]


def test_text_with_a_model_directory_prints_the_reasons(tmp_path, capsys):
    hexp.train("cnn", ["a good plot", "a bad plot"] * 50, ["yes", "no"] * 50, width=8, batch_size=8, out="model")
    assert main(["explain", "model", "--text", "a bad plot", "--method", "he-loo", "--target", "0"]) == 0
    explanation = hexp.explain(hexp.load(tmp_path / "model"), "a bad plot", "he-loo", target=0)
    assert explanation.phrase(explanation.reasons[0].positions) in capsys.readouterr().out


def test_fixed_keeps_one_text_of_each_pair_whole():
    Path("pair_serving.py").write_text("def predict(pairs):\n    return [[0.4, 0.6] for _ in pairs]\n")
    Path("in.csv").write_text("query,passage\nbest plot,a good plot\n")
    arguments = ["explain", "pair_serving:predict", "in.csv", "--out", "out", "--labels", "no", "yes"]
    assert main([*arguments, "--text-column", "query", "passage", "--fixed", "first"]) == 0
    assert hexp.read("out")[0].seen == (2, 3, 4)


@pytest.mark.parametrize(
    "model_arguments",
    [["cli_serving:loaded"], ["cli_serving:pipeline"], ["cli_serving:predict", "--labels", "negative", "positive"]],
)
def test_module_object_is_loaded_and_gold_takes_an_index(model_arguments, capsys):
    outputs = []
    for gold in ("0", "negative", "positive"):
        assert main(["explain", *model_arguments, "--text", "a good plot", "--gold", gold, "--target", "gold"]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != outputs[2]


def test_module_object_is_found_in_the_working_directory_by_a_new_process():
    script = "import sys; from hexp.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-P", "-c", script, "explain", "cli_serving:pipeline", "--text", "a good plot"]
    assert "positive" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_file_gives_a_run_groups_and_a_report(capsys):
    markup = '<img src=x onerror="alert(1)"> </script> good'
    command = write_reviews(["=A1", "=bad", "0"], ["b", "", ""], ["<i>", markup, " Positive "])
    assert main(command) == 3
    assert "Row 3: The text is empty." in capsys.readouterr().err
    run = hexp.read("out")
    assert [(explanation.id, explanation.gold) for explanation in run] == [("=A1", "negative"), ("<i>", "positive")]
    groups = list(csv.DictReader(Path("out/groups.csv").read_text("utf-8-sig").splitlines()))
    assert groups[0]["id"] == "'=A1"
    assert not any(cell.startswith("=") for row in groups for cell in row.values())
    report = Path("out/report.html").read_text("utf-8")
    assert "Row 3" in report
    assert not TagCollector(report).tags & {"img", "i", "link"}
    assert main([*command, "--budget", "5"]) == 2
    assert "budget" in capsys.readouterr().err


def test_exit_status_tells_complete_incomplete_and_failed_runs_apart(capsys):
    command = [*write_reviews(["a", "a good film", "1"], ["b", "a bad film", "0"]), "--method", "loo"]
    assert main([*command, "--total-calls", "5"]) == 3
    assert main(command) == 0
    assert main([*command, "--max-calls", "2", "--target", "gold", "--out", "other"]) == 2
    command = write_reviews(["a", "a good film", "1"], ["b", "a rather bad film", "0"])
    assert main([*command, "--method", "loo", "--max-calls", "2", "--out", "failed"]) == 1
    assert not Path("failed/report.html").exists()


@pytest.mark.parametrize(("second_gold", "expected_ids"), [("positive", ["b"]), ("negative", [])])
def test_only_errors_explains_the_errors(capsys, second_gold, expected_ids):
    command = write_reviews(["a", "a good film", "positive"], ["b", "a bad film", second_gold])
    assert main([*command, "--only", "errors"]) == 0
    run = hexp.read("out")
    assert ([explanation.id for explanation in run], len(run.predictions)) == (expected_ids, 2)
    assert f"The other {2 - len(expected_ids)} predictions are correct" in capsys.readouterr().out
    assert Path("out/report.html").exists()


def test_empty_delimiter_reads_a_text_on_each_line():
    lines = ["good,1", "bad,0", "good film,1"]
    Path("in.csv").write_text("\n".join(lines))
    assert main(["explain", MODEL, "in.csv", "--out", "out", "--delimiter", "", "--header", "0"]) == 0
    assert [explanation.text for explanation in hexp.read("out")] == lines


def test_control_characters_do_not_reach_the_terminal(capsys):
    Path("cli_echo.py").write_text("def predict(texts):\n    raise OSError(texts[0])")
    Path("in.txt").write_text("a \x1b[2J film\n")
    assert main(["explain", "cli_echo:predict", "in.txt", "--out", "out", "--labels", "a", "b"]) == 2
    error = capsys.readouterr().err
    assert "\x1b" not in error
    assert "\\x1b[2J" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([MODEL], "FILE or --text"),
        ([MODEL, "in.csv"], "--out"),
        ([MODEL, "missing.csv", "--out", "out"], "missing.csv"),
        ([MODEL, "in.csv", "--out", "out", "--gold", "1"], "--label-column"),
        ([MODEL, "in.csv", "--out", "out", "--only", "errors"], "--label-column"),
        ([MODEL, "--text", " "], "empty"),
        ([MODEL, "--text", "a", "b", "c"], "quotation marks"),
        ([MODEL, "--text", "a", "--total-calls", "5", "--header", "0"], "--header, --total-calls can be used only"),
        ([MODEL, "--text", "a", "--scheduler", "tcp://127.0.0.1:1"], "--scheduler can be used only"),
        (["cli_serving:missing", "--text", "a"], "no attribute 'missing'"),
        (["missing_module:model", "--text", "a"], "No module named 'missing_module'"),
    ],
)
def test_invalid_arguments_print_a_message(capsys, arguments, message):
    assert main(["explain", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("agreements", "exit_status"), [([True, True], 0), ([True, False], 1)])
def test_verify_passes_its_options_and_fails_on_a_difference(monkeypatch, capsys, agreements, exit_status):
    calls = []

    def verify_results(**options):
        calls.append(options)
        return pd.DataFrame({"method": ["loo", "he-loo"], "agrees": agreements})

    monkeypatch.setattr("hexp.experiments.verify_results", verify_results)
    assert main(["verify", "--texts", "2", "--data", "saved"]) == exit_status
    assert calls == [{"texts": 2, "directory": Path("saved")}]
    assert "he-loo" in capsys.readouterr().out


def test_explain_text_reports_a_failing_model_without_a_traceback(capsys):
    Path("cli_failing.py").write_text("def predict(texts):\n    raise RuntimeError('service down')\n")
    assert main(["explain", "cli_failing:predict", "--labels", "a", "b", "--text", "hello"]) == 2
    assert capsys.readouterr().err == "hexp: predict failed: RuntimeError: service down\n"
