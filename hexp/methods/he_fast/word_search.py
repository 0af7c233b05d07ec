"""The search for removals of single words in a long text, whose surrogate knows only spans.

A span holds many neutral words for each one that matters, so a flip that consists of spans is needlessly large. Here
the most promising distinct words are evaluated alone, all words are ranked, and prefixes of the ranking are removed.
The ranking is a heuristic and is not reported. Only the removals are, and each is measured in the whole text.
"""

import string

import numpy as np

from hexp.methods.he_fast.evaluations import MaskEvaluations

MIN_WORD_SEARCH_CALLS = 20
_GRID_FRACTION = 0.15
_REFINEMENT_FRACTION = 0.07
"""These fractions of the calls remove prefixes: first of geometrically spaced sizes, and then just below the flip."""
_MIN_PREFIX_SIZE = 3
_ALONE_WEIGHT = 4
"""The weight of a word's value alone in the ranking, relative to that of its span's effect."""


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    """Return each value's rank as a number between 0 and 1. Equal values share their mean rank.

    >>> _compute_quantiles(np.array([7, 1, 1, 3])).tolist()
    [0.875, 0.25, 0.25, 0.625]
    """
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[indices] / len(values)


def _rank_words(evaluations: MaskEvaluations, span_effects: np.ndarray, sign: int, call_count: int) -> np.ndarray:
    """Evaluate up to `call_count` distinct words alone, and return every word's rank. Rank 0 is removed first."""
    words = evaluations.scorer.words
    # An array of fixed-width strings would give every word the memory of the longest.
    terms = np.array([word.strip(string.punctuation).casefold() for word in words], dtype=object)
    _, first_indices, term_indices = np.unique(terms, return_index=True, return_inverse=True)
    span_quantiles = _compute_quantiles(sign * span_effects)
    # One call serves every occurrence of a term. Longer words more often have a meaning of their own.
    priorities = np.bincount(term_indices, span_quantiles**3 * np.sqrt(list(map(len, words))))
    selected = np.argsort(-priorities, kind="stable")[:call_count]
    rows = evaluations.evaluate(first_indices[selected, None] == np.arange(len(words)))
    measured_values = sign * evaluations.compute_values()[rows]
    term_values = np.full(len(priorities), np.median(measured_values))
    term_values[selected] = measured_values
    scores = _ALONE_WEIGHT * _compute_quantiles(term_values[term_indices]) + span_quantiles
    return np.argsort(-scores, kind="stable").argsort()


def search_word_removals(evaluations: MaskEvaluations, span_effects: np.ndarray, sign: int, call_count: int) -> None:
    """Evaluate removals of single words that are likely to minimize ``sign * v``.

    Args:
        evaluations: The table that receives the new masks.
        span_effects: For each word, its span's effect divided by the span's length.
        sign: 1 to lower v, or -1 to raise it.
        call_count: The maximum number of masks.
    """
    grid_count = round(_GRID_FRACTION * call_count)
    refinement_count = round(_REFINEMENT_FRACTION * call_count)
    ranks = _rank_words(evaluations, span_effects, sign, call_count - grid_count - refinement_count)
    sizes = np.geomspace(_MIN_PREFIX_SIZE, evaluations.max_removal_size, grid_count).round()
    evaluations.evaluate(ranks >= sizes[:, None])
    flip_size = evaluations.flip_size or evaluations.max_removal_size
    sizes = np.linspace(sizes[sizes < flip_size].max(initial=0), flip_size, refinement_count + 2)[1:-1].round()
    evaluations.evaluate(ranks >= sizes[:, None])
