"""Adapters that turn a user's own attribution function into a method."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from hexp.errors import InputError, check_choice
from hexp.explanation import Group
from hexp.methods.attribution import Attribution, make_singletons
from hexp.methods.hierarchy import Partition, RefittingAttributor, assign_words_to_groups, build_hierarchy
from hexp.scoring import Scorer

type ValueFunction = Callable[[ArrayLike], np.ndarray]
"""Maps booleans of shape (masks, players) to the target's probabilities, of shape (masks,)."""

_CONTEXT_PARAMETERS = ("words", "text", "model", "target", "rng")
_PARAMETERS = ("value", "count", *_CONTEXT_PARAMETERS)


def wrap_custom_algorithm(algorithm: Callable[..., Any]) -> tuple[str, Callable[..., Attribution]]:
    """Wrap a user's function as the `function` of a `MethodSpec`.

    Args:
        algorithm: Either ``algorithm(value, count)``, with any two parameter names, which is made hierarchical. Or a
            function that is called once, with those of `_PARAMETERS` that it names.

    Returns:
        The method's name and function.

    Raises:
        InputError: `algorithm` has a required parameter that cannot be supplied.
    """
    name = getattr(algorithm, "__name__", type(algorithm).__name__)
    parameters = [
        parameter
        for parameter in inspect.signature(algorithm).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required_names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    # Another default, such as `model=embedder`, or an argument that a partial binds, is the user's own choice.
    supplied_names = [
        parameter.name
        for parameter in parameters
        if parameter.name in _PARAMETERS
        and parameter.name not in getattr(algorithm, "keywords", ())
        and (parameter.name in (*required_names, "target", "rng") or parameter.default is None)
    ]

    def explain_hierarchically(
        scorer: Scorer, rng: np.random.Generator, *, merge: str = "proposed", layers: int | None = None
    ) -> Attribution:
        attributor = CustomAttributionAdapter(algorithm, scorer)
        return build_hierarchy(attributor, scorer.word_count, rng, merge=merge, layers=layers)

    def explain_directly(scorer: Scorer, rng: np.random.Generator) -> Attribution:
        arguments = {
            "value": _create_value_function(scorer, np.arange(scorer.word_count), scorer.word_count),
            "count": scorer.word_count,
            "words": scorer.words,
            "text": scorer.document.text,
            "model": scorer.model,
            "target": scorer.target,
            "rng": rng,
        }
        scores = algorithm(**{parameter_name: arguments[parameter_name] for parameter_name in supplied_names})
        if isinstance(scores, Mapping):
            return _parse_group_scores(scores, scorer.word_count)
        return Attribution(_validate_scores(scores, scorer.word_count))

    takes_only_context = bool(required_names) and set(required_names) <= set(_CONTEXT_PARAMETERS)
    if len(required_names) <= 2 and not takes_only_context:
        return f"he-{name}", explain_hierarchically
    for parameter_name in required_names:
        check_choice(f"parameter of {name}", parameter_name, _PARAMETERS)
    return name, explain_directly


def _create_value_function(scorer: Scorer, player_indices: np.ndarray, player_count: int) -> ValueFunction:
    """`player_indices` has each word's player, or -1 for a word that is always masked."""
    has_player = player_indices >= 0

    def compute_values(kept: ArrayLike) -> np.ndarray:
        kept_players = np.asarray(kept, dtype=bool)
        if kept_players.ndim != 2 or kept_players.shape[1] != player_count:
            raise InputError(f"value() takes booleans of shape (rows, {player_count}), got {kept_players.shape}.")
        return scorer.score_kept(kept_players.take(player_indices, axis=1) & has_player)

    return compute_values


def _validate_scores(scores: ArrayLike, count: int) -> np.ndarray:
    array = np.asarray(scores, dtype=float)
    if array.shape != (count,) or not np.isfinite(array).all():
        raise InputError(f"The algorithm must return {count} finite scores, got {array!r:.80}.")
    return array


def _parse_group_scores(scores: Mapping[Iterable[int], float], word_count: int) -> Attribution:
    """Build a hierarchy from scores by word indices. Every word needs one, and groups must be nested or disjoint."""
    values = _validate_scores(list(scores.values()), len(scores)).tolist()
    for group in scores:
        if (
            isinstance(group, str)
            or not isinstance(group, Iterable)
            or any(index not in range(word_count) for index in group)
        ):
            raise InputError(
                f"Each key must be a tuple of indices into `words`, the {word_count} words that are scored, got "
                f"{group!r:.40}. Truncated and fixed words are not among them."
            )
    group_scores = {tuple(sorted(map(int, group))): value for group, value in zip(scores, values)}
    singletons = make_singletons(word_count)
    word_scores = _validate_scores([group_scores.get(word, np.nan) for word in singletons], word_count)
    largest_group_of = dict(enumerate(singletons))
    groups = []
    for positions in sorted((group for group in group_scores if len(group) > 1), key=len):
        children = tuple(sorted({largest_group_of[word] for word in positions}))
        if sorted(word for child in children for word in child) != list(positions):
            raise InputError(f"The group {positions} overlaps another.")
        groups.append(Group(positions, group_scores[positions], children))
        largest_group_of.update(dict.fromkeys(positions, positions))
    return Attribution(word_scores, groups)


class CustomAttributionAdapter(RefittingAttributor):
    """A user's ``algorithm(value, count)``. A group is marginalized by masking it, and rerunning without its player."""

    def __init__(self, algorithm: Callable[[ValueFunction, int], ArrayLike], scorer: Scorer) -> None:
        self._algorithm = algorithm
        self._scorer = scorer

    @override
    def fit(self, partition: Partition) -> np.ndarray:
        self._group_count = len(partition)
        self._group_indices = assign_words_to_groups(partition, self._scorer.word_count)
        return self._run_algorithm(self._group_indices, self._group_count)

    @override
    def refit_without(self, group_index: int) -> np.ndarray:
        player_indices = self._group_indices - (self._group_indices > group_index)
        player_indices[self._group_indices == group_index] = -1
        scores = self._run_algorithm(player_indices, self._group_count - 1)
        return np.concatenate([scores[:group_index], [np.nan], scores[group_index:]])

    def _run_algorithm(self, player_indices: np.ndarray, player_count: int) -> np.ndarray:
        value_function = _create_value_function(self._scorer, player_indices, player_count)
        return _validate_scores(self._algorithm(value_function, player_count), player_count)
