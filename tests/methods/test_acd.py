from math import atanh, tanh

import numpy as np
import pytest
import torch

import hexp
from hexp.methods.acd import build_acd_tree
from hexp.methods.decomposition import decompose_logits
from tests.toys import assert_full_tree, create_scorer, load_toy_model, score_by_hash

TEXT = "the unwatchably dull plot was not good"


@pytest.fixture(params=["bert", "roberta", "cnn", "attbilstm", "distilbert"])
def decomposable_model(request, networks, tiny_model, distilbert):
    return {**networks, "distilbert": distilbert}.get(request.param) or tiny_model(request.param)


def create_scalar_network(name, embeddings):
    """Return a network whose first channel has these embeddings, and gives the logits (x, -x). All else is 0."""
    model = hexp.train(name, ["a b c", "c b a"] * 4, [0, 1] * 4, width=2, epochs=1, device="cpu")
    model.module.requires_grad_(False)
    for parameter in model.module.parameters():
        parameter.zero_()
    model.module.head.weight[:, 0] = torch.tensor([1.0, -1.0])
    model.module.embed = lambda batch: torch.tensor([[[value, 0] for value in embeddings]] * len(batch.ids))
    return model


def test_acd_matches_hand_worked_values_on_a_cnn():
    model = create_scalar_network("cnn", [1.0, -1.0, 2.0])
    convolution = model.module.convolutions[0]
    convolution.weight[0, 0] = torch.tensor([1.0, 2.0])
    convolution.bias[0] = 1
    model.module.dense.weight[0, 0] = 1
    # The windows give 0, 4 and 3, so max pooling selects "b c". There b contributes -1 and c contributes 4, and they
    # get 1/5 and 4/5 of the bias. After the ReLU that is 0 and 4.8, and a margin is twice the feature.
    explanation = hexp.explain(model, "a b c", "acd", target=0)
    assert explanation.word_scores == pytest.approx([0, 0, 9.6])
    assert [group.positions for group in explanation.groups] == [(1, 2), (0, 1, 2)]
    assert [group.score for group in explanation.groups] == pytest.approx([8, 8])


def test_acd_matches_hand_worked_values_on_a_bilstm():
    model = create_scalar_network("attbilstm", [atanh(0.8), atanh(-0.4)])
    model.module.onward.weight_ih_l0[4, 0] = 1  # The rows of the candidate follow those of two gates.
    # Every gate is 1/2, and the candidates are 0.8 and -0.4. So the cell is 0.4, then 0.2 from a and -0.2 from b.
    # A hidden state is half of tanh(cell), and the attention is uniform.
    pooled_a = (tanh(0.4) + tanh(0.2)) / 4
    pooled_b = -tanh(0.2) / 4
    total = tanh(pooled_a + pooled_b)
    explanation = hexp.explain(model, "a b", "acd", target=0)
    expected = [tanh(pooled_a) + total - tanh(pooled_b), tanh(pooled_b) + total - tanh(pooled_a)]
    assert explanation.word_scores == pytest.approx(expected, abs=1e-6)
    assert explanation.groups[0].score == pytest.approx(2 * total, abs=1e-6)


def test_decompose_logits_matches_a_closed_form_on_a_transformer(tiny):
    module, tokenizer = tiny("bert")
    module.eval().requires_grad_(False)
    del module.bert.encoder.layer[1:]
    module.config.num_hidden_layers = 1
    layer = module.bert.encoder.layer[0]
    # The attention becomes uniform, and the feed-forward block becomes 0.
    for parameter in (*layer.attention.self.query.parameters(), *layer.output.dense.parameters()):
        parameter.zero_()
    total = module.bert.embeddings(tokenizer("a good film", return_tensors="pt").input_ids)[0]
    relevant = layer.attention.output.dense.weight @ layer.attention.self.value.weight @ total[2] / len(total)
    total = total[0] + layer.attention.output.dense(layer.attention.self.value(total.mean(0)))
    for norm in (layer.attention.output.LayerNorm, layer.output.LayerNorm):
        relevant = norm.weight * (relevant - relevant.mean()) / total.std(correction=0)
        total = norm(total)
    pooler = module.bert.pooler.dense
    expected = module.classifier.weight @ (pooler(total).tanh() - pooler(total - relevant).tanh())
    scorer = create_scorer(hexp.load(module, tokenizer=tokenizer, device="cpu"), "a good film")
    assert decompose_logits(scorer, [(1,)])[0, 0] == pytest.approx(expected.numpy(), abs=1e-5)


def test_decompose_logits_sums_to_the_models_logits(decomposable_model):
    scorer = create_scorer(decomposable_model, TEXT)
    relevant, irrelevant = decompose_logits(scorer, [(), (1,), (2, 5, 6), tuple(range(7))])
    backend = decomposable_model.backend
    with backend.evaluation_mode(), torch.no_grad():
        logits = backend.compute_logits(backend.collate([scorer.encoded.row])).cpu().numpy()
    assert np.abs(relevant + irrelevant - logits).max() < 1e-4
    assert np.abs(relevant[1] - relevant[2]).max() > 1e-3
    if "cnn" not in decomposable_model.name:  # The CNN's rule gives an empty group half of a bias.
        assert np.abs(relevant[0]).max() < 1e-6


def test_decompose_logits_sums_to_the_logits_of_a_pair(minilm):
    pair = ("A dog sleeps", "No animal rests")
    logits = minilm.module(**minilm.tokenizer(*pair, return_tensors="pt")).logits.detach().numpy()
    assert np.abs(decompose_logits(create_scorer(minilm, pair), [(1, 3)]).sum(axis=0) - logits).max() < 1e-4


def test_acd_builds_a_full_tree_of_adjacent_spans(decomposable_model):
    explanation = hexp.explain(decomposable_model, "the film was superb", "acd")
    assert_full_tree(explanation)
    assert all(group.adjacent for group in explanation.groups)


def test_build_acd_tree_matches_hand_worked_values():
    # The rounds select the words {0, 3}, then {2, 4} (the best two of four), then 1, then 5.
    weights = np.array([6.0, 2, -4, 5, 3, 1])
    attribution = build_acd_tree(6, lambda groups: np.array([weights[list(group)].sum() for group in groups]), 70)
    assert [(group.children, group.score) for group in attribution.groups] == [
        (((2,), (3,), (4,)), 4),
        (((0,), (1,), (2, 3, 4)), 12),
        (((0, 1, 2, 3, 4), (5,)), 13),
    ]


def test_acd_rejects_a_function():
    with pytest.raises(hexp.InputError, match="acd needs the layers"):
        hexp.explain(load_toy_model(score_by_hash), TEXT, "acd")
