"""The baselines that need only a model's outputs: HEDGE, L-Shapley, C-Shapley, shap and random scores.

HEDGE and the two Shapley approximations follow their authors' released code where it differs from their papers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import combinations, pairwise, product
from math import comb
from typing import NamedTuple

import numpy as np

from hexp.errors import import_optional_dependency
from hexp.explanation import Group
from hexp.methods.attribution import Attribution, find_first_maximum, make_singletons, make_span
from hexp.methods.loo import estimate_loo_calls, explain_loo
from hexp.scoring import MAX_MASK_ELEMENTS, Scorer, compute_class_margins, split_into_chunks

DEFAULT_HEDGE_WINDOW = 2
MAX_CONNECTED_WORDS = 16
"""C-Shapley ignores longer coalitions."""
_LOG_OFFSET = 1e-15


@lru_cache(maxsize=16)
def _list_subsets(item_count: int) -> np.ndarray:
    """Return every subset by ascending size, as booleans of shape (2 ** item_count, item_count)."""
    subsets = [subset for size in range(item_count + 1) for subset in combinations(range(item_count), size)]
    membership = np.zeros((len(subsets), item_count), dtype=bool)
    for row, subset in zip(membership, subsets):
        row[list(subset)] = True
    return membership


@lru_cache(maxsize=16)
def _compute_shapley_weights(neighbor_count: int, player_count: int) -> np.ndarray:
    """Return the Shapley weight of each row of `_list_subsets(neighbor_count)`, in a game of `player_count` players."""
    by_size = [1 / (player_count * comb(player_count - 1, size)) for size in range(neighbor_count + 1)]
    return np.array(by_size)[_list_subsets(neighbor_count).sum(axis=1)]


# HEDGE (Chen, Zheng and Ji 2020)


class _SpanContext(NamedTuple):
    """A span that can be cut, and the (start, stop) of the neighboring spans that form its contexts."""

    start: int
    stop: int
    neighbors: tuple[tuple[int, int], ...]


def _list_span_contexts(edges: list[int], window: int) -> list[_SpanContext]:
    spans = list(pairwise(edges))
    return [
        _SpanContext(start, stop, (*spans[max(0, index - window) : index], *spans[index + 1 : index + 1 + window]))
        for index, (start, stop) in enumerate(spans)
        if stop - start > 1
    ]


def _build_cut_masks(scorer: Scorer, span: _SpanContext) -> np.ndarray:
    """Return masks of shape (cuts, contexts, 4, words): a context with both halves, the left, the right and neither."""
    words = np.arange(scorer.word_count)
    in_span = (span.start <= words) & (words < span.stop)
    is_left = words < np.arange(span.start + 1, span.stop)[:, None]
    halves = in_span & np.stack([np.ones_like(is_left), is_left, ~is_left, np.zeros_like(is_left)], axis=1)
    neighbors = scorer.build_membership_matrix(range(start, stop) for start, stop in span.neighbors)
    contexts = _list_subsets(len(neighbors)) @ neighbors
    return halves[:, None] | contexts[:, None]


def _compute_second_differences(scorer: Scorer, spans: list[_SpanContext]) -> Iterator[np.ndarray]:
    """Yield p(both) - p(left) - p(right) + p(neither) for each span, of shape (cuts, contexts)."""
    span_masks = [_build_cut_masks(scorer, span) for span in spans]
    flat_masks = [masks.reshape(-1, scorer.word_count) for masks in span_masks]
    outputs = scorer.score_kept(np.vstack(flat_masks))
    for masks, span_outputs in zip(span_masks, np.split(outputs, np.cumsum([len(masks) for masks in flat_masks]))):
        yield span_outputs.reshape(masks.shape[:-1]) @ [1, -1, -1, 1]


def _split_top_down(scorer: Scorer, window: int) -> Iterator[tuple[int, int, int, float]]:
    """Repeatedly cut where the Shapley interaction index is lowest. Yields (start, cut, stop, interaction)."""
    edges = [0, scorer.word_count]
    differences: dict[_SpanContext, np.ndarray] = {}
    while spans := _list_span_contexts(edges, window):
        if new_spans := [span for span in spans if span not in differences]:
            differences.update(zip(new_spans, _compute_second_differences(scorer, new_spans)))
        span_count = len(edges) - 1
        interactions = np.concatenate(
            [differences[span] @ _compute_shapley_weights(len(span.neighbors), span_count) / 2 for span in spans]
        )
        weakest = find_first_maximum(-interactions)
        span, cut = [(span, cut) for span in spans for cut in range(span.start + 1, span.stop)][weakest]
        edges = sorted([*edges, cut])
        yield span.start, cut, span.stop, float(interactions[weakest])


def explain_hedge(
    scorer: Scorer, rng: np.random.Generator, *, window: int = DEFAULT_HEDGE_WINDOW, tree: bool = True
) -> Attribution:
    """Build HEDGE's tree of adjacent spans. A span's score is the target's margin with only that span kept.

    Args:
        scorer: The text's scorer.
        rng: Unused.
        window: The number of spans on each side that form the contexts of a cut.
        tree: Whether to build the tree. The word scores do not depend on it.
    """
    word_count = scorer.word_count
    splits = list(_split_top_down(scorer, window))[::-1] if tree else []
    nodes = [*make_singletons(word_count), *(make_span(start, stop) for start, _, stop, _ in splits)]
    outputs = scorer.compute_outputs(scorer.build_membership_matrix(nodes))
    if scorer.model.output == "regression":
        scores = outputs[:, scorer.target]
    else:
        multi_label = scorer.model.output == "multi-label" or outputs.shape[1] == 1
        scores = compute_class_margins(outputs, scorer.target, multi_label=multi_label)
    groups = [
        Group(make_span(start, stop), score, (make_span(start, cut), make_span(cut, stop)), interaction)
        for (start, cut, stop, interaction), score in zip(splits, scores[word_count:].tolist())
    ]
    return Attribution(scores[:word_count], groups)


def estimate_hedge_calls(word_count: int, window: int, tree: bool) -> int:
    """Return about 3 n^2 for the default `window`. Each further span on both sides quadruples the contexts."""
    if not tree:
        return estimate_loo_calls(word_count)
    extra_window = max(0, min(window, word_count) - DEFAULT_HEDGE_WINDOW)
    return min(2**word_count, 3 * word_count**2 * 4**extra_window)


# L-Shapley and C-Shapley (Chen, Song, Wainwright and Jordan 2019)

type _CoalitionLister = Callable[[int, int], tuple[np.ndarray, np.ndarray]]
"""Takes a word's numbers of left and right neighbors. Returns the coalitions that the word joins, and their weights.

