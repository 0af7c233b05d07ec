"""Faithfulness metrics, which perturb the words that an explanation selects and measure the change in the output.

In the formulas, p(S) is the target's probability with only the words in S kept, and `top` is the selected words.
A metric of the top words takes `selections`, which are groups of the scorer's word indices, and `mask`, the mode in
which words are removed. It returns one value for each selection.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from hexp.errors import InputError, check_integer
from hexp.explanation import Explanation
from hexp.methods.explainer import create_text_rng
from hexp.reasons import Positions
from hexp.scoring import Scorer

ROUNDING = "nearest whole word, halves up, at least one"
"""How a percentage becomes a word count. Stored results have this string in their header."""
COHESION_SAMPLE_COUNT = 100
_DEGRADATION_PERCENTAGES = range(0, 101, 10)
_ERASER_PERCENTAGES = (1, 5, 10, 20, 50)
"""The percentages over which DeYoung et al. (2020) average."""
_LOG_ODDS_OFFSET = 1e-6
"""Keeps the log-odds finite at probabilities of 0 and 1."""
_MIN_PROBABILITY = 1e-300


def compute_word_count(percent: int, word_count: int, *, round_up: bool = False, minimum: int = 1) -> int:
    """Return `percent` of `word_count`, rounded to the nearest integer (halves up) or up, and at least `minimum`.

    >>> compute_word_count(10, 14), compute_word_count(10, 14, round_up=True), compute_word_count(1, 19)
    (1, 2, 1)
    """
    count, remainder = divmod(percent * word_count, 100)
    is_rounded_up = remainder > 0 if round_up else remainder >= 50
    return max(minimum, count + 1 if is_rounded_up else count)


def _select_words(explanation: Explanation, scorer: Scorer, count: int, level: int | None = None) -> Positions:
    return scorer.to_scorer_indices(explanation.select(count, level=level))


def compute_aopc(scorer: Scorer, selections: Sequence[Positions], mask: str) -> np.ndarray:
    """Return p(all) - p(all - top): Ju et al.'s AOPC, and comprehensiveness (Babiker et al., Equation 7)."""
    outputs = scorer.score_dropped(selections, mask)
    return scorer.probability - outputs


def compute_sufficiency(scorer: Scorer, selections: Sequence[Positions], mask: str) -> np.ndarray:
    """Return p(all) - p(top) for each selection (DeYoung et al. 2020; Babiker et al., Equation 8)."""
    outputs = scorer.score_kept(scorer.build_membership_matrix(selections), mask)
    return scorer.probability - outputs


def _compute_probabilities(scorer: Scorer, selections: Sequence[Positions], mask: str) -> np.ndarray:
    """Return p(all - top) for each selection, followed by p(all)."""
    if scorer.model.output == "regression":
        raise InputError(f"A log metric needs probabilities, and {scorer.model.name} is a regression model.")
    return np.append(scorer.score_dropped(selections, mask), scorer.probability)


def compute_log_odds_change(scorer: Scorer, selections: Sequence[Positions], mask: str) -> np.ndarray:
    """Return the change in the target's log-odds when each selection is removed (Chen et al. 2019)."""
    probabilities = _compute_probabilities(scorer, selections, mask).clip(0, 1)
    log_odds = np.log(probabilities + _LOG_ODDS_OFFSET) - np.log(1 - probabilities + _LOG_ODDS_OFFSET)
    return log_odds[:-1] - log_odds[-1]


def compute_log_probability_change(scorer: Scorer, selections: Sequence[Positions], mask: str) -> np.ndarray:
    """Return ln(p(all - top) / p(all)) for each selection, which HEDGE's authors call log-odds."""
    logs = np.log(_compute_probabilities(scorer, selections, mask).clip(_MIN_PROBABILITY))
    return logs[:-1] - logs[-1]


