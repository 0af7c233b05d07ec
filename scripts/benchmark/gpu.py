"""On a GPU.

The texts are SST-2 training sentences of 20 words. Each figure is the wall-clock time of one call after a warm-up. For
`explain_many` that includes hashing the weights, tokenizing, the method's arithmetic and saving. BERT-base has random
weights. Its baseline is transformers' forward pass with float16 weights, on rows of the sentences' median length that
are already on the device, at the best of three batch sizes. shap is `shap.Explainer` on a pipeline, in batches of 64.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import shap
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import hexp
from benchmark.timing import Rows, measure_seconds
from hexp.experiments import BERT_MODEL, SST2_MODEL, load_data
from hexp.models import Classifier

DEVICE = "cuda"
BASELINE_BATCH_SIZES = (256, 1024, 4096)
BASELINE_BATCH_COUNT = 8
TEXT_COUNTS = {"lime": 224, "he-lime": 64, "he-loo": 900}
"""Each is 300,000 to 400,000 rows."""
DEFAULT_METHOD_TEXT_COUNT = 224
SINGLE_TEXT_COUNT = 10
PRECISION_TEXT_COUNT = 96
SHAP_BATCH_SIZE = 64


def measure_text_rate(explain_texts: Callable[[Sequence[str]], object], texts: Sequence[str]) -> float:
    """Return the texts per second of `explain_texts`."""
    explain_texts(texts[:1])
    (seconds,) = measure_seconds(partial(explain_texts, texts), repeats=1)
    return len(texts) / seconds


@torch.inference_mode()
def measure_baseline_rate(model: Classifier, texts: Sequence[str]) -> float:
    """Return the rows per second of transformers with float16 weights."""
    module = copy.deepcopy(model.module).half()
    median_text = sorted(texts, key=lambda text: len(model.tokenizer.tokenize(text)))[len(texts) // 2]

    def run_batches(batch: Any) -> None:
        torch.cat([module(**batch).logits for _ in range(BASELINE_BATCH_COUNT)]).cpu()

    batches = [model.tokenizer([median_text] * size, return_tensors="pt").to(DEVICE) for size in BASELINE_BATCH_SIZES]
    seconds = measure_seconds(*(partial(run_batches, batch) for batch in batches))
    return max(BASELINE_BATCH_COUNT * np.array(BASELINE_BATCH_SIZES) / seconds)


def measure_row_rate(model: Classifier, texts: Sequence[str], method: str) -> float:
    """Return the rows per second of `explain_many`."""
    runs = []
    (seconds,) = measure_seconds(lambda: runs.append(hexp.explain_many(model, texts, method)), repeats=1)
    return sum(explanation.calls for explanation in runs[0]) / seconds


def compare_with_transformers(model: Classifier, texts: Sequence[str]) -> Rows:
    baseline_rate = measure_baseline_rate(model, texts)
    half_model = hexp.load(model, precision="float16")
    hexp.explain_many(half_model, texts[:4], "lime")
    for method, text_count in TEXT_COUNTS.items():
        rate = measure_row_rate(half_model, texts[:text_count], method)
        yield (
            f"`explain_many` with `{method}`, {text_count} texts, BERT-base, float16: rows a second",
            f"**{rate / baseline_rate:.2f}×** transformers: {rate:,.0f} against {baseline_rate:,.0f}",
        )


def compare_with_shap(name: str, model: Classifier, texts: Sequence[str]) -> Rows:
    options: dict[str, Any] = {"tokenizer": model.tokenizer, "top_k": None, "batch_size": SHAP_BATCH_SIZE}
    explainer = shap.Explainer(pipeline("text-classification", model.module, device=DEVICE, **options))
    shap_rate = measure_text_rate(
        partial(explainer, batch_size=SHAP_BATCH_SIZE, silent=True), texts[:SINGLE_TEXT_COUNT]
    )
    cases = {
        "explain_many": (partial(hexp.explain_many, model), DEFAULT_METHOD_TEXT_COUNT),
        "explain": (lambda chunk: [hexp.explain(model, text) for text in chunk], SINGLE_TEXT_COUNT),
    }
    for function_name, (explain_texts, text_count) in cases.items():
        rate = measure_text_rate(explain_texts, texts[:text_count])
        yield (
            f"`{function_name}` with the default method, {text_count} texts, {name}, float32: texts a second",
            f"**{rate / shap_rate:.1f}×** shap: {rate:.1f} against {shap_rate:.1f}",
        )


def measure_precision_errors(model: Classifier, texts: Sequence[str]) -> Rows:
    log_odds = {}
    first_groups = {}
    for precision in ("float32", "float16", "bfloat16"):
        converted_model = hexp.load(model, precision=precision)
        log_odds[precision] = np.log(converted_model.predict(texts)) @ [-1, 1]
        run = hexp.explain_many(converted_model, texts, "he-loo", layers=2)
        first_groups[precision] = np.array([explanation.groups[0].positions for explanation in run])
    for precision in ("float16", "bfloat16"):
        errors = np.abs(log_odds[precision] - log_odds["float32"])
        agreement = (first_groups[precision] == first_groups["float32"]).all(axis=1).mean()
        yield (
            f"{precision} against float32, {len(texts)} texts, DistilBERT",
            f"log-odds differ by {errors.mean():.4f} on average and {errors.max():.3f} at most; "
            f"`he-loo` first merges the same pair in {agreement:.0%}",
        )


def generate_rows() -> Rows:
    yield "What", "Measured"
    texts: Any = load_data("sst2", "train").with_words(20, 20).shuffle().texts
    assert len(texts) >= max(TEXT_COUNTS.values())
    torch.manual_seed(0)
    with torch.device(DEVICE):
        module = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(BERT_MODEL)).eval()
    bert = hexp.load(module, tokenizer=AutoTokenizer.from_pretrained(BERT_MODEL))
    yield from compare_with_transformers(bert, texts)
    distilbert = hexp.load(SST2_MODEL, device=DEVICE)
    yield from measure_precision_errors(distilbert, texts[:PRECISION_TEXT_COUNT])
    yield from compare_with_shap("DistilBERT", distilbert, texts)
    yield from compare_with_shap("BERT-base", bert, texts)