The coalitions are booleans of shape (coalitions, neighbors): the left neighbors, then the right, each nearest first.
"""


def _list_local_coalitions(left_count: int, right_count: int) -> tuple[np.ndarray, np.ndarray]:
    neighbor_count = left_count + right_count
    return _list_subsets(neighbor_count), _compute_shapley_weights(neighbor_count, neighbor_count + 1)


@lru_cache(maxsize=16)
def _list_connected_coalitions(left_count: int, right_count: int) -> tuple[np.ndarray, np.ndarray]:
    extents = np.array(list(product(range(left_count + 1), range(right_count + 1))))
    extents = extents[extents.sum(axis=1) < MAX_CONNECTED_WORDS]
    coalitions = np.hstack([np.arange(left_count) < extents[:, :1], np.arange(right_count) < extents[:, 1:]])
    sizes = extents.sum(axis=1) + 1
    return coalitions, 2 / (sizes * (sizes + 1) * (sizes + 2))


def _limit_radius(radius: int, word_count: int) -> int:
    """Return a radius at which a word's left and right neighbors do not overlap in a circular text."""
    return min(radius, (word_count - 1) // 2)


def _sum_marginal_contributions(
    scorer: Scorer, list_coalitions: _CoalitionLister, *, radius: int, wrap: bool, keep_outside: bool, log: bool
) -> Attribution:
    word_count = scorer.word_count
    radius = _limit_radius(radius, word_count)

    def build_masks(word: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask without and a mask with `word` for each coalition, and the coalitions' weights."""
        left_count = radius if wrap else min(radius, word)
        right_count = radius if wrap else min(radius, word_count - 1 - word)
        offsets = np.array([*range(-1, -left_count - 1, -1), *range(1, right_count + 1)], dtype=int)
        coalitions, weights = list_coalitions(left_count, right_count)
        masks = np.full((len(coalitions), 2, word_count), bool(keep_outside))
        masks[:, :, (word + offsets) % word_count] = coalitions[:, None]
        masks[:, :, word] = (False, True)
        return masks.reshape(-1, word_count), weights

    scores = []
    masks_per_word = 2 * len(list_coalitions(radius, radius)[0])
    for words in split_into_chunks(range(word_count), MAX_MASK_ELEMENTS // (masks_per_word * word_count)):
        masks, weights = zip(*map(build_masks, words))
        values = scorer.score_kept(np.vstack(masks))
        if log and scorer.model.output != "regression":
            values = np.log(values.clip(0) + _LOG_OFFSET)
        contributions = (values[1::2] - values[::2]) * np.concatenate(weights)
        scores.append(np.bincount(np.arange(len(words)).repeat(list(map(len, weights))), contributions))
    return Attribution(np.concatenate(scores))


def explain_l_shapley(
    scorer: Scorer,
    rng: np.random.Generator,
    *,
    radius: int = 2,
    wrap: bool = True,
    keep_outside: bool = True,
    log: bool = True,
) -> Attribution:
    """Score each word by its Shapley value in the game of its neighborhood.

    Args:
        scorer: The text's scorer.
        rng: Unused.
        radius: The number of neighbors on each side.
        wrap: Treat the text as circular.
        keep_outside: Keep the words beyond the neighborhood. Otherwise they are masked.
        log: Attribute the logarithm of the target's probability. It does not apply to a regression.
    """
    return _sum_marginal_contributions(
        scorer, _list_local_coalitions, radius=radius, wrap=wrap, keep_outside=keep_outside, log=log
    )


def explain_c_shapley(
    scorer: Scorer,
    rng: np.random.Generator,
    *,
    radius: int = 2,
    wrap: bool = True,
    keep_outside: bool = True,
    log: bool = True,
) -> Attribution:
    """Score each word over the contiguous coalitions around it. The options are those of `explain_l_shapley`."""
    return _sum_marginal_contributions(
        scorer, _list_connected_coalitions, radius=radius, wrap=wrap, keep_outside=keep_outside, log=log
    )


def estimate_l_shapley_calls(word_count: int, radius: int, **options: bool) -> int:
    """Count the subsets of each word's neighbors within `radius`."""
    return word_count * 4 ** _limit_radius(radius, word_count) + 1


def estimate_c_shapley_calls(word_count: int, radius: int, **options: bool) -> int:
    """Count the contiguous coalitions within `radius` of each word, with and without it."""
    radius = min(radius, word_count)
    return 2 * word_count * radius * (radius + 1) + word_count + 1


# The shap library (Lundberg and Lee 2017)


class _PrivateRandomState:
    """A second state for NumPy's global generator."""

    def __init__(self, seed: int) -> None:
        self._inactive_state = np.random.RandomState(seed).get_state()

    @contextmanager
    def swap_states(self) -> Iterator[None]:
        """Exchange the active and the inactive state inside the context. A nested context swaps them back."""
        self._exchange_states()
        try:
            yield
        finally:
            self._exchange_states()

    def _exchange_states(self) -> None:
        active_state = np.random.get_state()  # noqa: NPY002
        np.random.set_state(self._inactive_state)  # noqa: NPY002
        self._inactive_state = active_state


def explain_shap(scorer: Scorer, rng: np.random.Generator, *, budget: int = 500) -> Attribution:
    """Score each word by its Owen value, from `shap.PartitionExplainer` and its own tree of adjacent words.

    Args:
        scorer: The text's scorer.
        rng: Seeds the global generator, with which the library breaks ties.
        budget: The maximum number of model calls.

    Raises:
        InputError: The library is not installed.
    """
    shap = import_optional_dependency("shap", "shap")
    if scorer.word_count == 1:
        return explain_loo(scorer, rng)

    class PassThroughMasker(shap.maskers.Text):  # type: ignore[name-defined]
        """Returns the mask in place of the masked text, so that the scorer applies it."""

        def __call__(self, mask: np.ndarray, text: str) -> tuple[np.ndarray]:
            return (np.array(self._standardize_mask(mask, text), dtype=bool)[None],)

    # The library builds its tree from a text, which must have one token for each of the scorer's words.
    proxy_text = " ".join("_".join(word.split()) for word in scorer.words)
    masker = PassThroughMasker(r"\s+", mask_token="[PAD]", collapse_mask_token=False)
    random_state = _PrivateRandomState(int(rng.integers(2**32)))

    def compute_outputs(kept: np.ndarray) -> np.ndarray:
        # The model runs with the caller's state, and so do other texts while this one waits for a shared batch.
        with random_state.swap_states():
            return scorer.compute_outputs(kept.astype(bool))

    with random_state.swap_states():
        result = shap.PartitionExplainer(compute_outputs, masker)([proxy_text], max_evals=budget, silent=True)
    return Attribution(np.reshape(result.values[0], (scorer.word_count, -1))[:, scorer.target])


def estimate_shap_calls(word_count: int, budget: int) -> int:
    """Return `budget`, or the number of distinct masks if that is smaller."""
    return min(2**word_count, budget)


def explain_random(scorer: Scorer, rng: np.random.Generator) -> Attribution:
    """Give each word a uniform random score: the control that every method must beat."""
    return Attribution(rng.uniform(-1, 1, scorer.word_count))
