"""The sizes of hexp's own experiments, and the methods that they compare at an equal budget of model calls."""

import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from hexp.errors import import_optional_dependency
from hexp.experiments.definitions import ju2023
from hexp.experiments.specs import (
    METHOD_DISPLAY_NAMES,
    MethodSpec,
    derive_variant,
    specify_method,
)
from hexp.explanation import Group
from hexp.methods import registry
from hexp.methods.attribution import Attribution, make_singletons
from hexp.methods.he_fast.evaluations import MaskEvaluations
from hexp.methods.he_fast.explainer import DEFAULT_CALLS_PER_WORD, DEFAULT_EXTRA_CALLS
from hexp.metrics.faithfulness import Metric
from hexp.scoring import Scorer

if TYPE_CHECKING:
    from shapiq import InteractionValues


@dataclass(frozen=True)
class Sizes:
    """The size of hexp's own experiments in a preset.

    Attributes:
        scale: Multiplies the standard preset's numbers of texts.
        table_sizes: The sizes of Ju et al.'s methods and sentences, other than the numbers of texts.
        exact_word_range: The lengths of the texts for which every mask is evaluated.
        review_words: The length of the long reviews.
    """

    scale: float = 1
    table_sizes: ju2023.Sizes = ju2023.Sizes()  # noqa: RUF009  # It is frozen.
    exact_word_range: tuple[int, int] = (9, 10)
    review_words: int = 300

    def scale_count(self, text_count: int) -> int:
        return math.ceil(self.scale * text_count)


SIZES = {
    "quick": Sizes(scale=0.02, table_sizes=ju2023.QUICK_SIZES, exact_word_range=(4, 8), review_words=40),
    "standard": Sizes(),
    "paper": Sizes(scale=2, table_sizes=ju2023.Sizes(seeds=(0, 1, 2))),
}


def compute_budget(word_count: int, per_word: int = DEFAULT_CALLS_PER_WORD) -> int:
    return per_word * word_count + DEFAULT_EXTRA_CALLS


def specify_on_budget(name: str, metrics: Sequence[str | Metric]) -> MethodSpec:
    """Return HE-fast, shap or LIME with an option `per_word` that sets its number of calls."""
    method = registry.METHODS[name]
    budget_option = "samples" if name == "lime" else "budget"

    def explain(scorer: Scorer, rng: np.random.Generator, *, per_word: int = DEFAULT_CALLS_PER_WORD) -> Attribution:
        return method.function(scorer, rng, **{budget_option: compute_budget(scorer.word_count, per_word)})

    on_budget = replace(method, function=explain, estimate=compute_budget)
    return MethodSpec(name, METHOD_DISPLAY_NAMES[name], on_budget, metrics, store_explanations=False)


def vary_budget(spec: MethodSpec, calls_per_word: Sequence[int]) -> list[MethodSpec]:
    """Return `spec` at its default budget, and at each of `calls_per_word`."""
    variants = [
        derive_variant(spec, f"{count}/word", options={**spec.options, "per_word": count}) for count in calls_per_word
    ]
    return [spec, *variants]


def _approximate_with_shapiq(
    name: str, scorer: Scorer, rng: np.random.Generator, per_word: int, **options: Any
) -> InteractionValues:
    """Run one of shapiq's estimators at its defaults, on the same log-odds as HE-fast."""
    import_optional_dependency("xgboost", "shapiq")  # Without it, ProxySHAP silently uses a weaker proxy model.
    approximator_class = getattr(import_optional_dependency("shapiq.approximator", "shapiq"), name)
    evaluations = MaskEvaluations(scorer)

    def evaluate_coalitions(coalitions: np.ndarray) -> np.ndarray:
        rows = evaluations.evaluate(coalitions.astype(bool))
        return evaluations.compute_values("log-odds")[rows]

    approximator = approximator_class(scorer.word_count, random_state=int(rng.integers(2**31)), **options)
    return approximator.approximate(compute_budget(scorer.word_count, per_word), evaluate_coalitions)


def _explain_with_proxyshap(
    scorer: Scorer, rng: np.random.Generator, *, per_word: int = DEFAULT_CALLS_PER_WORD
) -> Attribution:
    """Its one group is its strongest pair."""
    indices = _approximate_with_shapiq("ProxySHAP", scorer, rng, per_word, max_order=2, index="SII")
    strongest_pair = max(combinations(range(scorer.word_count), 2), key=lambda pair: abs(indices[pair]))
    shapley_values = [float(indices[word]) for word in make_singletons(scorer.word_count)]
    return Attribution(shapley_values, [Group(strongest_pair, -math.inf)], reasons=(), scale="log-odds")


def specify_shapley_estimator(name: str, metrics: Sequence[Metric], **options: Any) -> MethodSpec:
    """Return one of shapiq's estimators of Shapley values, with HE-fast's default budget."""

    def explain(scorer: Scorer, rng: np.random.Generator) -> Attribution:
        indices = _approximate_with_shapiq(name, scorer, rng, DEFAULT_CALLS_PER_WORD, **options)
        shapley_values = [float(indices[word]) for word in make_singletons(scorer.word_count)]
        return Attribution(shapley_values, reasons=(), scale="log-odds")

    method = registry.MethodSpec(name.lower(), explain, compute_budget)
    return MethodSpec(name.lower(), name, method, metrics, store_explanations=False)


PROXYSHAP = registry.MethodSpec("proxyshap", _explain_with_proxyshap, compute_budget)


def specify_proxyshap(metrics: Sequence[str | Metric]) -> MethodSpec:
    return MethodSpec("proxyshap", "ProxySHAP", PROXYSHAP, metrics, store_explanations=False)


def specify_plain(names: Sequence[str], metrics: Sequence[str | Metric], **options: Any) -> list[MethodSpec]:
    return [replace(specify_method(name, metrics, **options), store_explanations=False) for name in names]


def use_bfloat16(methods: Sequence[MethodSpec]) -> list[MethodSpec]:
    return [replace(spec, search_in_bfloat16=True) for spec in methods]