def compute_degradation(explanation: Explanation, scorer: Scorer, mask: str) -> float:
    """Return the area between the curves of removing the least and the most relevant words (Schulz et al. 2020)."""
    counts = [compute_word_count(percent, scorer.word_count, minimum=0) for percent in _DEGRADATION_PERCENTAGES]
    kept_groups = [_select_words(explanation, scorer, scorer.word_count - count) for count in counts]
    without_least = scorer.score_kept(scorer.build_membership_matrix(kept_groups), mask)
    without_most = scorer.score_dropped([_select_words(explanation, scorer, count) for count in counts], mask)
    return float(np.trapezoid(without_least - without_most, dx=1 / (len(counts) - 1)))


def scatter_group(word_count: int, group: Positions, boundary: int | None, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation that moves the words of `group` to random positions, each within its own text of a pair."""
    orders = []
    for start, stop in pairwise([0, boundary, word_count] if boundary else [0, word_count]):
        sort_keys = np.arange(stop - start)
        moved = [position - start for position in group if start <= position < stop]
        # As in HEDGE's code, the keys extend beyond both ends of the text by the group's length.
        sort_keys[moved] = rng.choice(len(sort_keys) + 2 * len(moved), len(moved), replace=False) - len(moved)
        orders.append(start + sort_keys.argsort(kind="stable"))
    return np.concatenate(orders)


def compute_group_cohesion(explanation: Explanation, scorer: Scorer, positions: Positions) -> float:
    """Return the mean decrease in p when the words at `positions` are scattered (Babiker et al., Equation 9)."""
    group = scorer.to_scorer_indices(positions)
    rng = create_text_rng(0, explanation.document)
    orders = [scatter_group(scorer.word_count, group, scorer.boundary, rng) for _ in range(COHESION_SAMPLE_COUNT)]
    # The original order is in the same request, so that both terms have the same rounding error.
    outputs = scorer.score_reordered([np.arange(scorer.word_count), *orders])
    return float(np.mean(outputs[0] - outputs[1:]))


def compute_cohesion(explanation: Explanation, scorer: Scorer) -> float:
    """Return the cohesion of the strongest group of `explanation` (Chen, Zheng and Ji 2020), or NaN if it has none."""
    group = explanation.strongest()
    return np.nan if group is None else compute_group_cohesion(explanation, scorer, group.positions)


class _TopKMetric(NamedTuple):
    """A metric of the top k words, with its default mask mode and percentages."""

    function: Callable[[Scorer, Sequence[Positions], str], np.ndarray]
    mask: str
    ks: tuple[int, ...]


_TOP_K_METRICS = {
    "aopc": _TopKMetric(compute_aopc, "del", (20,)),
    "comprehensiveness": _TopKMetric(compute_aopc, "del", _ERASER_PERCENTAGES),
    "sufficiency": _TopKMetric(compute_sufficiency, "del", _ERASER_PERCENTAGES),
    "log_odds": _TopKMetric(compute_log_odds_change, "zero", (20,)),
    "log_ratio": _TopKMetric(compute_log_probability_change, "pad", (20,)),
}
KINDS = (*_TOP_K_METRICS, "degradation", "cohesion")
LOWER_IS_BETTER = ("sufficiency", "log_odds", "log_ratio")
_NAME_PATTERN = re.compile(
    rf"(?P<kind>{'|'.join(KINDS)})(?:_(?P<mask>pad|del|zero))?(?:(?P<ks>(?:_\d+)+)(?P<suffix>w|_ceil)?)?"
)


@dataclass(frozen=True)
class Metric:
    """A faithfulness metric with its parameters.

    Attributes:
        name: The column name.
        kind: One of `KINDS`, or the name of a custom metric.
        mask: The mask mode.
        ks: The numbers of top words, as percentages. The metric is the mean over them.
        in_words: Whether `ks` are word counts instead.
        round_up: Whether a percentage is rounded up, and not to the nearest word count.
        function: Computes a metric that has no `ks`.
    """

    name: str
    kind: str
    mask: str
    ks: tuple[int, ...] = ()
    in_words: bool = False
    round_up: bool = False
    function: Callable[[Explanation, Scorer], float] | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, name: str, mask: str | None = None, ks: Sequence[int] = ()) -> Self:
        """Parse a name of the form ``kind[_mask][_k...]``.

        Args:
            name: For example ``aopc_pad_10``. After the last k, ``w`` means word counts, and ``_ceil`` rounds up.
            mask: The mask mode, if `name` has none.
            ks: The percentages, if `name` has none.

        Raises:
            InputError: `name` is unknown, or a k is out of range.
        """
        match = _NAME_PATTERN.fullmatch(str(name).replace("-", "_"))
        if not match or (match["ks"] and match["kind"] not in _TOP_K_METRICS):
            raise InputError(
                f"Unknown metric {name!r}. Choose from {', '.join(KINDS)}; the first five take a mask and "
                "percentages, as in aopc_pad_10 or sufficiency_del_5_10_20."
            )
        kind = match["kind"]
        mask = match["mask"] or mask
        if kind == "cohesion":
            return cls(name, kind, mask or "del", function=compute_cohesion)
        if kind == "degradation":
            return cls(name, kind, mask or "pad", function=partial(compute_degradation, mask=mask or "pad"))
        defaults = _TOP_K_METRICS[kind]
        if match["ks"]:
            ks = [int(k) for k in match["ks"].removeprefix("_").split("_")]
        ks = tuple(ks) or defaults.ks
        in_words = match["suffix"] == "w"
        for k in ks:
            check_integer("k", k)
            if k > 100 and not in_words:
                raise InputError(f"`k` is a percentage of the words, so it must be at most 100, got {k}.")
        return cls(name, kind, mask or defaults.mask, ks, in_words=in_words, round_up=match["suffix"] == "_ceil")

    @classmethod
    def from_function(cls, name: str, function: Callable[[Explanation, Scorer], float], mask: str = "del") -> Self:
        """Create a custom metric. `mask` records the mode that `function` passes to the scorer."""
        return cls(name, name, mask, function=function)

    def estimate_calls(self) -> int:
        """Return the approximate number of model calls for one explanation. A custom metric counts as cohesion."""
        if self.kind == "degradation":
            return 2 * len(_DEGRADATION_PERCENTAGES)
        return len(self.ks) or COHESION_SAMPLE_COUNT

    def compute_by_level(self, explanation: Explanation, scorer: Scorer, protocol: str = "default") -> np.ndarray:
        """Compute the metric for each candidate level and each k.

        Args:
            explanation: The explanation.
            scorer: Its scorer, from `Scorer.from_explanation`.
            protocol: With ``paper``, each of the explanation's separate fits selects its own words.

        Returns:
            Values of shape (levels, ks). An axis that does not apply has length 1.
        """
        if self.function is not None:
            return np.array([[self.function(explanation, scorer)]], dtype=float)
        levels: Sequence[int | None] = [None]
        if protocol == "paper" and explanation.fits:
            levels = range(len(explanation.fits))
        counts = [
            k if self.in_words else compute_word_count(k, scorer.word_count, round_up=self.round_up) for k in self.ks
        ]
        selections = [_select_words(explanation, scorer, count, level) for level in levels for count in counts]
        return _TOP_K_METRICS[self.kind].function(scorer, selections, self.mask).reshape(len(levels), -1)

    def reduce_levels(self, values: np.ndarray) -> float:
        """Return the mean over k of the best level's value, for `values` from `compute_by_level`."""
        best_values = values.min(axis=0) if self.kind in LOWER_IS_BETTER else values.max(axis=0)
        return float(best_values.mean())

    def compute(self, explanation: Explanation, scorer: Scorer, protocol: str = "default") -> float:
        """Return the metric's value. The arguments are those of `compute_by_level`."""
        return self.reduce_levels(self.compute_by_level(explanation, scorer, protocol))
