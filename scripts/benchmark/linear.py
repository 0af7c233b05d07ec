"""A cheap model: TF-IDF with logistic regression.

The scikit-learn pipeline is fitted on 20,000 AG News training texts, and explained on 40 test texts of 40 words. Each
library runs at its defaults, after a warm-up. Times are CPU seconds on one thread, the median of five interleaved
repeats. lime gets only the first 5 texts.
"""

import time
from typing import Any

import shap
from lime.lime_text import LimeTextExplainer

import hexp
from benchmark.timing import Rows, fit_tfidf_pipeline, measure_seconds
from hexp.experiments import load_data

TEXT_COUNT = 40
LIME_TEXT_COUNT = 5
WORD_COUNT = 40


def generate_rows() -> Rows:
    yield "Explainer", "Texts per CPU second", "Against the faster library"
    estimator = fit_tfidf_pipeline()
    texts: Any = load_data("ag_news", "test").with_words(WORD_COUNT, WORD_COUNT).sample(TEXT_COUNT).texts
    model = hexp.load(estimator)
    shap_explainer = shap.Explainer(estimator.predict_proba, shap.maskers.Text())
    lime_explainer = LimeTextExplainer(random_state=0)
    workloads = {
        "shap": lambda: shap_explainer(texts, silent=True),
        "lime": lambda: [
            lime_explainer.explain_instance(text, estimator.predict_proba) for text in texts[:LIME_TEXT_COUNT]
        ],
        "`hexp.explain`": lambda: [hexp.explain(model, text) for text in texts],
        "`hexp.explain_many`": lambda: hexp.explain_many(model, texts),
    }
    text_counts = [len(workload()) for workload in workloads.values()]
    rates = dict(zip(workloads, text_counts / measure_seconds(*workloads.values(), repeats=5, clock=time.process_time)))
    for name, rate in rates.items():
        yield name, f"{rate:.1f}", f"{rate / max(rates['shap'], rates['lime']):.2f}×"
