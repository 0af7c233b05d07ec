"""The steps of HE-fast, and the division of its budget of model calls among them."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from hexp.errors import InputError
from hexp.explanation import Group
from hexp.methods.attribution import Attribution, make_singletons, make_span
from hexp.methods.he_fast.evaluations import EMPTY_ROW, FULL_ROW, MaskEvaluations
from hexp.methods.he_fast.groups import PairEvidence
from hexp.methods.he_fast.ignored_players import find_ignored_players, find_inert_players
from hexp.methods.he_fast.search import SearchGoal, find_pareto_rows, select_by_expected_improvement
from hexp.methods.he_fast.spans import rank_boundaries, split_spans
from hexp.methods.he_fast.surrogate import Surrogate
from hexp.methods.he_fast.tree import Merge, build_merges
from hexp.methods.he_fast.word_search import MIN_WORD_SEARCH_CALLS, search_word_removals
from hexp.reasons import ZERO_TOLERANCE, ClassEffects, Counterfactual, Positions, Reason, select_reasons
from hexp.scoring import Scorer


class _Round(NamedTuple):
    """One request to the model. The calls that the pairs and the search leave go to the informative masks.

    Attributes:
        call_fraction: Its fraction of the calls of all rounds.
        pair_fraction: The largest fraction of its calls that measures pairs.
        search_fraction: The largest fraction that searches for counterfactuals.
        seeks_enough: Whether the search includes words that may be enough alone.
        updates_prior: Whether the next fit updates the hyperparameters.
    """

    call_fraction: float
    pair_fraction: float = 0
    search_fraction: float = 0
    seeks_enough: bool = False
    updates_prior: bool = True


_WORD_ROUNDS = (
    _Round(0.35),
    _Round(0.22, pair_fraction=0.6, search_fraction=0.3),
    _Round(0.22, pair_fraction=0.45, search_fraction=0.55, seeks_enough=True, updates_prior=False),
    _Round(0.21, pair_fraction=0.35, search_fraction=0.65),
)
_SPAN_ROUNDS = (
    _Round(0.4, search_fraction=0.7),
    _Round(0.3, pair_fraction=0.3, search_fraction=1, seeks_enough=True, updates_prior=False),
    _Round(0.3, pair_fraction=0.3, search_fraction=1, updates_prior=False),
)

# The budget.
DEFAULT_CALLS_PER_WORD = 6
DEFAULT_EXTRA_CALLS = 10
MAX_DEFAULT_CALLS = 300
MAX_BUDGET = 1500
_MAX_EXTRA_CALLS = 500
"""A fit takes time cubic in the number of calls, so it gets at most this many beyond four for each word."""
_BUDGET_PER_WORD = 4
"""With this budget for each word, the players are words."""
_MAX_SHORT_TEXT_WORDS = 60
_TREE_CALLS_PER_PLAYER = 2
"""In a short text, the players are words if the budget covers the removal of each word and each inner node."""
_BUDGET_PER_SPAN = 5
_MIN_BUDGET_PER_WORD_ALONE = 5
"""With this budget for each word, each is also evaluated alone."""
_CHECK_CALLS = 3
"""One repeats the unmasked text, and two are for counterfactuals whose tokens change when they are retyped."""
_FINAL_PAIR_CALLS = 3
"""These complete the measurement of pairs that the last round or the tree has begun."""
_FULL_SEARCH_WORD_COUNT = 14
"""A shorter text has few removals to try, so its search gets proportionally fewer calls."""

# Splitting a long text.
_INITIAL_SPAN_FRACTION = 0.5
_SPLITTING_FRACTION = 0.55
"""This fraction of the remaining calls decides which spans to split."""
_SPLITTING_ROUNDS = 6
_HIDDEN_STRENGTH_WEIGHT = 0.3
_OPPOSING_WEIGHT = 0.3
_MAX_WORD_SEARCH_FRACTION = 0.8
_SMALL_FLIP_WORDS = 4
"""A flip of up to this many words makes the search among single words unnecessary."""

# Learning.
_EXTRA_CANDIDATE_COUNT = 100
_MIN_FIDELITY_SAMPLES = 8
_MIN_NOISE_FRACTION = 0.05
"""A smaller difference between two answers, relative to the spread of v, is attributed to rounding."""

# Searching.
_SUFFICIENCY_FRACTION = 0.4
SUFFICIENT_MARGIN_FRACTION = 0.75
"""Words are enough if, kept alone, they preserve this fraction of the prediction's margin."""

