import re
from copy import replace
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax

import hexp
from hexp.experiments.definitions.benchmarks.exact import compute_shapley_index, enumerate_masks
from hexp.experiments.planted import measure_long_text_recovery, recovery
from hexp.methods.he_fast.kernel import ProductKernel
from hexp.methods.he_fast.surrogate import Surrogate
from tests.toys import (
    LABELS,
    assert_full_tree,
    load_game_model,
    load_toy_model,
    make_numbered_text,
    make_random_game,
    score_by_hash,
)


@settings(max_examples=60)
@given(st.integers(1, 16), st.one_of(st.none(), st.integers(2, 60), st.just(10_000)), st.integers(0, 99))
def test_he_fast_returns_consistent_measurements_within_the_budget(word_count, budget, seed):
    probability = make_random_game(word_count, seed)
    model = load_game_model(probability)
    words = set(range(word_count))
    explanation = hexp.explain(model, make_numbered_text(word_count), budget=budget, target="yes")
    assert explanation.method == "he-fast"
    assert explanation.calls == len(model.function.texts) <= (budget or 6 * word_count + 10)
    assert_full_tree(explanation)
    scores = {node.positions: node.score for node in explanation.nodes}
    for node in explanation.nodes:
        assert node.score == pytest.approx(explanation.probability - probability(words - set(node.positions)))
        if node.children:
            child_scores = [scores[child] for child in node.children]
            assert node.interaction == pytest.approx(2 * abs(node.score - sum(child_scores)), abs=1e-12)
    if budget is None or budget >= 2 * word_count:
        assert not explanation.unresolved
    assert all(len(set(explanation.select(k))) == k for k in range(word_count + 1))

    effects = np.array(explanation.word_effects)
    assert effects.sum() == pytest.approx(explanation.value - explanation.baseline)
    reason_words = [word for reason in explanation.reasons for word in reason.positions]
    assert len(reason_words) == len(set(reason_words))
    for reason in explanation.reasons:
        assert reason.effect == pytest.approx(effects[list(reason.positions)].sum())

    def assert_measured(counterfactual, kept):
        output = probability(kept)
        assert counterfactual.predicted == LABELS[int(output > 0.5)]
        assert counterfactual.probability == pytest.approx(max(output, 1 - output))

    if flip := explanation.flip:
        assert_measured(flip, words - set(flip.positions))
        assert flip.predicted != explanation.predicted
    if enough := explanation.enough:
        assert_measured(enough, set(enough.positions))
        assert enough.predicted == explanation.predicted


@pytest.mark.parametrize("probability", [lambda text: 0.5, lambda text: 1.0 if "a" in text else 0.25, score_by_hash])
def test_he_fast_handles_constant_and_saturated_models_on_repeated_words(probability):
    explanation = hexp.explain(load_toy_model(probability), "a " * 30)
    assert_full_tree(explanation)
    assert explanation.calls <= 32  # There are 31 distinct texts, and one is repeated.


def test_he_fast_recovers_planted_interactions_beside_stronger_words():
    table = recovery(["he-fast"], trials=2)
    assert len(table) == 12
    assert table["found"].min() == table["reason"].min() == 1


@pytest.mark.parametrize("structure", ["both needed", "either suffices"])
def test_he_fast_finds_two_decisive_words_among_900(structure):
    assert measure_long_text_recovery(structure, trials=3) == 1


def test_he_fast_recovers_three_interactions_in_one_text():
    def compute_probability(kept):
        active_count = sum([{3, 31} <= kept, bool({8, 22} & kept), {1, 17, 38} <= kept])
        return expit(0.8 * active_count + 2 * len({5, 12, 27} & kept) - 4)

    groups = {
        group.positions for group in hexp.explain(load_game_model(compute_probability), make_numbered_text(40)).groups
    }
    assert {(3, 31), (8, 22), (1, 17, 38)} <= groups


def test_he_fast_aopc_increases_with_the_budget():
    def compute_mean_aopc(budget):
        values = []
        for seed in range(20):
            model = load_game_model(make_random_game(14, seed))
            explanation = hexp.explain(model, make_numbered_text(14), budget=budget)
            values.append(hexp.evaluate(model, explanation, "aopc_del_10_20_30")["aopc_del_10_20_30"].item())
        return np.mean(values)

    assert compute_mean_aopc(28) < compute_mean_aopc(94)


