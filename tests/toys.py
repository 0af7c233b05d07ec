"""Classifiers whose answers are known."""

import zlib
from itertools import combinations

import numpy as np

import hexp
from hexp.scoring import Scorer
from hexp.text import split_text

LABELS = ["no", "yes"]


class RecordingFunction:
    """A function from a text to p(yes), as a classifier that keeps its batches."""

    def __init__(self, probability):
        self.probability, self.batches = probability, []

    def __call__(self, texts):
        self.batches.append(list(texts))
        return [[1 - p, p] for p in map(self.probability, texts)]

    @property
    def texts(self):
        return [text for batch in self.batches for text in batch]


def load_toy_model(probability, **options):
    return hexp.load(RecordingFunction(probability), labels=LABELS, **options)


def make_numbered_text(n):
    return " ".join(f"w{i}" for i in range(n))


def load_game_model(value, **options):
    """A classifier of texts from `make_numbered_text`, from a function of the set of kept positions."""
    return load_toy_model(lambda text: value(frozenset(int(word[1:]) for word in text.split())), **options)


def make_random_game(n, seed):
    """A smooth game in which every two words interact."""
    rng = np.random.default_rng(seed)
    single, double = rng.normal(0.2, 1, n), rng.normal(0, 0.5, (n, n))
    return lambda kept: (
        1 / (1 + np.exp(-sum(single[sorted(kept)]) - sum(double[p] for p in combinations(sorted(kept), 2))))
    )


def score_worked_example(kept):
    """The five-word function for which HEDGE and the Shapley methods were worked out by hand."""
    z = [i in kept for i in range(5)]
    additive = 0.30 + 0.10 * z[0] + 0.05 * z[1] - 0.20 * z[2] + 0.07 * z[3] + 0.02 * z[4]
    return additive + 0.40 * z[0] * z[2] + 0.12 * z[1] * z[2] - 0.04 * z[3] * z[4] + 0.06 * z[0] * z[1] * z[3]


def score_by_hash(text):
    """Any text or pair gets a fixed, arbitrary probability."""
    return zlib.crc32(repr(text).encode()) % 1000 / 1000


def score_by_keywords(text):
    words = (text if isinstance(text, str) else " ".join(text)).split()
    tone = words.count("good") - words.count("bad")
    return 1 / (1 + np.exp(-3 * (-tone if "not" in words else tone) + 0.2))


def create_scorer(model, text, **options):
    return Scorer(model, split_text(text), **options)


def assert_full_tree(explanation):
    """Every group is the disjoint union of earlier nodes, each used once, and the last holds every seen word."""
    unmerged = {node.positions for node in explanation.nodes if not node.children}
    for group in explanation.groups:
        if group.children:
            assert set(group.children) <= unmerged
            assert tuple(sorted(i for child in group.children for i in child)) == group.positions
            unmerged = unmerged - set(group.children) | {group.positions}
    assert unmerged == {explanation.seen}
