import copy
import shutil
import warnings
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

import hexp
from hexp.experiments import load_data
from hexp.methods import METHODS
from hexp.models.classifier import UnseenWords
from hexp.models.networks import NETWORKS
from hexp.training import api
from hexp.training.loss import compute_embedding_loss
from tests.models.helpers import save_pretrained

ALL_NETWORKS = [*NETWORKS, "encoder"]


def get_example_text(network):
    return hexp.Pair("a good film", "it was bad") if network == "decomposable-attention" else "the plot was not bad"


def save_checkpoint(directory, module, tokenizer):
    module.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.mark.parametrize("network", NETWORKS)
def test_train_learns_the_generated_corpus(networks, network):
    data = load_data("demo-pairs" if network == "decomposable-attention" else "demo-reviews", "test")
    model = networks[network]
    assert np.mean(np.take(model.labels, model.predict(data.texts).argmax(1)) == data.labels) > 0.7
    assert model.history[-1]["embedding_loss"] < 0.8  # It is about 1 before training.


@pytest.mark.parametrize(("network", "encoder_size"), [("cnn", 787_456), ("attbilstm", 1_050_880 + 2048)])
def test_networks_have_the_published_parameter_counts(network, encoder_size):
    module = NETWORKS[network](vocabulary_size=100, class_count=2, width=256, dropout=0.0)
    assert sum(weight.numel() for weight in module.parameters()) == 100 * 256 + 2 * 257 + encoder_size


@pytest.mark.parametrize("network", ALL_NETWORKS)
def test_compute_embedding_loss_has_no_gradient_for_the_output_layer(train_small, network):
    model = train_small(network, 20, sffa=True, epochs=1)
    batch = model.backend.collate(model.encoding.build_rows(get_example_text(network)))
    compute_embedding_loss(model, batch, torch.tensor([1])).backward()
    assert model.backend.head.weight.grad is None
    assert model.backend.embedding.weight.grad.abs().sum() > 0


def test_train_centres_an_encoders_class_vectors(train_small, reviews):
    model = train_small("encoder", 60, sffa=True, epochs=1)
    scores = [hexp.explain(model, reviews.texts[0], "sffa", target=index, centre=False).word_scores for index in (0, 1)]
    assert np.abs(scores[0]).max() > 0.1
    assert np.add(*scores) == pytest.approx(0, abs=0.02)


def test_train_is_seeded_and_each_sffa_option_changes_the_weights(train_small):
    def hash_weights(**options):
        return train_small(epochs=1, **options).hash_weights()

    plain_hash = hash_weights(sffa=False)
    assert plain_hash == hash_weights(sffa=False) != hash_weights(sffa=False, seed=1)
    variants = ({}, {"sffa_target": "predicted"}, {"warmup_steps": 0}, {"lam": 0.8})
    assert len({plain_hash, *(hash_weights(sffa=True, **variant) for variant in variants)}) == 5
    assert hash_weights(sffa=True, warmup_steps=10_000) != plain_hash  # The warm-up is capped below one epoch.


@pytest.mark.parametrize("network", ALL_NETWORKS)
def test_train_saves_a_model_that_loads_with_identical_outputs(train_small, network, tmp_path):
    model = train_small(network, 40, sffa=True, epochs=1, out=tmp_path / "model")
    loaded_model = hexp.load(tmp_path / "model", device="cpu")
    text = get_example_text(network)
    assert {path.suffix for path in (tmp_path / "model").glob("[!.]*")} == {".json", ".safetensors"}
    assert (loaded_model.predict([text]) == model.predict([text])).all()
    assert loaded_model.history == model.history
    for method in METHODS:
        if (method, network) != ("acd", "decomposable-attention"):
            expected = hexp.explain(model, text, method).word_scores
            assert hexp.explain(loaded_model, text, method).word_scores == pytest.approx(expected, abs=1e-5)


