import copy

import numpy as np
import pytest

import hexp
from hexp.experiments import load_data
from hexp.methods.sffa import compute_word_scores
from tests.toys import assert_full_tree

TEXT = "the cast was good but the plot was not very clever"
PAIR = ("A tired dog sleeps outside", "No animal rests")


def compute_cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def compute_word_vectors(model, text):
    """Equation 1 of Babiker et al."""
    ids = [model.encoding.vocabulary[word.lower()] for word in text.split()]
    embeddings = model.backend.embedding.weight.detach().double().numpy()[ids]
    positions, dimensions = np.indices(embeddings.shape)
    angles = positions / 10000 ** (dimensions // 2 * 2 / embeddings.shape[1])
    return (np.where(dimensions % 2, np.cos(angles), np.sin(angles)) + embeddings) * embeddings


def get_class_vectors(model, centre=True):
    weights = model.backend.head.weight.detach().double().numpy()
    return dict(zip(model.labels, weights - weights.mean(axis=0) if centre else weights))


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("network", ["cnn", "attbilstm"])
def test_sffa_equals_brute_force(networks, network, centre):
    model = networks[network]
    explanation = hexp.explain(model, TEXT, "sffa", centre=centre)
    vectors = compute_word_vectors(model, TEXT)
    class_vectors = get_class_vectors(model, centre)

    def score_span(start, stop, label=explanation.target):
        return compute_cosine(vectors[start:stop].mean(axis=0), class_vectors[label])

    assert_full_tree(explanation)
    for group in explanation.groups:
        start = group.positions[0]
        stop = group.positions[-1] + 1
        interactions = {cut: abs(score_span(start, cut) - score_span(cut, stop)) for cut in range(start + 1, stop)}
        label_scores = {label: score_span(start, stop, label) for label in model.labels}
        assert group.children[1][0] == min(interactions, key=interactions.get)
        assert group.score == pytest.approx(score_span(start, stop), abs=1e-5)
        assert group.label == max(label_scores, key=label_scores.get)
    assert explanation.word_scores == pytest.approx([score_span(word, word + 1) for word in range(11)], abs=1e-5)
    assert explanation.calls == 1


@pytest.mark.parametrize("centre", [True, False])
def test_sffa_is_invariant_to_a_shift_of_the_head_only_if_centered(networks, centre):
    model = networks["cnn"]
    shifted_model = copy.deepcopy(model)
    shifted_model.backend.head.weight.data += 0.5
    assert shifted_model.predict([TEXT]) == pytest.approx(model.predict([TEXT]), abs=1e-4)
    scores = hexp.explain(model, TEXT, "sffa", centre=centre).word_scores
    shifted_scores = hexp.explain(shifted_model, TEXT, "sffa", centre=centre).word_scores
    assert np.allclose(scores, shifted_scores, atol=1e-5) == centre


def test_sffa_scores_a_pairs_words_against_the_other_text(networks):
    model = networks["decomposable-attention"]
    explanation = hexp.explain(model, PAIR, "sffa")
    class_vector = get_class_vectors(model)[explanation.target]
    first, second = (compute_word_vectors(model, segment) for segment in PAIR)
    vectors = [*(first - second.mean(axis=0)), *(second - first.mean(axis=0))]
    expected = [compute_cosine(vector, class_vector) for vector in vectors]
    assert explanation.word_scores == pytest.approx(expected, abs=1e-5)
    root = explanation.groups[-1]
    assert root.score == pytest.approx(compute_cosine(first.mean(0) + second.mean(0), class_vector), abs=1e-5)
    assert root.children == ((0, 1, 2, 3, 4), (5, 6, 7))


@pytest.mark.parametrize("network", ["cnn", "attbilstm", "decomposable-attention"])
def test_compute_word_scores_is_independent_of_padding(networks, network):
    model = networks[network]
    texts = [TEXT, "bad", "not good at all"]
    if network == "decomposable-attention":
        texts = [PAIR, ("dog", "cat"), ("A cat", PAIR[0])]
    rows = [model.encoding.build_rows(text)[0] for text in texts]
    assert len(list(model.backend.iter_batches(rows))) == 1
    assert model.predict(texts) == pytest.approx(np.vstack([model.predict([text]) for text in texts]), abs=1e-6)
    for text, scores in zip(texts, compute_word_scores(model, texts)):
        assert scores == pytest.approx(hexp.explain(model, text, "sffa").word_scores, abs=1e-5)


def test_sffa_score_depends_on_the_words_position(networks):
    as_first = hexp.explain(networks["cnn"], "good not bad", "sffa", target=0).word_scores[0]
    as_last = hexp.explain(networks["cnn"], "bad not good", "sffa", target=0).word_scores[2]
    assert as_first != pytest.approx(as_last, abs=1e-4)


def test_sffa_beats_random_scores_on_aopc(networks):
    texts = load_data("demo-reviews", "test").sample(60).texts
    table = hexp.compare(networks["cnn"], texts, ["sffa", "random"], ["aopc_pad_20"])
    assert hexp.summarize(table, ["aopc_pad_20"], against="random")["low"].item() > 0


def test_sffa_rejects_a_model_without_its_loss_unless_forced(distilbert):
    plain_model = hexp.train("cnn", ["good", "bad"] * 4, [1, 0] * 4, width=8)
    for model in (plain_model, distilbert):
        with pytest.raises(hexp.InputError, match="sffa=True"):
            hexp.explain(model, "good", "sffa")
    assert -1 <= hexp.explain(plain_model, "good", "sffa", force=True).word_scores[0] <= 1
