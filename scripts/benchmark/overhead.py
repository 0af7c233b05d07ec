"""hexp's own time, with a model that costs nothing.

The model reads token ids and returns arbitrary probabilities, so the time is that of building, caching and batching
its rows, and of the method's own arithmetic. Times are CPU seconds, the least of three runs where a run is short.

Time grows with the tokens that are sent to the model, so ten times the calls on ten times the words take up to 100
times as long. HE-LIME and a custom method need few distinct calls, but Algorithm 1 compares every pair of groups in
each layer: HE-LIME's time is quadratic in the words, and a custom method is itself run about n²/2 times.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, override

import numpy as np

import hexp
from hexp.models.backends.base import Backend
from hexp.models.classifier import Classifier
from hexp.models.encodings.vocabulary import VocabularyEncoding

VOCABULARY = [f"w{index}" for index in range(3000)]
THROUGHPUT_WORD_COUNT = 20
THROUGHPUT_TEXT_COUNT = 64
REPEAT_COUNT = 3
MAX_REPEATED_SECONDS = 2


class FreeBackend(Backend):
    """Returns a random probability for each row."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    @override
    def run_batch(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        probabilities = self.rng.random(len(rows))
        return np.column_stack([probabilities, 1 - probabilities])


def create_free_model() -> Classifier:
    encoding = VocabularyEncoding(["[PAD]", "[UNK]", *VOCABULARY], False)
    return Classifier(encoding, FreeBackend(), "free", ["a", "b"], "single-label")


def score_kept_alone(value: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """The custom method of ``docs/methods.md``."""
    return value(np.eye(count)) - value(np.zeros((1, count)))


GROWTH_CASES: list[tuple[Any, int]] = [
    ("he-loo", 30),
    ("he-lime", 30),
    (score_kept_alone, 15),
    ("hedge", 15),
    ("l-shapley", 300),
    ("c-shapley", 300),
]
"""Each method with the shorter text's word count. The longer text has ten times as many."""


def measure_cpu_seconds[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the least CPU time of `function`, and its result."""
    times = []
    for _ in range(REPEAT_COUNT):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
        if times[-1] > MAX_REPEATED_SECONDS:
            break
    return min(times), result


def generate_rows() -> Iterator[Sequence[object]]:
    """Yield the table's header, then its rows."""
    model = create_free_model()
    yield "Method", "Work", "Model calls", "CPU seconds", "Calls per CPU second"
    texts = [" ".join(VOCABULARY[start : start + THROUGHPUT_WORD_COUNT]) for start in range(THROUGHPUT_TEXT_COUNT)]
    for method in ("lime", "he-loo", "he-lime", "hedge", "he-fast"):
        seconds, run = measure_cpu_seconds(partial(hexp.explain_many, model, texts, method))
        calls = sum(explanation.calls for explanation in run)
        work = f"`explain_many`, {THROUGHPUT_TEXT_COUNT} texts of {THROUGHPUT_WORD_COUNT} words"
        yield method, work, f"{calls:,}", f"{seconds:.2f}", f"{calls / seconds:,.0f}"
    for method, short_word_count in GROWTH_CASES:
        for word_count in (short_word_count, 10 * short_word_count):
            text = " ".join(VOCABULARY[:word_count])
            seconds, explanation = measure_cpu_seconds(partial(hexp.explain, model, text, method))
            calls = explanation.calls
            yield explanation.method, f"{word_count:,} words", f"{calls:,}", f"{seconds:.2f}", f"{calls / seconds:,.0f}"
