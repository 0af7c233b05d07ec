"""Faithfulness against cost, beside the shap, lime and shapiq libraries."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from typing import Any

import numpy as np

from hexp.errors import import_optional_dependency
from hexp.experiments.definitions.benchmarks.common import (
    SIZES,
    Sizes,
    specify_on_budget,
    specify_plain,
    specify_proxyshap,
    vary_budget,
)
from hexp.experiments.definitions.benchmarks.removal import specify_removal_setting
from hexp.experiments.specs import (
    AOPC_METRICS,
    ExperimentSpec,
    MethodSpec,
    SettingSpec,
    derive_variant,
)
from hexp.explanation import Group, Positions
from hexp.methods import registry
from hexp.methods.attribution import Attribution, make_singletons, merge_positions
from hexp.metrics.faithfulness import compute_word_count
from hexp.scoring import Scorer

_OTHER_BUDGETS = (2, 4, 12)
_BEAM_MAX_PERCENT = 20
_ALL_LIME_FEATURES = 10_000


def _explain_with_shap_library(
    scorer: Scorer, rng: np.random.Generator, *, max_evals: int = 500, batch: int = 1
) -> Attribution:
    """Run `shap.Explainer` on a pipeline that returns every score. Its tutorial leaves the pipeline's `batch` at 1."""
    from transformers import pipeline

    model: Any = scorer.model
    classify = pipeline("text-classification", model.module, tokenizer=model.tokenizer, top_k=None, batch_size=batch)
    explainer = import_optional_dependency("shap", "shap").Explainer(classify)
    batch_option = {"batch_size": batch} if batch > 1 else {}
    batch_sizes: list[int] = []
    embedding = model.module.get_input_embeddings()
    with embedding.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output))):
        shap_values = explainer([scorer.document.text], max_evals=max_evals, silent=True, **batch_option).values[0]
    # Its units are the tokenizer's tokens, and a word gets the sum of its tokens' values.
    encoded: Any = scorer.encoded
    return Attribution(encoded.get_token_coverage() @ shap_values[:, scorer.target], passes=sum(batch_sizes) - 1)


def _explain_with_lime_library(scorer: Scorer, rng: np.random.Generator, *, num_samples: int = 5000) -> Attribution:
    """Run `LimeTextExplainer` at its defaults, but report every word. It calls hexp's batched `predict`."""
    lime_text = import_optional_dependency("lime.lime_text", "notebooks")
    explainer = lime_text.LimeTextExplainer(random_state=int(rng.integers(2**31)))
    result = explainer.explain_instance(
        scorer.document.text,
        scorer.model.predict,
        labels=[scorer.target],
        num_features=_ALL_LIME_FEATURES,
        num_samples=num_samples,
    )
    weights = dict(result.as_list(scorer.target))
    scores = [sum(weights.get(token, 0.0) for token in re.findall(r"\w+", word)) for word in scorer.words]
    return Attribution(scores, passes=num_samples - 1)


def _explain_by_beam_search(scorer: Scorer, rng: np.random.Generator, *, width: int = 3) -> Attribution:
    """Search the best set of each size up to 20% of the words, on the mean AOPC of both masks. It is not a tree."""
    words = make_singletons(scorer.word_count)
    beam: list[Positions] = [()]
    best_groups = []
    for size in range(1, compute_word_count(_BEAM_MAX_PERCENT, scorer.word_count) + 1):
        candidates = sorted({merge_positions(group, word) for group in beam for word in words if word[0] not in group})
        probabilities = np.mean([scorer.score_dropped(candidates, mask) for mask in ("pad", "del")], axis=0)
        beam = [candidates[index] for index in np.argsort(probabilities, kind="stable")[:width]]
        # With its size as a set's score, `select(k)` returns the set of size k.
        best_groups.append(Group(beam[0], float(size)))
    return Attribution([float(word == best_groups[0].positions) for word in words], best_groups[1:])


def _estimate_beam_search_calls(word_count: int, width: int) -> int:
    return 2 * width * word_count * compute_word_count(_BEAM_MAX_PERCENT, word_count)


def _specify_library_method(
    name: str, function: Callable[..., Attribution], estimate: Callable[..., int], **options: int
) -> MethodSpec:
    method = registry.MethodSpec(name, function, estimate)
    return MethodSpec(name, name, method, AOPC_METRICS, options, store_explanations=False)


def _specify_timed_setting(experiment: str, preset: str, sizes: Sizes, methods: Sequence[MethodSpec]) -> SettingSpec:
    he_fast = vary_budget(specify_on_budget("he-fast", AOPC_METRICS), _OTHER_BUDGETS)
    text_count = max(2, sizes.scale_count(8))
    setting = specify_removal_setting(experiment, "sst2", preset, sizes, text_count, [*he_fast, *methods])
    return replace(setting, timed=True)


def _build_speed(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    shap_options = {"max_evals": 60} if preset == "quick" else {}
    lime_options = {"num_samples": 300} if preset == "quick" else {}
    shap = _specify_library_method(
        "shap library", _explain_with_shap_library, lambda word_count, max_evals, batch: max_evals, **shap_options
    )
    methods = [
        *specify_plain(["loo", "he-loo", "hedge"], AOPC_METRICS),
        shap,
        derive_variant(shap, "batches", options={**shap_options, "batch": 64}),
        _specify_library_method(
            "lime library", _explain_with_lime_library, lambda word_count, num_samples: num_samples, **lime_options
        ),
        _specify_library_method("beam search", _explain_by_beam_search, _estimate_beam_search_calls),
    ]
    yield _specify_timed_setting("speed", preset, sizes, methods)


def _build_speed_shapiq(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    """HE-fast is timed again, so that both methods' seconds come from one machine."""
    methods = [] if preset == "quick" else vary_budget(specify_proxyshap(AOPC_METRICS), _OTHER_BUDGETS)
    yield _specify_timed_setting("speed-shapiq", preset, sizes, methods)


EXPERIMENTS = [
    ExperimentSpec("speed", "Faithfulness against cost, beside the shap and lime libraries", _build_speed, SIZES),
    ExperimentSpec("speed-shapiq", "Faithfulness against cost, beside shapiq", _build_speed_shapiq, SIZES),
]