def test_he_fast_resolves_only_the_important_words_on_a_low_budget():
    model = load_game_model(lambda kept: 0.1 + 0.5 * (200 in kept) + 0.3 * (37 in kept))
    explanation = hexp.explain(model, make_numbered_text(300), budget=140)
    assert explanation.calls <= 140
    assert (explanation.word_scores[200], explanation.word_scores[37]) == pytest.approx((0.5, 0.3))
    assert set(explanation.select(2)) == {37, 200}
    assert len(explanation.unresolved) > 200
    assert np.isnan(np.take(explanation.word_scores, explanation.unresolved)).all()
    assert len(explanation.seen) == 300
    assert_full_tree(explanation)


def test_he_fast_tree_of_a_long_text_is_shallow():
    explanation = hexp.explain(load_toy_model(score_by_hash), make_numbered_text(600), budget=1200)
    assert_full_tree(explanation)
    assert explanation.calls <= 1200
    assert sum(len(group.positions) for group in explanation.groups) < 600 * 50


@pytest.mark.parametrize(("word_count", "tolerance"), [(4, 1e-5), (7, 0.15)])
def test_he_fast_effects_approximate_exact_shapley_values(word_count, tolerance):
    weights = np.random.default_rng(word_count).normal(size=(word_count, 2))

    def compute_log_odds(kept):
        saturating, linear = weights[sorted(kept)].sum(axis=0)
        return 3 * np.tanh(saturating / 2) + linear

    expected = np.zeros(word_count)
    orders = list(permutations(range(word_count)))
    for order in orders:
        expected[list(order)] += np.diff([compute_log_odds(order[:k]) for k in range(word_count + 1)]) / len(orders)
    explanation = hexp.explain(
        load_game_model(lambda kept: expit(compute_log_odds(kept))), make_numbered_text(word_count), target="yes"
    )
    assert explanation.scale == "log-odds"
    assert (explanation.baseline, explanation.value) == pytest.approx((0, compute_log_odds(range(word_count))))
    assert explanation.word_effects == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("rule", "synergy", "flip_size", "enough_size", "description"),
    [(all, 4, 1, 2, "acting together"), (any, -4, 2, 1, "either would do")],
)
def test_he_fast_reports_a_pairs_synergy_and_counterfactuals(rule, synergy, flip_size, enough_size, description):
    model = load_game_model(lambda kept: expit(4 * rule(word in kept for word in (2, 9)) + 0.5 * (5 in kept) - 2))
    explanation = hexp.explain(model, make_numbered_text(12))
    assert [(reason.positions, reason.effect, reason.synergy) for reason in explanation.reasons] == [
        ((2, 9), pytest.approx(4, abs=0.02), pytest.approx(synergy, abs=0.05)),
        ((5,), pytest.approx(0.5, abs=0.02), 0),
    ]
    assert (len(explanation.flip.positions), len(explanation.enough.positions)) == (flip_size, enough_size)
    assert explanation.fidelity > 0.99
    assert re.search(rf"“w2 … w9” \(\+4\.0( ± 0\.0\d)?, {description}\)", explanation.summary())


def test_he_fast_groups_three_redundant_words():
    model = load_game_model(lambda kept: expit(2 - 4 * 0.5 ** len(kept & {2, 5, 9})))
    assert re.search(
        r"“w2 … w5 … w9” \(\+3\.5[^,]*, partly redundant\)", hexp.explain(model, make_numbered_text(12)).summary()
    )


def test_he_fast_finds_a_negation_on_a_pretrained_model(distilbert):
    explanation = hexp.explain(distilbert, "The plot is not, by any stretch, bad.")
    assert "“not, … bad.”" in explanation.summary()
    assert explanation.value == pytest.approx(logit(explanation.probability))


def test_he_fast_contrasts_the_target_with_versus():
    def predict_topics(texts):
        counts = np.array([[text.count("bill"), text.count("back")] for text in texts])
        return softmax(counts @ [[3, 2, 0], [0, 0.5, 0]], axis=1)

    model = hexp.load(predict_topics, labels=["billing", "refund", "other"])
    for versus in ("refund", "runner-up"):
        explanation = hexp.explain(model, "send my bill back", versus=versus)
        assert explanation.versus == "refund"
        assert explanation.word_effects == pytest.approx([0, 0, 1, -0.5], abs=1e-3)
    with pytest.raises(hexp.InputError, match="is the class that is explained"):
        hexp.explain(model, "my bill", versus="billing")


