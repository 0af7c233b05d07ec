from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from lime.lime_text import LimeTextExplainer
from scipy.stats import chisquare

import hexp
from hexp.methods.attribution import make_singletons
from hexp.methods.lime import Lime, ReleasedLime, compute_kernel_weights
from hexp.methods.registry import RELEASED_HE_LIME
from hexp.methods.ridge import ApproximateRidgeFits, fit_ridge
from tests.toys import (
    create_scorer,
    load_game_model,
    load_toy_model,
    make_numbered_text,
    make_random_game,
    score_by_hash,
)

PARTITION = [(0, 4), (1,), (2,), (3,), (5,)]


def create_library_explainer():
    return LimeTextExplainer(
        bow=False, split_expression=str.split, mask_string="", feature_selection="none", random_state=0
    )


def fit_with_library(features, targets, kept_fractions):
    _, coefficients, *_ = create_library_explainer().base.explain_instance_with_data(
        features.astype(float),
        targets[:, None],
        distances=100 * (1 - np.sqrt(kept_fractions)),
        label=0,
        num_features=features.shape[1],
        feature_selection="none",
    )
    return np.array([coefficient for _, coefficient in sorted(coefficients)])


def test_fit_ridge_equals_the_library_on_the_librarys_samples():
    model = load_game_model(make_random_game(9, 1))
    expected = create_library_explainer().explain_instance(
        make_numbered_text(9), model.predict, num_samples=500, num_features=9
    )
    texts = model.function.texts
    masks = np.array([[f"w{index}" in text.split() for index in range(9)] for text in texts])
    coefficients = fit_ridge(masks, model.predict(texts)[:, 1], compute_kernel_weights(masks.mean(axis=1)))
    assert coefficients == pytest.approx([value for _, value in sorted(expected.local_exp[1])], abs=1e-9)


def test_fit_ridge_equals_the_library_with_more_features_than_samples():
    rng = np.random.default_rng(0)
    masks = rng.random((12, 30)) < 0.7
    targets = rng.random(12)
    coefficients = fit_ridge(masks, targets, compute_kernel_weights(masks.mean(axis=1)))
    assert coefficients == pytest.approx(fit_with_library(masks, targets, masks.mean(axis=1)), abs=1e-9)


def test_approximate_ridge_fits_converge_within_their_bounds():
    rng = np.random.default_rng(0)
    masks = rng.random((200, 20)) < 0.5
    targets = rng.random(200)
    weights = rng.random(200) * ~masks.T
    expected = np.array([fit_ridge(masks, targets, row) for row in weights])
    fits = ApproximateRidgeFits(masks, targets, weights)
    for _ in range(60):
        fits.improve_fits(np.flatnonzero(rng.random(20) < 0.5))
        assert (np.abs(fits.coefficients - expected) <= fits.error_bounds[:, None] + 1e-14).all()
    assert fits.error_bounds.max() < 1e-9


@pytest.mark.parametrize("merge", ["proposed", "adjacent"])
@pytest.mark.parametrize("probability", [score_by_hash, lambda text: 0.5, lambda text: 0.2 + 0.6 * ("w3 w4" in text)])
def test_he_lime_screening_changes_no_merge(monkeypatch, probability, merge):
    model = load_toy_model(probability)
    expected = hexp.explain(model, make_numbered_text(16), "he-lime", samples=150, merge=merge)
    monkeypatch.setattr("hexp.methods.lime._MIN_GROUPS_FOR_SCREENING", 0)
    assert hexp.explain(model, make_numbered_text(16), "he-lime", samples=150, merge=merge) == expected


def test_lime_layer_and_its_refits_equal_the_library():
    scorer = create_scorer(load_game_model(make_random_game(6, 2)), make_numbered_text(6))
    attributor = Lime(scorer, np.random.default_rng(0), 300, resample=False)
    attributor.fit(make_singletons(6))
    scores = attributor.fit(PARTITION)
    assert (attributor.word_masks[:, 0] == attributor.word_masks[:, 4]).all()
    masks = attributor.group_masks
    data = (masks, scorer.score_kept(attributor.word_masks), attributor.word_masks.mean(axis=1))
    assert scores == pytest.approx(fit_with_library(*data), abs=1e-9)
    expected = [
        fit_with_library(*(array[~masks[:, marginalized]] for array in data))[group]
        for group, marginalized in ((0, 3), (3, 0))
    ]
    assert attributor.compute_marginalized_scores(np.array([[0, 3]]))[0] == pytest.approx(expected, abs=1e-9)


def test_released_lime_sums_the_librarys_word_coefficients():
    scorer = create_scorer(load_game_model(make_random_game(6, 2)), make_numbered_text(6))
    attributor = ReleasedLime(scorer, np.random.default_rng(0), 300, resample=True)
    scores = attributor.fit(PARTITION)
    masks = attributor.word_masks
    outputs = scorer.score_kept(masks)

    def score_group(group, marginalized=()):
        rows = np.concatenate([np.flatnonzero(~masks[:, word]) for word in marginalized] or [np.arange(300)])
        return fit_with_library(masks[rows], outputs[rows], masks[rows].mean(axis=1))[list(group)].sum()

    assert scores == pytest.approx([score_group(group) for group in PARTITION], abs=1e-9)
    expected = [
        abs(score_group(first, second) - score_group(first) + score_group(second, first) - score_group(second))
        for first, second in combinations(PARTITION, 2)
    ]
    pairs = np.array(list(combinations(range(5), 2)))
    assert attributor.compute_interactions(scores, pairs) == pytest.approx(expected, abs=1e-9)
    assert masks[1:].all(axis=1).any()
    assert len(hexp.explain(scorer.model, make_numbered_text(6), RELEASED_HE_LIME, samples=50).levels) == 6


def test_reused_samples_keep_limes_distribution():
    attributor = Lime(
        create_scorer(load_toy_model(score_by_hash), make_numbered_text(6)),
        np.random.default_rng(0),
        20_000,
        resample=False,
    )
    for partition in (make_singletons(6), PARTITION, [(0, 4), (1, 3), (2,), (5,)]):
        attributor.fit(partition)
    dropped_counts = Counter((~attributor.group_masks[1:]).sum(axis=1))
    assert attributor.group_masks[0].all()
    assert sorted(dropped_counts) == [1, 2, 3, 4]
    assert chisquare(list(dropped_counts.values())).pvalue > 0.01


def test_he_lime_takes_under_9000_calls_unless_it_resamples():
    explanation = hexp.explain(load_toy_model(score_by_hash), make_numbered_text(20), "he-lime")
    assert (len(explanation.levels), len(explanation.groups), explanation.settings["samples"]) == (10, 9, 2000)
    assert (
        explanation.calls
        <= 9000
        < hexp.explain(load_toy_model(score_by_hash), make_numbered_text(20), "he-lime", resample=True).calls
    )


@pytest.mark.parametrize("method", ["lime", "he-lime"])
def test_lime_takes_at_most_four_calls_for_two_words(method):
    model = load_toy_model(score_by_hash)
    assert hexp.explain(model, "so bad", method).calls == len(model.function.texts) <= 4


def test_select_skips_a_level_that_cannot_fill_k():
    model = load_toy_model(lambda text: 0.9 if len(text.split()) == 3 else 0.1)
    explanation = hexp.explain(model, "not half bad", "he-lime")
    assert [len(explanation.select(k)) for k in range(4)] == [0, 1, 2, 3]
