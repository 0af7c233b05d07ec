"""Plausibility metrics: agreement with a rationale, the words that a person marked as the reason for a label.

Words that the model did not read are ignored.
"""

import math
from collections.abc import Sequence

import numpy as np

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.text import Span

type WordFlags = Sequence[bool] | Sequence[int] | np.ndarray
"""Whether each word of the text is marked."""
type Rationale = WordFlags | Sequence[Span] | float | None
"""Flags or character spans. None, or pandas' NaN, means that the text has no rationale."""


def parse_rationale(explanation: Explanation, rationale: Rationale) -> np.ndarray:
    """Convert a rationale to booleans of shape (words,). A word that overlaps a span is marked.

    Raises:
        InputError: `rationale` has neither form, or does not fit the text.
    """
    subject = f"The rationale for {explanation.text!r:.60}"
    invalid_form = InputError(f"{subject} must be a 0 or 1 for each word or, for a single text, (start, end) spans.")
    word_count = len(explanation.words)
    try:
        values = np.array(rationale, dtype=float)
    except (TypeError, ValueError) as error:
        raise invalid_form from error
    if values.size == 0 or (values.ndim == 0 and np.isnan(values)):
        return np.zeros(word_count, dtype=bool)
    if values.ndim == 1 and np.isin(values, (0, 1)).all():
        if len(values) != word_count:
            raise InputError(
                f"{subject} has {len(values)} flags, and the text has {word_count} words. Pass (start, end) character "
                "spans instead, or explain the text with your own `words`."
            )
        return values.astype(bool)
    if values.ndim != 2 or values.shape[1] != 2 or not isinstance(explanation.text, str):
        raise invalid_form
    starts, ends = values.T
    if not ((starts >= 0) & (starts < ends) & (ends <= len(explanation.text))).all():
        raise InputError(f"{subject} has a span that is empty or outside its {len(explanation.text)} characters.")
    return np.array([((starts < end) & (start < ends)).any() for start, end in explanation.offsets])


def get_word_importances(explanation: Explanation) -> np.ndarray:
    """Return `word_effects` if the method estimates them, and otherwise `word_scores`, of shape (words,)."""
    return np.array(explanation.word_scores if explanation.word_effects is None else explanation.word_effects)


def compute_auprc(explanation: Explanation, flags: WordFlags) -> float:
    """Return the average precision of ranking the words by importance, or NaN if `flags` marks none."""
    from scipy.stats import rankdata  # It takes longer to import than the rest of the package.

    seen = list(explanation.seen)
    importances = get_word_importances(explanation)[seen]
    is_marked = np.asarray(flags, dtype=bool)[seen]
    if not is_marked.any():
        return math.nan
    ranks_among_marked = rankdata(-importances[is_marked], "max")
    return float(np.mean(ranks_among_marked / rankdata(-importances, "max")[is_marked]))


def _select_top_words(explanation: Explanation, count: int) -> list[int]:
    """Return HE-fast's words in the order in which its supporting reasons show them, and otherwise `select(count)`."""
    if explanation.word_effects is None:
        return list(explanation.select(count))
    effects = explanation.word_effects
    reason_effects = {
        position: reason.effect for reason in explanation.reasons if reason.effect > 0 for position in reason.positions
    }
    ranking = sorted(explanation.seen, key=lambda word: (-reason_effects.get(word, effects[word]), -effects[word]))
    return ranking[:count]


def compute_token_f1(explanation: Explanation, flags: WordFlags) -> float:
    """Return the F1 score of the top k words, or NaN if `flags` marks no word.

    k is the number of marked words, so precision, recall and F1 are equal.
    """
    is_marked = np.asarray(flags, dtype=bool)
    marked_count = int(is_marked[list(explanation.seen)].sum())
    return float(is_marked[_select_top_words(explanation, marked_count)].mean()) if marked_count else math.nan


def compute_agreement(explanation: Explanation, rationale: Rationale) -> dict[str, float]:
    """Return ``auprc`` and ``token_f1``. Both are NaN for a missing or empty `rationale`.

    Raises:
        InputError: As `parse_rationale`.
    """
    flags = parse_rationale(explanation, rationale)
    return {"auprc": compute_auprc(explanation, flags), "token_f1": compute_token_f1(explanation, flags)}