@pytest.mark.parametrize(
    ("model", "caveat"),
    [
        (load_toy_model(lambda text: 0.8), "ignores these words. The empty text already gives yes"),
        (load_toy_model(score_by_hash), "The fit is poor"),
        (load_game_model(lambda kept: expit(0.2 * len(kept) - 1)), "spread thinly"),
    ],
)
def test_summary_names_no_reason_if_he_fast_finds_none(model, caveat):
    summary = hexp.explain(model, make_numbered_text(30)).summary()
    assert caveat in summary
    assert "For " not in summary


def test_summary_names_the_reasons_if_a_small_removal_flips_evenly_spread_effects():
    model = load_game_model(lambda kept: expit(0.2 * len(kept) - 5.5))
    summary = hexp.explain(model, make_numbered_text(30)).summary()
    assert "For yes" in summary and "changes the prediction to no" in summary


def test_summary_says_which_occurrence_of_a_repeated_word_matters():
    model = load_toy_model(lambda text: 0.9 if text.endswith("bad") else 0.2)
    assert "Removing the 2nd “bad” changes" in hexp.explain(model, "bad acting is bad").summary()


def test_summary_calls_words_with_a_small_overlap_partly_redundant():
    model = load_game_model(lambda kept: expit(3 * len(kept & {1, 4}) - ({1, 4} <= kept) - 1))
    assert "partly redundant" in hexp.explain(model, make_numbered_text(8)).summary()


def test_summary_omits_effects_that_are_within_their_standard_error():
    explanation = hexp.explain(load_game_model(lambda kept: expit(len(kept) - 1)), make_numbered_text(2))
    uncertain = hexp.Reason((0,), 1.0, standard_error=0.9)
    summary = replace(explanation, reasons=(uncertain, hexp.Reason((1,), 1.0, standard_error=0.1))).summary()
    assert "log-odds: “w1” (+1.00 ± 0.10)." in summary
    assert "no cause is named" in replace(explanation, reasons=(uncertain,)).summary()


def test_he_fast_uses_log_odds_even_for_an_additive_probability():
    model = load_game_model(lambda kept: 0.05 + 0.5 * (1 in kept) + 0.3 * (4 in kept) + 0.1 * (6 in kept))
    explanation = hexp.explain(model, make_numbered_text(9))
    assert explanation.scale == "log-odds"
    assert explanation.value - explanation.baseline == pytest.approx(2 * logit(0.95))


def test_surrogate_indices_equal_those_of_its_posterior_mean_by_brute_force():
    rng = np.random.default_rng(0)
    masks = enumerate_masks(7)
    surrogate = Surrogate(rng.random(7), np.zeros(7, dtype=bool))
    surrogate.fit(masks[rng.permutation(len(masks))[:40]], rng.normal(size=40))
    means, _ = surrogate.predict(masks)
    assert surrogate.effects == pytest.approx([compute_shapley_index(means, (word,)) for word in range(7)])
    for pair in combinations(range(7), 2):
        assert surrogate.interactions[pair] == pytest.approx(compute_shapley_index(means, pair))


def test_product_kernel_covariances_equal_those_by_brute_force():
    masks = enumerate_masks(5).astype(float)
    roots = np.random.default_rng(0).uniform(0.2, 1, size=(5, 2, 2))
    factors = roots @ roots.transpose(0, 2, 1)
    states = masks.astype(int)
    expected = factors[np.arange(5), states[:, None], states].prod(axis=2)
    kernel = ProductKernel(factors)
    assert kernel.compute_covariance(masks, masks) == pytest.approx(expected)
    assert kernel.compute_variances(masks) == pytest.approx(expected.diagonal())
    weights = np.array([[compute_shapley_index(row, (word,)) for row in np.eye(len(masks))] for word in range(5)])
    assert kernel.compute_effect_covariance() == pytest.approx(weights @ expected @ weights.T)


@pytest.mark.parametrize("seed", range(5))
def test_he_fast_groups_only_pairs_with_a_synergy_in_the_text_and_alone(seed):
    def compute_log_odds(kept):
        irregularity = score_by_hash(str(sorted(kept)))
        return 6 * ({2, 9} <= kept) + 6 * ({4, 5} <= kept and 2 < len(kept) < 10) + 3 * irregularity - 5

    model = load_game_model(lambda kept: expit(compute_log_odds(kept)))
    explanation = hexp.explain(model, make_numbered_text(14), seed=seed)
    assert [reason.positions for reason in explanation.reasons if reason.synergy] == [(2, 9)]


