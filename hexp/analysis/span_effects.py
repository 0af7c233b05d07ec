"""Dividing the effects of a long text's spans among their words, by regression over all the texts of a run.

One explanation gives every word of a span an equal share. A mean of those shares would understate a strong word, and
would credit its neighbours. But a word has other neighbours in each text, so the texts together separate them.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from hexp.runs.records import ExplanationRecord


def find_span_starts(record: ExplanationRecord) -> Sequence[int]:
    """Return the first position of each word's span. A word that was measured alone is its own span."""
    if record.word_effects is None:
        return range(len(record.words))
    effects = np.array(record.word_effects, dtype=float)
    is_in_span = np.isnan(np.array(record.word_scores, dtype=float))
    continues_span = np.append(False, is_in_span[1:] & is_in_span[:-1] & (effects[1:] == effects[:-1]))
    return np.maximum.accumulate(np.where(continues_span, 0, np.arange(len(effects)))).tolist()


def fit_word_effects(
    shares: np.ndarray, span_indices: np.ndarray, word_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each span's effect as the sum of one coefficient for each of its words.

    It is a ridge regression, in which a span's weight is the inverse of its length. The penalty equals one observation
    of zero for each word.

    Args:
        shares: Each occurrence's equal share of its span's effect.
        span_indices: The index of each occurrence's span.
        word_indices: The index of each occurrence's word in the vocabulary.

    Returns:
        For each occurrence, its word's coefficient and its span's residual.
    """
    counts = sparse.csr_array((np.ones(len(shares)), (span_indices, word_indices)))
    span_effects = np.bincount(span_indices, shares)
    scales = np.bincount(span_indices) ** -0.5
    coefficients, *_ = lsqr(sparse.diags_array(scales) @ counts, scales * span_effects, damp=1)
    return coefficients[word_indices], (span_effects - counts @ coefficients)[span_indices]
