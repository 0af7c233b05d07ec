"""Timing and inputs that the benchmarks share."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import hexp
from hexp.models import Classifier

TEXT = "The plot is not, by any stretch, bad, and the cast does what it can with a thin, tired script."

type Rows = Iterator[Sequence[object]]
"""A table's header, followed by its rows."""


def measure_seconds(
    *functions: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> np.ndarray:
    """Return each function's median time on `clock`. The calls are interleaved, so that drift affects all alike."""
    seconds = np.empty((repeats, len(functions)))
    for repeat, index in np.ndindex(seconds.shape):
        start_time = clock()
        functions[index]()
        seconds[repeat, index] = clock() - start_time
    return np.median(seconds, axis=0)


def load_keyword_model() -> Classifier:
    """Return a classifier of negligible cost, whose output depends on the words w3, w8 and w17."""

    def score(texts: list[str]) -> list[float]:
        return [0.1 + 0.5 * ("w3 " in text and "w17 " in text) + 0.3 * ("w8 " in text) for text in texts]

    return hexp.load(score, labels=["a", "b"])


def fit_tfidf_pipeline() -> Any:
    """Return TF-IDF with logistic regression, fitted on 20,000 AG News texts."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    from hexp.experiments import load_data

    data = load_data("ag_news", "train").sample(20_000)
    return make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(data.texts, data.labels)


def make_numbered_text(word_count: int) -> str:
    """Return ``w0 w1 ...``."""
    return " ".join(f"w{index}" for index in range(word_count))