def test_he_fast_standard_errors_cover_the_exact_effects():
    errors = []
    for seed in range(12):
        weights = np.random.default_rng(seed).normal(size=(9, 3))

        def compute_log_odds(kept, weights=weights):
            return 3 * np.tanh(weights[sorted(kept)].sum(axis=0)).sum()

        values = np.array([compute_log_odds(np.flatnonzero(mask)) for mask in enumerate_masks(9)])
        model = load_game_model(lambda kept, function=compute_log_odds: expit(function(kept)))
        for reason in hexp.explain(model, make_numbered_text(9), target="yes").reasons:
            expected = sum(compute_shapley_index(values, (word,)) for word in reason.positions)
            errors.append(abs(reason.effect - expected) / reason.standard_error)
    assert np.mean(np.array(errors) < 2) > 0.8 and np.median(errors) > 0.3


def test_he_fast_depends_on_its_seed_and_on_nothing_else():
    model = load_game_model(make_random_game(12, 0))
    first, repeated, other = (hexp.explain(model, make_numbered_text(12), seed=seed) for seed in (0, 0, 1))
    assert first == repeated
    assert first.word_effects != other.word_effects


def test_he_fast_gives_no_effect_to_words_that_the_model_ignores():
    probability = make_random_game(6, 0)
    explanation = hexp.explain(
        load_game_model(lambda kept: probability({word for word in kept if word < 6})), make_numbered_text(14)
    )
    assert explanation.word_effects[6:] == (0,) * 8


def test_he_fast_keeps_large_opposite_effects_apart():
    model = load_game_model(lambda kept: expit(6 * (1 in kept) - 5 * (4 in kept) + 3 * ({1, 4} <= kept)))
    assert [reason.positions for reason in hexp.explain(model, make_numbered_text(8)).reasons] == [(1,), (4,)]


def test_summary_lists_the_effects_that_cancel_in_a_negation():
    model = load_game_model(lambda kept: expit(0.5 - 4 * (4 in kept) + 4 * ({1, 4} <= kept)))
    summary = hexp.explain(model, make_numbered_text(5)).summary()
    assert "“w1 … w4” (0.00, acting together, the sum of +2.00 and -2.00)" in summary


def test_he_fast_explains_a_long_text_by_clauses_and_words_in_300_calls():
    sentences = [f"s{index} is one clause here, and this one is another." for index in range(80)]
    sentences[57] = "The food was truly awful and we left at once."
    model = load_toy_model(lambda text: expit(2 - 6 * ("awful" in text) + 0.01 * text.count("here")))
    explanation = hexp.explain(model, " ".join(sentences))
    assert explanation.calls == len(model.function.texts) <= 300
    assert (
        explanation.phrase(explanation.reasons[0].positions)
        == explanation.phrase(explanation.flip.positions)
        == "awful"
    )
    long_spans = [group.positions for group in explanation.groups if not group.resolved and len(group.positions) > 10]
    assert long_spans and all(explanation.words[span[-1]].endswith(".") for span in long_spans)
    assert "of the 800 words were measured only in spans" in explanation.summary()


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("seed", range(3))
def test_he_fast_flips_a_long_text_with_single_words_when_the_evidence_is_spread(seed, target):
    words = make_numbered_text(300).split()
    for index in range(4, 300, 10):
        words[index] = f"excellent{index % 70}"
    # The flip needs 12 of the 30 words that count, which are nine words apart.
    model = load_toy_model(lambda text: expit(0.2 * (text.count("excellent") - 18.5)))
    explanation = hexp.explain(model, " ".join(words), target=target, seed=seed)
    assert explanation.calls == len(model.function.texts) <= 300
    assert 12 <= len(explanation.flip.positions) <= 14
    kept_words = [word for index, word in enumerate(words) if index not in explanation.flip.positions]
    assert model.predict([" ".join(kept_words)])[0, 1] < 0.5


def test_he_fast_describes_other_classes_of_a_long_text_after_the_word_search():
    def predict_topics(texts):
        counts = np.array([[text.count(digit) for digit in "123"] for text in texts])
        return softmax(0.05 * counts, axis=1)

    model = hexp.load(predict_topics, labels=["one", "two", "three"])
    explanation = hexp.explain(model, make_numbered_text(200))
    assert len(explanation.other_classes) == 2
    for other in explanation.other_classes:
        assert sum(other.word_effects) == pytest.approx(other.value - other.baseline, abs=0.01)


