"""Synthetic classifiers with a planted interaction, and how often a method recovers it."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from hexp.explanation import Positions
from hexp.methods import explain
from hexp.models import load
from hexp.models.classifier import Classifier
from hexp.progress import show_progress


class Structure(NamedTuple):
    """An interaction of `size` words. `effect` maps their presence, of shape (rows, size), to a value for each row."""

    size: int
    effect: Callable[[np.ndarray], np.ndarray]


STRUCTURES = {
    "both needed": Structure(2, lambda present: present.all(axis=1)),
    "either suffices": Structure(2, lambda present: present.any(axis=1)),
    "three together": Structure(3, lambda present: present.all(axis=1)),
    "negation": Structure(2, lambda present: present.sum(axis=1) - 3 * present.all(axis=1) + 1),
    "overlap": Structure(3, lambda present: present[:, 1] * (present[:, 0] / 2 + present[:, 2] / 2)),
    "none": Structure(0, lambda present: np.zeros(len(present))),
}
LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "probability": lambda total: 0.08 + total / 11,
    "log-odds": lambda total: expit(total - 3),
}
"""For each scale on which effects can be additive, a function from their sum to a probability."""

_DISTRACTOR_WEIGHT_RANGE = (1.2, 1.8)


def plant_interaction(
    structure: str, link: str, seed: int, word_count: int = 40, distractor_count: int = 4, noise: float = 0.02
) -> tuple[Classifier, str, Positions]:
    """Build a classifier with a known interaction.

    Args:
        structure: A key of `STRUCTURES`.
        link: A key of `LINKS`.
        seed: Seeds the positions and weights.
        word_count: The length of the text.
        distractor_count: Words that act alone, each 1.2 to 1.8 times as strongly as the interaction.
        noise: The standard deviation of every other word's effect.

    Returns:
        The classifier, its text, and the positions of the interacting words, which are never adjacent.
    """
    rng = np.random.default_rng(seed)
    size, effect = STRUCTURES[structure]
    planted = np.sort(rng.choice(word_count // 2, size, replace=False)) * 2 + rng.integers(2)
    weights = rng.normal(0, noise, word_count)
    distractor_weights = rng.uniform(*_DISTRACTOR_WEIGHT_RANGE, distractor_count)
    weights[rng.choice(np.setdiff1d(range(word_count), planted), distractor_count, replace=False)] = distractor_weights
    position_by_word = {f"w{position}": position for position in range(word_count)}

    def classify(texts: Sequence[str]) -> np.ndarray:
        present = np.zeros((len(texts), word_count), dtype=bool)
        for row, text in zip(present, texts):
            row[[position_by_word[word] for word in text.split()]] = True
        probability = LINKS[link](present @ weights + effect(present[:, planted]))
        return np.column_stack([1 - probability, probability])

    return load(classify, labels=["no", "yes"]), " ".join(position_by_word), tuple(planted.tolist())


def recovery(
    methods: Sequence[str] = ("he-fast", "he-loo", "hedge"), trials: int = 100, first_seed: int = 0
) -> pd.DataFrame:
    """Measure how often each method recovers a planted interaction in a text of 40 words.

    Args:
        methods: Names that `hexp.explain` takes.
        trials: Classifiers for each structure and link.
        first_seed: The seed of the first trial.

    Returns:
        A row for each structure, link and method, with the fraction of trials in which the planted words are exactly
        a group (``found``) and exactly a ``reason``, and the mean ``calls``. With nothing planted, a trial counts if
        no reason is a group.
    """
    rows = []
    with show_progress("planting", len(methods) * len(STRUCTURES) * len(LINKS) * trials, "text") as advance:
        for structure, link, seed in product(STRUCTURES, LINKS, range(first_seed, first_seed + trials)):
            model, text, planted = plant_interaction(structure, link, seed)
            for method in methods:
                explanation = explain(model, text, method, target="yes")
                group_reasons = {reason.positions for reason in explanation.reasons if len(reason.positions) > 1}
                is_reason = planted in group_reasons if planted else not group_reasons
                is_group = any(group.positions == planted for group in explanation.groups) if planted else is_reason
                keys = {"structure": structure, "adds up in": link, "method": method}
                rows.append({**keys, "found": is_group, "reason": is_reason, "calls": explanation.calls})
                advance(1)
    groups = pd.DataFrame(rows).groupby(["structure", "adds up in", "method"], sort=False)
    return groups.mean().assign(trials=trials).reset_index()


def measure_long_text_recovery(
    structure: str, trials: int = 10, word_count: int = 900, budget: int = 200, first_seed: int = 0
) -> float:
    """Return how often two decisive words of a long text are HE-fast's top two, and the only words in its reasons."""
    recovered_count = 0
    for seed in range(first_seed, first_seed + trials):
        model, text, planted = plant_interaction(
            structure, "probability", seed, word_count, distractor_count=0, noise=0
        )
        explanation = explain(model, text, target="yes", budget=budget)
        reason_positions = {position for reason in explanation.reasons for position in reason.positions}
        recovered_count += set(explanation.select(2)) == set(planted) == reason_positions
    return recovered_count / trials