# The classes besides the target. These two limit the size of a stored explanation.
MAX_OTHER_CLASSES = 5
_OTHER_CLASS_DIGITS = 4


class HeFastExplainer:
    """The state of HE-fast for one text. The constructor makes the initial model calls.

    Args:
        scorer: The text's scorer.
        rng: The generator for candidate masks.
        budget: The maximum number of model calls.
        versus: See `explain_he_fast`.
    """

    def __init__(self, scorer: Scorer, rng: np.random.Generator, budget: int, versus: str | int | None) -> None:
        self._scorer = scorer
        self._rng = rng
        self._budget = budget
        self._word_count = word_count = scorer.word_count
        self._player_count = min(word_count, max(1, budget // _BUDGET_PER_SPAN))
        if word_count <= max(budget // _BUDGET_PER_WORD, min(_MAX_SHORT_TEXT_WORDS, budget // _TREE_CALLS_PER_PLAYER)):
            self._player_count = word_count
        # A tokenizer that depends on the context shows it when the first word of each text is deleted.
        probe = ~np.isin(np.arange(word_count), [0, scorer.boundary or 0])
        needs_retyping = scorer.mask == "del" and scorer.changes_when_retyped(probe)
        self._max_rows = budget - (_CHECK_CALLS if needs_retyping else 1)
        self._evaluations = evaluations = MaskEvaluations(scorer)
        initial_masks = [np.repeat([[True], [False]], word_count, axis=1)]
        self._is_exhaustive = 2**word_count <= budget
        if self._is_exhaustive:
            initial_masks.append(np.array(list(product((False, True), repeat=word_count))))

        # Player i is the words from edges[i] up to edges[i + 1].
        self._edges = np.arange(word_count + 1)
        if self._player_count < word_count:
            self._boundary_levels = rank_boundaries(scorer)
            span_count = math.ceil(_INITIAL_SPAN_FRACTION * self._player_count)
            self._edges = split_spans(np.array([0, word_count]), np.ones(1), self._boundary_levels, span_count)
        removals = ~self._build_word_masks(np.eye(len(self._edges) - 1, dtype=bool))
        if budget >= _MIN_BUDGET_PER_WORD_ALONE * word_count:
            initial_masks.append(~removals)
        removal_rows = evaluations.evaluate(np.vstack([*initial_masks, removals]))[-len(removals) :]
        evaluations.versus = _resolve_versus(scorer, versus)
        values = evaluations.compute_values()
        removal_effects = np.abs(values[FULL_ROW] - values[removal_rows])
        self._reset_surrogate(removal_effects + removal_effects.mean())

    def _build_word_masks(self, player_masks: np.ndarray) -> np.ndarray:
        return player_masks.repeat(np.diff(self._edges), axis=1)

    def _get_words(self, players: Positions) -> Positions:
        if self._player_count == self._word_count:
            return players
        return tuple(chain.from_iterable(make_span(*self._edges[player : player + 2]) for player in players))

    def _reset_surrogate(self, strengths: np.ndarray) -> None:
        self._surrogate = Surrogate(strengths, self._edges[:-1] >= (self._scorer.boundary or 0))
        self._refit()

    def _refit(self, *, updates_prior: bool = True) -> None:
        """Fit every sample. Those from before a split stay valid, because they keep or remove both parts."""
        self._surrogate.fit(self._player_masks, self._evaluations.compute_values(), updates_prior=updates_prior)

    @property
    def _player_masks(self) -> np.ndarray:
        """The evaluated masks, of shape (rows, players)."""
        return self._evaluations.masks[:, self._edges[:-1]]

    @property
    def _remaining_calls(self) -> int:
        """The calls that are left, after those for the tree's inner nodes and the checks."""
        return self._max_rows - len(self._evaluations) - max(0, self._player_count - 2)

    def explain(self) -> Attribution:
        """Spend the rest of the budget, and return the result."""
        word_search_calls = 0
        if self._player_count == self._word_count:
            self._test_redundancy()
            self._run_rounds(_WORD_ROUNDS)
        else:
            self._refine_spans()
            self._test_redundancy()
            word_search_calls = self._search_spans()

        merges = build_merges(self._surrogate)
        nodes = [*make_singletons(self._player_count), *(merge.positions for merge in merges)]
        node_rows = self._evaluations.evaluate_removals([self._get_words(node) for node in nodes])
        # Nodes that had already been evaluated leave more calls over.
        final_round = _Round(0, pair_fraction=1, search_fraction=1, seeks_enough=True)
        final_calls = max(0, self._max_rows - len(self._evaluations) - word_search_calls)
        self._run_round(final_round, final_calls, starts_new_pairs=False)
        # Sentences with opposite effects are separate evidence, and not a negation.
        synergies = self._collect_evidence().select_groups(allows_negation=" " not in "".join(self._scorer.words))
        fidelity = self._compute_fidelity()
        if word_search_calls:  # Its masks divide players, so no fit may follow.
            self._search_words(word_search_calls)
        return self._build_attribution(merges, dict(zip(nodes, node_rows.tolist())), synergies, fidelity)

    def _test_redundancy(self) -> None:
        """Remove at once all players whose own removal changes nothing, to tell ignored words from redundant ones."""
        is_inert = find_inert_players(self._player_masks, self._evaluations.compute_values())
        if is_inert.sum() > 1 and self._remaining_calls > 0:
            self._evaluations.evaluate(self._build_word_masks(~is_inert[None]))
            self._refit(updates_prior=False)

    def _collect_evidence(self) -> PairEvidence:
        is_word = np.diff(self._edges) == 1
        return PairEvidence(self._player_masks, self._evaluations.compute_values(), self._surrogate, is_word)

    def _run_rounds(self, rounds: Sequence[_Round], reserved_calls: int = 0) -> None:
        """Divide the remaining calls, except `reserved_calls`, among `rounds`."""
        calls = max(0, self._remaining_calls - _FINAL_PAIR_CALLS - reserved_calls)
        call_counts = np.diff((calls * np.cumsum([spec.call_fraction for spec in rounds])).round(), prepend=0)
        for spec, call_count in zip(rounds, call_counts.astype(int).tolist()):
            self._run_round(spec, call_count)

    def _run_round(self, spec: _Round, call_count: int, *, starts_new_pairs: bool = True) -> None:
        """Evaluate up to `call_count` masks in one request, and fit the surrogate again."""
        evaluations = self._evaluations
        if self._is_exhaustive:
            call_count = 0
        masks = evaluations.masks[:0]
        if pair_count := round(spec.pair_fraction * call_count):
            pair_masks = self._collect_evidence().propose_masks(starts_new_pairs=starts_new_pairs)
            masks = self._build_word_masks(pair_masks[:pair_count])
        search_fraction = spec.search_fraction * min(1, self._word_count / _FULL_SEARCH_WORD_COUNT)
        if search_count := min(round(search_fraction * call_count), call_count - len(masks)):
            masks = np.vstack([masks, self._select_search_masks(search_count, seeks_enough=spec.seeks_enough)])
        masks = evaluations.select_new(masks)
        if len(masks) < call_count:
            uniforms = self._rng.random((_EXTRA_CANDIDATE_COUNT + call_count, len(self._edges) - 1))
            keep_probabilities = self._rng.random((len(uniforms), 1))
            random_masks = self._build_word_masks(uniforms < keep_probabilities)
            candidates = evaluations.select_new(np.vstack([masks, random_masks]))
            selected = self._surrogate.select_informative_masks(
                candidates[:, self._edges[:-1]], call_count, required_count=len(masks)
            )
            masks = candidates[selected]
        evaluations.evaluate(masks)
        self._refit(updates_prior=spec.updates_prior)

    def _refine_spans(self) -> None:
        """Alternate between learning and splitting the strongest spans, and evaluate the removal of each result."""
        calls = _SPLITTING_FRACTION * max(0, self._remaining_calls - self._player_count)
        round_calls = int(calls / (_SPLITTING_ROUNDS + 1))
        self._run_round(_Round(0), round_calls)
        for span_count in np.linspace(len(self._edges) - 1, self._player_count, _SPLITTING_ROUNDS + 1)[1:].round():
            self._run_round(_Round(0), round_calls)
            strengths = self._surrogate.strengths
            lengths = np.diff(self._edges)
            # A long span can hide opposite effects, and the spans that support the target matter most.
            hidden_strengths = _HIDDEN_STRENGTH_WEIGHT * np.median(strengths / np.sqrt(lengths)) * np.sqrt(lengths)
            priorities = strengths * np.where(self._surrogate.effects < 0, _OPPOSING_WEIGHT, 1) + hidden_strengths
            edges = split_spans(self._edges, priorities, self._boundary_levels, int(span_count))
            parents = np.searchsorted(self._edges, edges[:-1], side="right") - 1
            length_fractions = np.diff(edges) / lengths[parents]
            self._edges = edges
            self._reset_surrogate(strengths[parents] * np.sqrt(length_fractions))
        self._evaluations.evaluate(~self._build_word_masks(np.eye(self._player_count, dtype=bool)))
        self._refit()

    def _search_spans(self) -> int:
        """Search among the spans, and return the number of calls that this leaves for `_search_words`."""
        fraction = min(_MAX_WORD_SEARCH_FRACTION, 1 - self._player_count / self._word_count)
        word_search_calls = int(fraction * self._remaining_calls)
        if word_search_calls >= MIN_WORD_SEARCH_CALLS:
            self._run_rounds(_SPAN_ROUNDS, reserved_calls=word_search_calls)
            if (self._evaluations.flip_size or self._word_count) > _SMALL_FLIP_WORDS:
                return word_search_calls
        self._run_rounds(_SPAN_ROUNDS)
        return 0

    def _search_words(self, call_count: int) -> None:
        """Search for removals of single words that lower v, and that flip the prediction."""
        lengths = np.diff(self._edges)
        span_effects = (self._surrogate.effects / lengths).repeat(lengths)
        signs = self._evaluations.list_search_signs()
        for sign in signs:
            search_word_removals(self._evaluations, span_effects, sign, call_count // len(signs))

    def _select_search_masks(self, count: int, *, seeks_enough: bool) -> np.ndarray:
        """Return up to `count` masks: removals that lower v or flip the prediction, and words that may be enough."""
        evaluations = self._evaluations
        signs = evaluations.list_search_signs()
        goals = []
        if seeks_enough and evaluations.has_classes:
            enough_size = evaluations.kept_counts[self._is_enough()].min()
            if enough_size > 1:
                enough_goal = SearchGoal(max_size=enough_size - 1, is_removal=False, sign=-signs[0])
                goals.append((enough_goal, round(_SUFFICIENCY_FRACTION * count)))
                count -= goals[0][1]
        max_size = evaluations.max_removal_size
        goals += [(SearchGoal(max_size, is_removal=True, sign=sign), count // len(signs)) for sign in signs]
        masks = [
            select_by_expected_improvement(evaluations, self._surrogate, self._edges, goal, goal_count, self._rng)
            for goal, goal_count in goals
        ]
        return np.vstack(masks)

    def _is_enough(self) -> np.ndarray:
        """Return whether each row preserves most of the prediction's margin."""
        margins = self._evaluations.compute_margins()
        # A model with its own decision threshold can predict a class whose margin is negative.
        return margins >= min(SUFFICIENT_MARGIN_FRACTION * margins[FULL_ROW], margins[FULL_ROW])

    def _confirm_counterfactual(
        self, rows: np.ndarray, is_valid: Callable[[np.ndarray], bool], *, is_removal: bool
    ) -> Counterfactual | None:
        """Return the first of `rows` with a valid prediction that also holds if the masked text is tokenized again."""
        scorer = self._scorer
        masks = self._evaluations.masks[rows]
        row_outputs = self._evaluations.outputs[rows]
        for kept, outputs, predictions in zip(masks, row_outputs, scorer.predict_classes(masks, row_outputs)):
            if is_valid(predictions) and scorer.mask == "del" and scorer.changes_when_retyped(kept):
                if scorer.calls >= self._budget:
                    continue
                outputs, predictions = scorer.evaluate_retyped(kept)
            if is_valid(predictions):
                class_index = scorer.target if scorer.model.output == "multi-label" else int(predictions.argmax())
                positions = tuple(np.flatnonzero(kept ^ is_removal).tolist())
                return Counterfactual(positions, scorer.model.labels[class_index], float(outputs[class_index]))
        return None

    def _find_flip(self) -> Counterfactual | None:
        """Return the smallest evaluated removal that changes the prediction."""
        evaluations = self._evaluations
        rows = find_pareto_rows(-evaluations.kept_counts, evaluations.compute_flip_distances())
        return self._confirm_counterfactual(rows, evaluations.is_flipped, is_removal=True)

    def _find_enough(self) -> Counterfactual | None:
        """Return the smallest evaluated proper subset of the words that preserves the prediction and its margin."""
        evaluations = self._evaluations
        rows = find_pareto_rows(evaluations.kept_counts, -evaluations.compute_margins())
        rows = rows[self._is_enough()[rows] & (rows != FULL_ROW)]
        return self._confirm_counterfactual(rows, evaluations.is_unchanged, is_removal=False) if len(rows) else None

    def _find_best_removals(self, values: np.ndarray) -> tuple[Positions, ...]:
        """Return each evaluated removal of up to half the words that lowers v more than every smaller one."""
        sizes = self._word_count - self._evaluations.kept_counts
        rows = find_pareto_rows(sizes, values, ZERO_TOLERANCE * self._surrogate.value_scale)[1:]
        masks = self._evaluations.masks[rows[2 * sizes[rows] <= self._word_count + 1]]
        return tuple(tuple(np.flatnonzero(~kept).tolist()) for kept in masks)

    def _compute_fidelity(self) -> float | None:
        """Return the leave-one-out R squared on the masks that keep, and that remove, at least two players."""
        values = self._evaluations.compute_values()
        kept_counts = self._player_masks.sum(axis=1)
        is_held_out = np.minimum(kept_counts, self._player_count - kept_counts) > 1
        if self._is_exhaustive or is_held_out.sum() < _MIN_FIDELITY_SAMPLES or np.ptp(values) < ZERO_TOLERANCE:
            return None
        return float(1 - np.mean(self._surrogate.compute_held_out_residuals()[is_held_out] ** 2) / values.var())

    def _measure_noise(self) -> float | None:
        """Evaluate the unmasked text again, and return the change in v. It is None if no call is left."""
        if self._scorer.calls >= self._budget:
            return None
        outputs = np.vstack([self._evaluations.outputs, self._scorer.repeat_original_call()])
        values = self._evaluations.compute_values(outputs=outputs)
        difference = float(abs(values[-1] - values[FULL_ROW]))
        return difference if difference > _MIN_NOISE_FRACTION * self._surrogate.value_scale else 0.0

    def _compute_word_effects(
        self, values: np.ndarray, player_effects: np.ndarray, variances: np.ndarray
    ) -> np.ndarray:
        """Divide each player's Shapley value among its words, and correct all by their size to sum to the total."""
        lengths = np.diff(self._edges)
        row_count = self._surrogate.sample_count  # Later masks may divide players.
        is_ignored = find_ignored_players(self._player_masks[:row_count], values[:row_count], player_effects, variances)
        effects = (np.where(is_ignored, 0, player_effects) / lengths).repeat(lengths)
        effects[np.isin(self._scorer.positions, self._scorer.encoded.tokenless_positions)] = 0
        shares = np.abs(effects) if effects.any() else np.ones(len(effects))
        return effects + (values[FULL_ROW] - values[EMPTY_ROW] - effects.sum()) * shares / shares.sum()

    def _describe_other_classes(self, node_rows: list[int]) -> Iterator[ClassEffects]:
        """Yield the effects on the predicted class, and on those with the highest output under any mask."""
        evaluations = self._evaluations
        scorer = self._scorer
        labels = scorer.model.labels
        if evaluations.versus is not None or (len(labels) == 2 and scorer.model.output != "multi-label"):
            return
        ranking = np.argsort(-evaluations.outputs.max(axis=0), kind="stable").tolist()
        class_indices = [index for index in ranking if index != scorer.target]
        class_indices.sort(key=lambda index: index != scorer.predicted)
        for index in class_indices[:MAX_OTHER_CLASSES]:
            outputs = evaluations.outputs[:, index]
            values = evaluations.compute_values(target=index)
            word_effects = self._compute_word_effects(values, *self._surrogate.estimate_effects(values))
            yield ClassEffects(
                label=labels[index],
                probability=float(outputs[FULL_ROW]),
                baseline=float(values[EMPTY_ROW]),
                value=float(values[FULL_ROW]),
                word_effects=_round_significant(word_effects),
                node_scores=_round_significant(outputs[FULL_ROW] - outputs[node_rows]),
            )

    def _select_reasons(self, synergies: dict[Positions, float], word_effects: np.ndarray) -> list[Reason]:
        covariance = self._surrogate.effect_covariance
        effects = dict(
            zip(make_singletons(self._player_count), np.add.reduceat(word_effects, self._edges[:-1]).tolist())
        )
        reasons = []
        for reason in select_reasons(effects, synergies):
            players = reason.positions
            positions = self._get_words(players)
            variance = 0 if self._is_exhaustive else max(0, covariance[np.ix_(players, players)].sum())
            synergy = None if len(players) == 1 < len(positions) else reason.synergy
            reasons.append(replace(reason, positions=positions, synergy=synergy, standard_error=math.sqrt(variance)))
        return reasons

    def _build_attribution(
        self,
        merges: list[Merge],
        node_rows: dict[Positions, int],
        synergies: dict[Positions, float],
        fidelity: float | None,
    ) -> Attribution:
        evaluations = self._evaluations
        values = evaluations.compute_values()
        target_outputs = evaluations.outputs[:, self._scorer.target].tolist()
        scores = {node: target_outputs[FULL_ROW] - target_outputs[row] for node, row in node_rows.items()}
        words = {node: self._get_words(node) for node in node_rows}
        word_scores = np.full(self._word_count, np.nan)
        groups = []
        for player in make_singletons(self._player_count):
            if len(words[player]) == 1:
                word_scores[words[player]] = scores[player]
            else:
                groups.append(Group(words[player], scores[player], resolved=False))
        for merge in merges:
            node = merge.positions
            # This is Ju et al.'s Equation 1 for leave-one-out.
            interaction = 2 * abs(scores[node] - scores[merge.first] - scores[merge.second])
            groups.append(Group(words[node], scores[node], (words[merge.first], words[merge.second]), interaction))
        surrogate = self._surrogate
        word_effects = self._compute_word_effects(values, surrogate.effects, surrogate.effect_covariance.diagonal())
        # This is the order of `Explanation.nodes`: single words, then spans, then merges.
        ordered_rows = [node_rows[node] for node in sorted(node_rows, key=lambda node: len(words[node]) > 1)]
        flip = self._find_flip() if evaluations.has_classes else None
        enough = self._find_enough() if evaluations.has_classes else None
        noise = self._measure_noise()
        return Attribution(
            word_scores=word_scores,
            groups=groups,
            passes=0 if noise is None else 1,
            word_effects=word_effects,
            reasons=self._select_reasons(synergies, word_effects),
            flip=flip,
            enough=enough,
            removals=self._find_best_removals(values),
            scale=evaluations.scale,
            versus=None if evaluations.versus is None else self._scorer.model.labels[evaluations.versus],
            baseline=float(values[EMPTY_ROW]),
            value=float(values[FULL_ROW]),
            fidelity=fidelity,
            noise=noise,
            other_classes=list(self._describe_other_classes(ordered_rows)),
        )


def _round_significant(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.{_OTHER_CLASS_DIGITS}g}") for value in values.tolist())


def _resolve_versus(scorer: Scorer, versus: str | int | None) -> int | None:
    if versus is None:
        return None
    model = scorer.model
    if versus == "gold" and "gold" not in map(str.casefold, model.labels):
        if scorer.gold is None:
            raise InputError("versus='gold' needs exactly one gold label. Pass gold=, or name the class.")
        versus = "runner-up" if scorer.gold == model.labels[scorer.target] else scorer.gold
    if versus == "runner-up" and versus not in model.labels and len(model.labels) > 1:
        ranking = np.argsort(-scorer.original_outputs, kind="stable").tolist()
        return next(class_index for class_index in ranking if class_index != scorer.target)
    class_index = model.get_label_index(versus)
    if class_index == scorer.target:
        raise InputError(f"versus={versus!r} is the class that is explained. Name another class, or 'runner-up'.")
    return class_index


def estimate_he_fast_calls(word_count: int, budget: int | None, versus: str | int | None = None) -> int:
    """Return an upper bound: the budget, unless the text is too short to use it."""
    if budget is None:
        budget = min(DEFAULT_CALLS_PER_WORD * word_count + DEFAULT_EXTRA_CALLS, MAX_DEFAULT_CALLS)
    return min(budget, MAX_BUDGET, _BUDGET_PER_WORD * word_count + _MAX_EXTRA_CALLS, 2**word_count + _CHECK_CALLS)


def explain_he_fast(
    scorer: Scorer, rng: np.random.Generator, *, budget: int | None = None, versus: str | int | None = None
) -> Attribution:
    """Explain a text with HE-fast, whose steps the package's docstring lists.

    Args:
        scorer: The text's scorer.
        rng: The generator for candidate masks.
        budget: The maximum number of model calls. The default is 6 per word plus 10, and at most 300.
        versus: A class, ``gold`` or ``runner-up``, to contrast the target with. The default is all other classes.

    Raises:
        InputError: `versus` is unknown, or is the target.
    """
    return HeFastExplainer(scorer, rng, estimate_he_fast_calls(scorer.word_count, budget), versus).explain()