def test_he_fast_reports_a_noisy_model_and_no_fidelity_without_held_out_masks():
    rng = np.random.default_rng(0)
    noisy = hexp.explain(load_toy_model(lambda text: rng.random()), make_numbered_text(4))
    assert noisy.fidelity is None
    assert "The model is not deterministic" in noisy.summary()
    assert hexp.explain(load_toy_model(score_by_hash), make_numbered_text(4)).noise == 0


def test_he_fast_flips_toward_the_gold_label():
    def predict_topics(texts):
        is_present = np.array([[word in text.split() for word in ("bill", "fee", "due")] for text in texts])
        return softmax(is_present @ [[3, 0, 0], [1, 0, 1.5], [1, 0, 1.5]] + [0, 2, 0], axis=1)

    model = hexp.load(predict_topics, labels=["billing", "refund", "other"])
    assert hexp.explain(model, "bill fee due").flip.predicted == "other"
    explanation = hexp.explain(model, "bill fee due", gold="refund", versus="gold")
    assert (explanation.versus, explanation.flip.predicted, len(explanation.flip.positions)) == ("refund", "refund", 2)
    assert hexp.explain(model, "bill fee due", gold="billing", versus="gold").versus == "other"
    with pytest.raises(hexp.InputError, match="needs exactly one gold label"):
        hexp.explain(model, "bill fee due", versus="gold")


@pytest.mark.parametrize("method", ["he-fast", "he-loo"])
def test_fixed_text_is_never_masked_and_is_not_reported_as_truncated(method):
    model = load_toy_model(lambda pair: 0.2 + 0.2 * len(set(pair[0].split()) & set(pair[1].split())))
    pair = ("city population size", "the population of this city grew")
    run = hexp.explain_many(model, [pair], method, fixed="first")
    explanation = run[0]
    assert (explanation.seen, explanation.truncated) == (tuple(range(3, 9)), ())
    assert set(explanation.select(2)) == {4, 7}
    assert hexp.evaluate(model, run, "aopc_del_30")["aopc_del_30"].item() == pytest.approx(0.4)
    assert "never saw" not in explanation.summary() and "unseen" not in hexp.to_html(explanation)
    model.function.batches.clear()
    hexp.explain(model, pair, method, fixed="first")
    assert {first for first, _ in model.function.texts} == {pair[0]}
    with pytest.raises(hexp.InputError, match="needs a pair"):
        hexp.explain(model, "one text", method, fixed="first")


def test_he_fast_flip_holds_when_the_text_is_retyped_for_a_byte_level_tokenizer(minilm):
    explanation = hexp.explain(minilm, ("A dog sleeps", "No dog sleeps"))
    assert explanation.settings["mask"] == "del"
    assert explanation.flip.positions == (3,)
    assert explanation.flip.probability == pytest.approx(
        minilm.predict([("A dog sleeps", "dog sleeps")]).max(), abs=1e-5
    )


@pytest.mark.parametrize(("word_count", "keyword_count", "tolerance"), [(40, 6, 1), (120, 6, 1), (200, 8, 2)])
def test_he_fast_credits_a_repeated_keyword_and_not_the_ignored_words(word_count, keyword_count, tolerance):
    """No single removal changes anything. By symmetry, the keywords' Shapley values sum to 4, and the others are 0."""
    keywords = set(np.random.default_rng(word_count).choice(word_count, keyword_count, replace=False).tolist())
    model = load_game_model(lambda kept: expit(2 if kept & keywords else -2))
    explanation = hexp.explain(model, make_numbered_text(word_count))
    assert sum(explanation.word_effects[position] for position in keywords) == pytest.approx(4, abs=tolerance)
    assert set(explanation.reasons[0].positions) <= keywords


def test_he_fast_gives_ignored_words_no_effect_on_another_class():
    def predict(texts):
        word_sets = [set(text.split()) for text in texts]
        return [expit([1 + ("w3" in words), 3 * ({"w9", "w30"} <= words) - 2]) for words in word_sets]

    model = hexp.load(predict, labels=["x", "y"], output="multi-label")
    (other,) = hexp.explain(model, make_numbered_text(40), target="x").other_classes
    assert np.flatnonzero(other.word_effects).tolist() == [9, 30]
