import numpy as np
import pytest
import shap

import hexp
from tests.toys import load_game_model, make_numbered_text, make_random_game, score_worked_example


def test_hedge_matches_hand_worked_values():
    explanation = hexp.explain(load_game_model(score_worked_example), make_numbered_text(5), "hedge")
    assert [group.children for group in explanation.groups] == [
        ((1,), (2,)),
        ((0,), (1, 2)),
        ((0, 1, 2), (3,)),
        ((0, 1, 2, 3), (4,)),
    ]
    assert [group.interaction for group in explanation.groups] == pytest.approx([0.06, 0.215, 0.03, -0.02])
    assert [group.score for group in explanation.groups] == pytest.approx([-0.46, 0.54, 0.80, 0.76])
    assert explanation.word_scores == pytest.approx([-0.20, -0.30, -0.80, -0.26, -0.36])
    assert explanation.strongest().positions == (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("method", "log", "radius", "wrap_and_keep_outside", "expected"),
    [
        ("l-shapley", False, 1, True, [0.53, 0.14, 0.26, 0.11, 0]),
        ("l-shapley", False, 2, True, [0.32, 0.13, 0.06, 0.07, 0]),
        ("l-shapley", True, 1, True, [1.200991, 0.308223, 0.428321, 0.175758, 0.010498]),
        ("l-shapley", True, 2, True, [0.738989, 0.312302, -0.155495, 0.167717, 0.012626]),
        ("l-shapley", False, 1, False, [0.10, 0.11, -0.14, 0.05, 0]),
        ("c-shapley", False, 1, True, [0.273667, 0.047667, 0.120667, 0.064667, 0.006]),
        ("c-shapley", False, 2, True, [0.089667, 0.056857, -0.081619, 0.037857, 0.005143]),
        ("c-shapley", True, 1, True, [0.694195, 0.135973, 0.218807, 0.115791, 0.020155]),
        ("c-shapley", True, 2, True, [0.222726, 0.190982, -0.462113, 0.142471, 0.015472]),
        ("c-shapley", False, 1, False, [0.041667, 0.040667, -0.092667, 0.032667, 0.005]),
    ],
)
def test_local_shapley_values_match_hand_worked_values(method, log, radius, wrap_and_keep_outside, expected):
    options = {"log": log, "radius": radius, "wrap": wrap_and_keep_outside, "keep_outside": wrap_and_keep_outside}
    explanation = hexp.explain(load_game_model(score_worked_example), make_numbered_text(5), method, **options)
    assert explanation.word_scores == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("method", "calls_per_word"), [("l-shapley", 16), ("c-shapley", 12)])
def test_local_shapley_values_take_linear_calls_in_any_chunk_size(monkeypatch, method, calls_per_word):
    model = load_game_model(make_random_game(12, 0))
    expected = hexp.explain(model, make_numbered_text(12), method)
    assert expected.calls == calls_per_word * 12 + 1
    monkeypatch.setattr("hexp.methods.baselines.MAX_MASK_ELEMENTS", 2000)
    assert hexp.explain(model, make_numbered_text(12), method) == expected


@pytest.mark.parametrize("target", [0, 1])
def test_shap_equals_the_library_and_restores_the_global_random_state(tiny_model, target):
    model = tiny_model()
    text = "the unwatchably dull plot was not good"
    masker = shap.maskers.Text(r"\s+", mask_token="[PAD]", collapse_mask_token=False)
    expected = shap.PartitionExplainer(model.predict, masker)([text], silent=True).values[0][:, target]
    np.random.seed(5)  # noqa: NPY002
    assert hexp.explain(model, text, "shap", target=target).word_scores == pytest.approx(expected, abs=1e-5)
    assert np.random.random() == np.random.RandomState(5).random()  # noqa: NPY002
