"""Each feature on 50 texts, and on 500.

The model is TF-IDF with logistic regression, and the texts are from AG News's test set. Runs use the default method.
Each figure is the CPU seconds of one call. In Python the imports are warm, and a command starts a new process.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hexp
from benchmark.timing import Rows, fit_tfidf_pipeline, measure_seconds
from hexp.experiments import load_data
from hexp.storage import write_csv

TEXT_COUNTS = (20, 50, 500)
"""The first is the warm-up."""
MODEL_MODULE = "import pathlib, pickle\nestimator = pickle.loads(pathlib.Path('estimator.pickle').read_bytes())\n"


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def run_command(*arguments: str) -> None:
    search_path = os.pathsep.join(sys.path)  # PYTHONPATH may be relative to the original working directory.
    environment = os.environ | {"PYTHONPATH": search_path}
    subprocess.run([sys.executable, "-m", "hexp", *arguments], check=True, capture_output=True, env=environment)


def prepare_workloads(estimator: Any, text_count: int) -> dict[str, Callable[[], object]]:
    """Return the workloads in the order in which they must run. They read and write in the working directory."""
    data: Any = load_data("ag_news", "test").sample(text_count)
    model = hexp.load(estimator)
    write_csv(Path("texts.csv"), [("text", "gold"), *zip(data.texts, data.labels)])
    Path("estimator.pickle").write_bytes(pickle.dumps(estimator))
    Path("serving.py").write_text(MODEL_MODULE)
    explain_many = partial(hexp.explain_many, model, data.texts, labels=data.labels)
    explain_file = partial(run_command, "explain", "serving:estimator", "texts.csv", "--label-column", "gold")
    return {
        "`explain_many`": partial(explain_many, out="run"),
        "`explain_many`, with every text saved": partial(explain_many, out="run"),
        '`explain_many` with `only="errors"`': partial(explain_many, only="errors"),
        "`read`, every explanation": lambda: list(hexp.read("run")),
        "`table` by word": partial(hexp.table, "run", per="word"),
        "`drivers`": partial(hexp.drivers, "run"),
        "`diff`": partial(hexp.diff, "run", "run"),
        "`measure_phrase`": partial(hexp.measure_phrase, model, data.texts, "(AP)", labels=data.labels),
        "`evaluate`, default metrics": lambda: hexp.evaluate(model, hexp.read("run")),
        "`compare` of `loo` and `random`, and `summarize`": lambda: hexp.summarize(
            hexp.compare(model, data.texts, ["loo", "random"]), against="random"
        ),
        "`browse`": partial(hexp.browse, "run", model),
        "`report`": partial(hexp.report, "run", "report.html"),
        "`to_html`, every text": lambda: list(map(hexp.to_html, hexp.read("run"))),
        "`plot`, one text": lambda: hexp.plot(hexp.read("run")[0], "picture.png"),
        "`sheets.export`": partial(hexp.sheets.export, "run", "study"),
        "`train`, one epoch of `cnn`": partial(hexp.train, "cnn", data.texts, data.labels, epochs=1, device="cpu"),
        "`hexp --help`": partial(run_command, "--help"),
        "`hexp explain --text`": partial(run_command, "explain", "serving:estimator", "--text", data.texts[0]),
        "`hexp explain FILE`": partial(explain_file, "--out", "command"),
        "`hexp explain FILE`, with every text saved": partial(explain_file, "--out", "command"),
    }


def generate_rows() -> Rows:
    yield "Feature", *(f"{count:,} texts" for count in TEXT_COUNTS[1:])
    estimator = fit_tfidf_pipeline()
    columns = []
    for text_count in TEXT_COUNTS:
        with TemporaryDirectory() as directory, chdir(directory):
            workloads = prepare_workloads(estimator, text_count)
            columns.append(measure_seconds(*workloads.values(), repeats=1, clock=get_cpu_seconds))
    for name, *seconds in zip(workloads, *columns[1:]):
        yield name, *(f"{value:.2f}" for value in seconds)
