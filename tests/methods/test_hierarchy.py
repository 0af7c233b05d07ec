from functools import cache, partial
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.methods.loo import compute_pairwise_interactions
from tests.toys import (
    assert_full_tree,
    create_scorer,
    load_game_model,
    load_toy_model,
    make_numbered_text,
    make_random_game,
    score_by_hash,
)


def compute_loo_score(probability, word_count, group, marginalized=()):
    remaining = frozenset(range(word_count)).difference(marginalized)
    return probability(remaining) - probability(remaining.difference(group))


def compute_phi(probability, word_count, pair):
    """Equation 1 of Ju et al., for leave-one-out."""
    score = partial(compute_loo_score, probability, word_count)
    first, second = pair
    return abs(score(first) - score(first, second)) + abs(score(second) - score(second, first))


@given(st.integers(1, 8), st.integers(0, 999), st.sampled_from([1, 3, 64]), st.sampled_from(["proposed", "adjacent"]))
def test_he_loo_equals_brute_force(word_count, seed, batch_size, merge):
    probability = make_random_game(word_count, seed)
    score = partial(compute_loo_score, probability, word_count)
    phi = partial(compute_phi, probability, word_count)
    model = load_game_model(probability, batch_size=batch_size)
    explanation = hexp.explain(model, make_numbered_text(word_count), "he-loo", target="yes", merge=merge)
    partition = [(word,) for word in range(word_count)]
    assert explanation.word_scores == pytest.approx([score(word) for word in partition])
    for group in explanation.groups:
        pairs = [pair for pair in combinations(partition, 2) if merge == "proposed" or pair[0][-1] + 1 == pair[1][0]]
        assert group.children == max(pairs, key=phi)
        assert (group.score, group.interaction) == pytest.approx((score(group.positions), phi(group.children)))
        partition = sorted({*partition, group.positions} - set(group.children))
    assert len(partition) == 1
    assert explanation.calls == len(model.function.texts) <= word_count**2 - word_count + 2


@pytest.mark.parametrize("batch_size", [1, 512])
def test_he_loo_selects_the_best_merge_on_a_pretrained_model(distilbert, batch_size, monkeypatch):
    words = ["not", "an", "unwatchably", "bad", "film"]
    monkeypatch.setattr(distilbert, "batch_size", batch_size)
    explanation = hexp.explain(distilbert, " ".join(words), "he-loo")

    @cache
    def compute_probability(kept):
        text = " ".join(word if index in kept else "[PAD]" for index, word in enumerate(words))
        with torch.no_grad():
            logits = distilbert.module(**distilbert.tokenizer(text, return_tensors="pt")).logits
        return logits.double().softmax(1)[0, distilbert.labels.index(explanation.target)].item()

    phi = partial(compute_phi, compute_probability, len(words))
    for level, group in zip(explanation.levels, explanation.groups):
        max_phi = max(map(phi, combinations(level.groups, 2)))
        assert (phi(group.children), group.interaction) == pytest.approx((max_phi, max_phi), abs=1e-4)
        assert group.score == pytest.approx(compute_loo_score(compute_probability, 5, group.positions), abs=1e-5)
    assert explanation.calls <= 22


@pytest.mark.parametrize(("layers", "calls"), [(1, 7), (2, 22), (3, 26), (None, 32)])
def test_he_loo_estimate_equals_its_call_count(layers, calls):
    assert (
        hexp.explain(
            load_toy_model(score_by_hash), make_numbered_text(6), "he-loo", layers=layers, max_calls=calls
        ).calls
        == calls
    )
    with pytest.raises(hexp.InputError, match=f"about {calls} model calls"):
        hexp.explain(load_toy_model(score_by_hash), make_numbered_text(6), "he-loo", layers=layers, max_calls=calls - 1)


@pytest.mark.parametrize("method", ["he-loo", "he-lime"])
def test_distant_interaction_merges_first_unless_merges_are_adjacent(method):
    model = load_game_model(lambda kept: 0.2 + 0.25 * (4 in kept) + 0.2 * ({1, 8} <= kept) + 0.01 * len(kept))
    assert hexp.explain(model, make_numbered_text(10), method).groups[0].positions == (1, 8)
    assert all(group.adjacent for group in hexp.explain(model, make_numbered_text(10), method, merge="adjacent").groups)


def test_build_hierarchy_gives_a_tie_to_the_first_pair():
    explanation = hexp.explain(load_game_model(lambda kept: 0.1 * len(kept)), make_numbered_text(4), "he-loo")
    assert [group.positions for group in explanation.groups] == [(0, 1), (0, 1, 2), (0, 1, 2, 3)]


def test_random_merges_are_seeded_and_scored():
    probability = make_random_game(7, 0)
    explain = partial(
        hexp.explain, load_game_model(probability), make_numbered_text(7), "he-loo", merge="random", target="yes"
    )
    explanation = explain(seed=0)
    assert explanation == explain(seed=0)
    assert explanation.groups != explain(seed=1).groups
    assert_full_tree(explanation)
    for group in explanation.groups:
        assert group.score == pytest.approx(compute_loo_score(probability, 7, group.positions))
        assert group.interaction == pytest.approx(compute_phi(probability, 7, group.children))


def test_compute_pairwise_interactions_keeps_the_other_words():
    probability = make_random_game(6, 1)
    interactions = compute_pairwise_interactions(
        create_scorer(load_game_model(probability), make_numbered_text(6)), [4, 0, 3]
    )
    assert interactions[0, 2] == interactions[2, 0] == pytest.approx(compute_phi(probability, 6, [(4,), (3,)]))
