"""The players of a long text: spans that are split at sentence boundaries, then at clauses, then between words."""

import heapq
import re

import numpy as np

from hexp.scoring import Scorer

_WORD, _CLAUSE, _SENTENCE, _SEGMENT = range(4)
_SENTENCE_END = re.compile(r"[.!?…。！？؟।][\"'”’)\]]*$")
_CLAUSE_END = re.compile(r"([,;:，、；：،—–)]|^-+)[\"'”’]*$")


def rank_boundaries(scorer: Scorer) -> np.ndarray:
    """Return the level of the boundary before each word, of shape (words,). A higher level is split first."""
    levels = [
        _SENTENCE if _SENTENCE_END.search(word) else _CLAUSE if _CLAUSE_END.search(word) else _WORD
        for word in scorer.words
    ]
    boundary_levels = np.array([_SEGMENT, *levels[:-1]])
    boundary_levels[scorer.boundary or 0] = _SEGMENT
    return boundary_levels


def split_spans(edges: np.ndarray, priorities: np.ndarray, boundary_levels: np.ndarray, span_count: int) -> np.ndarray:
    """Bisect the span of the highest priority, until there are `span_count` spans or only single words.

    A span is cut at the most central of its highest boundaries. Its parts share its priority by their lengths.

    Args:
        edges: Each span's first word, followed by the word count.
        priorities: One value for each span.
        boundary_levels: The result of `rank_boundaries`.
        span_count: The number of spans to reach.

    Returns:
        The new edges.

    >>> split_spans(np.array([0, 6]), np.ones(1), np.array([3, 0, 2, 0, 0, 0]), 3).tolist()
    [0, 2, 4, 6]
    """
    new_edges = edges.tolist()
    queue = list(zip((-priorities).tolist(), new_edges, new_edges[1:]))
    heapq.heapify(queue)
    while queue and len(new_edges) <= span_count:
        key, start, stop = heapq.heappop(queue)
        if stop - start == 1:
            continue
        levels = boundary_levels[start + 1 : stop]
        cuts = start + 1 + np.flatnonzero(levels == levels.max())
        cut = int(cuts[np.abs(2 * cuts - start - stop).argmin()])
        new_edges.append(cut)
        heapq.heappush(queue, (key * (cut - start) / (stop - start), start, cut))
        heapq.heappush(queue, (key * (stop - cut) / (stop - start), cut, stop))
    return np.sort(new_edges)