def test_train_expands_the_home_directory_in_out(train_small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    train_small(row_count=20, epochs=1, out="~/model")
    assert (tmp_path / "model" / "hexp.json").exists()
    assert not (tmp_path / "~").exists()


def test_train_rejects_a_finished_model_with_other_settings(train_small, tmp_path):
    train_small(epochs=2, out=tmp_path)
    with pytest.raises(hexp.InputError, match=r"`epochs` was 2 and is now 100.*different `out`"):
        train_small(out=tmp_path)
    with pytest.raises(hexp.InputError, match="`data` was"):
        train_small(row_count=99, epochs=2, out=tmp_path)


def test_train_leaves_unrelated_files_in_out_unchanged(train_small, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_text("unrelated")
    with pytest.raises(hexp.InputError, match="other files"):
        train_small(out=tmp_path)
    with pytest.raises(hexp.InputError, match="Cannot create"):
        train_small(out=path)
    assert path.read_text() == "unrelated"


def test_train_can_be_repeated_after_saving_failed(train_small, tmp_path, monkeypatch):
    def save_partially(model, directory):
        (directory / "model.safetensors").write_text("incomplete")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(api.trained, "save_trained_model", save_partially)
        with pytest.raises(OSError, match="No space"):
            train_small(epochs=1, out=tmp_path)
    assert train_small(epochs=1, out=tmp_path).hash_weights() == hexp.load(tmp_path).hash_weights()


def test_train_warns_with_remedies_when_the_model_is_near_chance(train_small):
    with pytest.warns(api.NearChanceWarning, match=r"near chance.*0\.50.*leave out `epochs`.*new `out`"):
        train_small(epochs=1, learning_rate=1e-9, embedding_rate=1e-9, validation=0.5)


def test_train_warns_with_the_number_of_truncated_texts(tiny, tmp_path):
    save_checkpoint(tmp_path, *tiny("bert", max_position_embeddings=16))
    texts = ["good " * 14, "bad " * 15, "good", "bad " * 40]  # With two special tokens, the first just fits.
    with pytest.warns(UnseenWords, match="2 of 4 texts exceed the 16 tokens"):
        hexp.train(tmp_path, texts, [1, 0, 1, 0], epochs=1, device="cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnseenWords)
        hexp.train(tmp_path, texts, [1, 0, 1, 0], epochs=1, device="cpu", max_words=14)


def test_train_replaces_a_saved_output_layer_of_the_same_size(tiny, tmp_path):
    module, tokenizer = tiny("bert")
    save_checkpoint(tmp_path, module, tokenizer)
    model = hexp.train(tmp_path, ["a", "b"], ["x", "y"], epochs=1, learning_rate=1e-9, seed=1, device="cpu")
    saved_weight = module.classifier.weight - module.classifier.weight.mean(0)
    assert not torch.allclose(model.backend.head.weight, saved_weight, atol=0.01)
    assert torch.allclose(model.backend.embedding.weight, module.get_input_embeddings().weight, atol=1e-6)


@pytest.mark.parametrize("change", ["weights", "config"])
def test_train_reuses_out_only_while_a_local_encoder_is_the_same(tiny, tmp_path, change):
    def train():
        return hexp.train(tmp_path / "encoder", ["good", "bad"] * 4, [1, 0] * 4, epochs=1, out=tmp_path / "out")

    module, tokenizer = tiny()
    save_pretrained(tmp_path / "encoder", module, tokenizer)
    other_module, _ = tiny(hidden_act="relu") if change == "config" else tiny()
    if change == "weights":
        torch.nn.init.zeros_(other_module.get_input_embeddings().weight)
    save_pretrained(tmp_path / "older-encoder", other_module, tokenizer)
    expected_hash = train().hash_weights()

    save_pretrained(tmp_path / "encoder", module, tokenizer)
    assert train().hash_weights() == expected_hash
    shutil.rmtree(tmp_path / "encoder")
    assert train().hash_weights() == expected_hash

    (tmp_path / "older-encoder").rename(tmp_path / "encoder")
    with pytest.raises(hexp.InputError, match="is not the one from which `out`"):
        train()


@pytest.mark.parametrize("layer_count", [1, 3], ids=["unused layer", "missing layer"])
def test_train_rejects_an_encoder_whose_weights_do_not_match_its_config(tiny, tmp_path, layer_count):
    module, tokenizer = tiny("bert")
    save_checkpoint(tmp_path, module.base_model, tokenizer)
    config = copy.deepcopy(module.config)
    config.num_hidden_layers = layer_count
    config.save_pretrained(tmp_path)
    with pytest.raises(hexp.InputError, match=r"encoder\.layer\.[12]"):
        hexp.train(tmp_path, ["a", "b"], ["x", "y"], epochs=1, device="cpu")


def test_train_uses_mixed_precision_where_the_hardware_supports_it(train_small, monkeypatch):
    def train_encoder(has_bfloat16, **options):
        monkeypatch.setattr(api, "supports_bfloat16", lambda device: has_bfloat16)
        return train_small("encoder", 40, epochs=1, **options)

    mixed_model = train_encoder(has_bfloat16=True)
    float32_model = train_encoder(has_bfloat16=False)
    assert mixed_model.hash_weights() != float32_model.hash_weights()
    assert train_encoder(has_bfloat16=True, precision="float32").hash_weights() == float32_model.hash_weights()
    assert mixed_model.history[0]["loss"] == pytest.approx(float32_model.history[0]["loss"], abs=0.05)


@pytest.mark.parametrize(("model_type", "is_narrow"), [("xlm-roberta", False), ("albert", True), ("electra", True)])
def test_train_requires_wide_embeddings_only_for_sffa(train_small, tiny, tmp_path, model_type, is_narrow):
    save_checkpoint(tmp_path, *tiny(model_type, **({"embedding_size": 8} if is_narrow else {})))
    assert train_small(tmp_path, 20, epochs=1).history
    with pytest.raises(hexp.InputError, match="as wide") if is_narrow else nullcontext():
        assert hexp.explain(train_small(tmp_path, 20, epochs=1, sffa=True), "so good", "sffa").groups


def test_train_accepts_pandas_columns_and_keeps_the_global_random_state():
    state = torch.get_rng_state()
    table = pd.DataFrame({"text": ["a", "b", "c"] * 3, "label": [10, 2, 5] * 3}, index=range(9, 0, -1))
    assert hexp.train("cnn", table["text"], table["label"], width=16, device="cpu").labels == ["2", "5", "10"]
    assert (torch.get_rng_state() == state).all()


@pytest.mark.parametrize(("keep", "seen"), [("first", (0, 1)), ("last", (2, 3))])
def test_words_outside_max_words_are_unseen(train_small, keep, seen):
    model = train_small(sffa=True, epochs=1, max_words=np.int64(2), keep=keep)
    for method in ("sffa", "he-loo"):
        with pytest.warns(UnseenWords):
            explanation = hexp.explain(model, "the plot was bad", method)
        assert explanation.seen == explanation.groups[-1].positions == seen


@pytest.mark.parametrize(
    ("texts", "labels", "options", "message"),
    [
        (["a", "b"], [1, 1], {}, "one class"),
        (["a", " "], [0, 1], {}, r"texts\[1\].*empty"),
        ([], [], {}, "no texts"),
        (["a", "b"], [0], {}, "2 texts and 1 labels"),
        (["a", "b"], [0, None], {}, r"labels\[1\]"),
        (["a", "b"], ["x", " X"], {}, "only in case"),
        (["a", "b"], [0, "x"], {}, "mix names"),
        ([("a", "b"), ("c", "d")], [0, 1], {}, "not pairs"),
        (["a", "b"], [0, 1], {"lam": 0}, "`lam` must"),
        (["a", "b"], [0, 1], {"epoch": 1}, "epochs"),
        (["a", "b"], [0, 1], {"lr_warmup": 0.1}, "`lr_warmup`.*Pass `epochs`"),
        (["a", "b"] * 9, [0, 1] * 9, {"learning_rate": 1e30, "epochs": 3, "width": 4}, "diverged"),
    ],
)
def test_train_rejects_invalid_input(texts, labels, options, message):
    with pytest.raises(hexp.InputError, match=message):
        hexp.train("cnn", texts, labels, **options)


def test_select_validation_rows_keeps_the_copies_of_a_text_together():
    texts = [f"text {index}" for index in range(40)] * 3
    is_validation = api.select_validation_rows(texts, np.arange(120) % 2, 0.25, seed=0).reshape(3, 40)
    assert (is_validation == is_validation[0]).all()
    assert is_validation[0].sum() == 10


@pytest.mark.parametrize("labels", [["neg", "pos", "nan", "neg"], [0, 1, 2, -1]])
def test_train_rejects_a_marker_of_a_missing_label(labels):
    with pytest.raises(hexp.InputError, match="marks a missing label"):
        hexp.train("cnn", ["a", "b", "c", "d"], labels)
