import pytest
import torch

import hexp
from tests.toys import create_scorer, load_toy_model, score_by_hash

TEXT = "the unwatchably dull plot was not good"
PAIR = ("A dog sleeps", "No animal rests")


@pytest.mark.parametrize("kind", ["bert", "roberta", "longformer", "cnn", "attbilstm", "decomposable-attention"])
def test_integrated_gradients_sum_to_the_change_in_output(kind, networks, tiny_model):
    # Longformer pads its input to a multiple of the attention window.
    config = {"attention_window": 8} if kind == "longformer" else {}
    model = networks.get(kind) or tiny_model(kind, **config)
    text = PAIR if kind in ("bert", "decomposable-attention") else TEXT
    explanation = hexp.explain(model, text, "integrated-gradients", steps=400)
    encoded = create_scorer(model, text).encoded
    baseline = encoded.row.copy()
    baseline[0, encoded.get_token_coverage().any(axis=0)] = model.encoding.pad_id
    change = explanation.probability - model.run([baseline])[0, model.labels.index(explanation.target)]
    assert abs(change) > 0.005
    # A ReLU makes the gradient discontinuous, so the quadrature is less accurate.
    assert sum(explanation.word_scores) == pytest.approx(change, abs=0.02 if kind in networks else 1e-3)


def test_integrated_gradients_work_when_fp32_precision_is_set(networks):
    expected = hexp.explain(networks["attbilstm"], TEXT, "integrated-gradients", steps=4)
    previous_precision = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        assert hexp.explain(networks["attbilstm"], TEXT, "integrated-gradients", steps=4) == expected
    finally:
        torch.backends.cudnn.conv.fp32_precision = previous_precision


@pytest.mark.parametrize(("kind", "config"), [("xlnet", {"d_head": 8, "d_inner": 8}), ("bart", {"decoder_layers": 1})])
def test_integrated_gradients_reject_a_model_that_reorders_or_repeats_its_lookup(tiny_model, kind, config):
    if kind == "bart":
        config = config | {"decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    with pytest.raises(hexp.InputError, match="exactly once"):
        hexp.explain(tiny_model(kind, **config), TEXT, "integrated-gradients")


def test_integrated_gradients_reject_a_function():
    with pytest.raises(hexp.InputError, match="needs a torch model"):
        hexp.explain(load_toy_model(score_by_hash), TEXT, "integrated-gradients")
