"""The manual's examples."""

import os
import re
import shlex
from functools import partial
from pathlib import Path

import dask.distributed
import pandas as pd
import pytest
from peft import LoraConfig, get_peft_model
from setfit import SetFitModel
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForSequenceClassification, pipeline

import hexp
from hexp import cli
from hexp.experiments import load_data
from hexp.sheets.simulation import fill_with_simulated_answers
from tests.models.helpers import build_language_model, fit_text_estimator, save_pretrained, score_sentiment
from tests.toys import assert_full_tree

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = [(name, code) for name, page in PAGES.items() for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
COMMANDS = [
    line
    for page in PAGES.values()
    for line in re.findall(r"^hexp (?:explain|reproduce|figures|verify)\b.*", page, re.M)
]
MANUAL = PAGES["models.md"]
EXAMPLES = dict(re.findall(r"^\| ([^|]+) \| `(hexp\.load\(.*\))` \|", MANUAL, re.MULTILINE))


@pytest.fixture(scope="module")
def example_namespace(tiny, minilm, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    module, tokenizer = tiny()
    base = str(save_pretrained(directory / "base", module, tokenizer))
    adapter = get_peft_model(AutoModelForSequenceClassification.from_pretrained(base), LoraConfig(task_type="SEQ_CLS"))
    setfit_model = SetFitModel.from_pretrained(base)
    setfit_model.model_head.fit(setfit_model.encode(["cold", "warm"]), ["bad", "good"])
    return {
        "hexp": hexp,
        "module": module,
        "tokenizer": tokenizer,
        "pipeline": pipeline("text-classification", module, tokenizer=tokenizer, device="cpu"),
        **dict(zip(("lm", "lm_tokenizer"), build_language_model(minilm, "llama"))),
        "adapter_directory": save_pretrained(directory / "adapter", adapter),
        "setfit_directory": save_pretrained(directory / "setfit", setfit_model),
        "estimator": fit_text_estimator(LogisticRegression()),
        "function": score_sentiment,
        "cache_directory": directory / "cache",
    }


def test_every_load_example_is_parsed():
    assert len(EXAMPLES) == MANUAL.count("| `hexp.load(") > 0


@pytest.mark.parametrize("kind", EXAMPLES)
def test_load_example_explains(example_namespace, kind):
    model = eval(EXAMPLES[kind], example_namespace)
    explanation = hexp.explain(model, "good cold soup")
    assert_full_tree(explanation)
    assert explanation.probability == pytest.approx(model.predict(["good cold soup"]).max(), abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*generated corpus")
@pytest.mark.parametrize(("page", "code"), BLOCKS, ids=[page for page, _ in BLOCKS])
def test_python_block_runs(page, code, distilbert, networks, tmp_path, monkeypatch):
    if "SLURMCluster" in code:
        pytest.skip("It needs a SLURM cluster, and the manual says that it has not been tried.")
    if page == "experiments.md" and not os.environ.get("HEXP_DATA"):
        pytest.skip("It needs the SST-2 data set, and HEXP_DATA is not set.")
    monkeypatch.chdir(tmp_path)
    reviews = load_data("demo-reviews", "test").with_words(4, 5).sample(6)
    pd.DataFrame({"ref": range(6), "text": reviews.texts, "gold": reviews.labels}).to_excel("reviews.xlsx", index=False)
    export = hexp.sheets.export
    monkeypatch.setattr(hexp.sheets, "export", lambda *a, **k: fill_with_simulated_answers(export(*a, **k)[0].parent))
    in_process = partial(dask.distributed.Client, processes=False, dashboard_address=None, set_as_default=False)
    monkeypatch.setattr(dask.distributed, "Client", in_process)
    model = distilbert if page == "interface.md" else networks["cnn"]
    namespace = {
        "hexp": hexp,
        "model": model,
        "text": reviews.texts[0],
        "texts": reviews.texts,
        "labels": reviews.labels,
    }
    try:
        exec(code, namespace)
    finally:
        if "client" in namespace:
            namespace["client"].close()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_parses(command):
    assert cli.build_parser().parse_args(shlex.split(command, comments=True)[1:])
