"""Hugging Face classifiers and users' torch modules, against their own forward pass."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import ByT5Tokenizer, PhobertTokenizer

import hexp
from hexp.models.classifier import UnseenWords
from hexp.models.devices import select_device
from hexp.scoring import Scorer
from hexp.text import get_segments, split_text
from tests.models.helpers import TEXTS, compute_logits, compute_probabilities, save_pretrained
from tests.toys import LABELS, assert_full_tree, create_scorer


def build_masked_input(scorer, dropped_positions, mask, replacement=None):
    """Return the token ids and the token type ids that the model receives."""
    dropped = np.isin(range(len(scorer.document.words)), dropped_positions)[None]
    return scorer.encoded.build_masked_rows(dropped, mask, replacement)[0][:2].tolist()


class WrapperModule(torch.nn.Module):
    def __init__(self, inner, activation=torch.clone):
        super().__init__()
        self.inner = inner
        self.activation = activation

    def forward(self, input_ids, attention_mask):
        return self.activation(self.inner(input_ids, attention_mask=attention_mask).logits)


@pytest.mark.parametrize(
    "text",
    [
        "ok 🫠 fine",
        "Café was 🔥 TODAY",
        " two  spaces\nand a line ",
        "この映画は面白くない",
        hexp.Pair("A dog sleeps", "No animal rests"),
    ],
)
@pytest.mark.parametrize("fixture_name", ["distilbert", "minilm"])
def test_empty_mask_gives_original_input_and_output(fixture_name, text, request):
    model = request.getfixturevalue(fixture_name)
    scorer = create_scorer(model, text)
    inputs = model.tokenizer(*get_segments(text), return_tensors="pt")
    assert build_masked_input(scorer, [], "pad")[0] == inputs["input_ids"][0].tolist()
    assert scorer.word_count == len(scorer.document.words)
    with torch.no_grad():
        expected = model.module(**inputs).logits[0].log_softmax(0).numpy()
    assert np.log(scorer.original_outputs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("mask", "replacement", "equivalent_text"),
    [("pad", None, "[PAD] dull"), ("del", None, "dull"), ("pad", "watchably", "watchably dull")],
)
def test_mask_covers_every_subword(distilbert, mask, replacement, equivalent_text):
    scorer = create_scorer(distilbert, "unwatchably dull")
    assert scorer.word_count == 2 < len(distilbert.tokenizer.tokenize("unwatchably"))
    assert build_masked_input(scorer, [0], mask, replacement)[0] == distilbert.tokenizer(equivalent_text)["input_ids"]


def test_mask_covers_every_byte_of_emoji(minilm):
    token_ids, _ = build_masked_input(create_scorer(minilm, "ok 🫠 fine"), [1], "del")
    assert token_ids == minilm.tokenizer("ok fine")["input_ids"]


def test_masked_pair_keeps_separators_and_token_types(tiny_model):
    model = tiny_model()
    pair = ("A dog sleeps", "No animal rests")
    for positions, mask, equivalent_pair in (
        ([1, 3], "pad", ("A [PAD] sleeps", "[PAD] animal rests")),
        ([0, 1, 2], "del", ("", "No animal rests")),
    ):
        expected = model.tokenizer(*equivalent_pair)
        actual = build_masked_input(create_scorer(model, pair), positions, mask)
        assert actual == [expected["input_ids"], expected["token_type_ids"]]
    explanation = hexp.explain(model, pair, "he-loo")
    assert explanation.boundary == 3
    assert explanation.crosses_boundary(explanation.groups[-1].positions)


def test_pad_mask_in_roberta_is_attended_and_keeps_positions(tiny):
    module, tokenizer = tiny("roberta")
    ids = tokenizer("one two three", return_tensors="pt")["input_ids"]
    ids[0, 2] = tokenizer.pad_token_id
    logits = module.eval()(ids, attention_mask=torch.ones_like(ids), position_ids=torch.arange(2, 7)[None]).logits
    scorer = create_scorer(hexp.load(module, tokenizer=tokenizer), "one two three", target=0)
    assert scorer.score_dropped([[1]])[0] == pytest.approx(logits.softmax(1)[0, 0].item(), abs=1e-6)


@pytest.mark.parametrize("model_type", ["roberta", "bert", "bart"])
def test_special_tokens_in_text_give_the_modules_own_outputs(tiny, model_type):
    module, tokenizer = tiny(model_type)
    model = hexp.load(module, tokenizer=tokenizer)
    words = ["one", tokenizer.pad_token, "two", tokenizer.sep_token, "three"]
    texts = [" ".join(words), "one two two two two two three", *TEXTS]
    assert model.predict(texts) == pytest.approx(compute_probabilities(module, tokenizer, texts), abs=1e-5)

    scorer = Scorer(model, split_text(texts[0], words=words), target=0, mask="del")
    deletions = [" ".join(words[:index] + words[index + 1 :]) for index in range(1, len(words))]
    expected = compute_probabilities(module, tokenizer, deletions)[:, 0]
    assert scorer.score_dropped([[index] for index in range(1, len(words))]) == pytest.approx(expected, abs=1e-5)


def test_wrapper_around_roberta_keeps_positions(tiny):
    module, tokenizer = tiny("roberta")

    def compute_scores(source):
        return hexp.explain(hexp.load(source, tokenizer=tokenizer, labels=LABELS), TEXTS[1], "loo").word_scores

    for wrapper in (WrapperModule(module), get_peft_model(copy.deepcopy(module), LoraConfig(task_type="SEQ_CLS"))):
        assert compute_scores(wrapper) == pytest.approx(compute_scores(module), abs=1e-5)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "electra"])
def test_pad_hidden_mask_equals_zeros_in_attention_mask(tiny, model_type):
    module, tokenizer = tiny(model_type)
    pair = ("an unwatchably dull film", "it was fine")
    inputs = tokenizer(*pair, return_tensors="pt")
    word_positions = [
        -1 if word_index is None else word_index + 4 * segment_index
        for word_index, segment_index in zip(inputs.word_ids(), inputs.sequence_ids())
    ]
    first_position = 2 if model_type == "roberta" else 0
    groups = [[1], [0, 5], [4, 5, 6], list(range(7)), []]
    expected = []
    for group in groups:
        is_hidden = torch.as_tensor(np.isin(word_positions, group))[None]
        overrides = {
            "input_ids": inputs["input_ids"].masked_fill(is_hidden, tokenizer.pad_token_id),
            "attention_mask": (~is_hidden).long(),
            "position_ids": torch.arange(len(word_positions))[None] + first_position,
        }
        expected.append(module.eval()(**{**inputs, **overrides}).logits.softmax(1)[0, 0].item())
    scorer = create_scorer(hexp.load(module, tokenizer=tokenizer), pair, target=0, mask="pad-hidden")
    assert scorer.score_dropped(groups) == pytest.approx(expected, abs=1e-5)
    for other_mask in ("pad", "del"):
        assert scorer.score_dropped(groups[:1], other_mask) != pytest.approx(expected[:1], abs=1e-4)


def test_pad_hidden_mask_is_rejected_for_decoder(tiny_model):
    with pytest.raises(hexp.InputError, match="not a BERT-like encoder"):
        hexp.explain(tiny_model("gpt2"), "a fine day", mask="pad-hidden")


def test_zero_mask_zeroes_embedding(tiny):
    module, tokenizer = tiny()
    embeddings = module.get_input_embeddings()(tokenizer("one two three", return_tensors="pt")["input_ids"]).detach()
    embeddings[0, 2] = 0
    expected = module.eval()(inputs_embeds=embeddings).logits.softmax(1)[0, 0].item()
    scorer = create_scorer(hexp.load(module, tokenizer=tokenizer), "one two three", target=0, mask="zero")
    assert scorer.score_dropped([[1]])[0] == pytest.approx(expected, abs=1e-6)


def test_encoder_decoder_rejects_methods_that_need_embeddings(tiny):
    module, tokenizer = tiny("bart", decoder_layers=1, decoder_attention_heads=2, encoder_ffn_dim=8, decoder_ffn_dim=8)
    model = hexp.load(module, tokenizer=tokenizer)
    assert model.predict(TEXTS) == pytest.approx(compute_probabilities(module, tokenizer), abs=1e-5)
    for options in ({"mask": "zero"}, {"method": "integrated-gradients"}):
        with pytest.raises(hexp.InputError, match="embeddings"):
            hexp.explain(model, "cold soup", **options)


def test_acd_supports_xlm_roberta(tiny_model):
    assert_full_tree(hexp.explain(tiny_model("xlm-roberta"), TEXTS[1], "acd"))


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "electra", "gpt2"])
def test_predict_is_independent_of_batch(tiny, model_type):
    module, tokenizer = tiny(model_type)
    texts = ["short", "a text that is rather longer", "two words", "also two"]
    expected = compute_probabilities(module, tokenizer, texts)
    assert hexp.load(module, tokenizer=tokenizer).predict(texts) == pytest.approx(expected, abs=1e-5)


def test_words_past_limit_are_unseen(tiny_model):
    model = tiny_model()
    text = "good " * 510 + "bad " * 90
    with pytest.warns(UnseenWords):
        explanation = hexp.explain(model, text, budget=30)
    assert len(explanation.words) == 600
    assert explanation.seen == tuple(range(510))
    assert np.isnan(explanation.word_scores[510:]).all()
    assert max(explanation.select(600)) < 510
    assert build_masked_input(create_scorer(model, text), range(509), "del")[0] == model.tokenizer("good")["input_ids"]


def test_predict_warns_only_about_truncated_texts(tiny_model, recwarn):
    model = tiny_model(max_position_embeddings=6)
    model.predict(["a b c d"])
    assert not [warning for warning in recwarn if warning.category is UnseenWords]
    with pytest.warns(UnseenWords, match="1 of the 2 texts, first at index 1"):
        model.predict(["a b c d", "a b c d e"])


def test_long_pair_loses_words_of_longer_text(tiny_model):
    with pytest.warns(UnseenWords):
        explanation = hexp.explain(tiny_model(max_position_embeddings=9), ("a b c d e f g", "h i"), "he-loo")
    assert explanation.seen == (0, 1, 2, 3, 7, 8)
    assert_full_tree(explanation)


def test_word_without_tokens_is_seen_and_has_no_effect(distilbert, recwarn):
    explanation = hexp.explain(distilbert, "so \u200b good", "loo")
    assert explanation.seen == (0, 1, 2)
    assert explanation.word_scores[1] == 0
    assert not [warning for warning in recwarn if issubclass(warning.category, UserWarning)]


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_windows_overlap_and_only_masked_ones_are_recomputed(tiny, pooling):
    module, tokenizer = tiny(max_position_embeddings=10)
    text = " ".join("abcdefghijklmnopqrstuvwxy")
    windows = ["abcdefgh", "ghijklmn", "mnopqrst", "stuvwxy"]
    pooled = getattr(compute_probabilities(module, tokenizer, map(" ".join, windows)), pooling)(axis=0)
    expected = pooled / pooled.sum()
    model = hexp.load(module, tokenizer=tokenizer, windows=pooling)
    assert model.predict([text, "a"])[0] == pytest.approx(expected, abs=1e-5)
    with model.backend.limit_calls(1000) as limit:
        explanation = hexp.explain(model, text, "loo", target=0)
    assert (len(explanation.seen), explanation.calls) == (25, 26)
    assert explanation.probability == pytest.approx(expected[0], abs=1e-5)
    assert 1000 - limit.remaining_calls == len(windows) + sum(map(len, windows))
    metrics = hexp.evaluate(model, hexp.explain(model, (text, "so true")), ["cohesion", "aopc"])
    assert np.isfinite(metrics["cohesion"]).all()


def test_tokenizer_without_offsets_masks_string(tiny):
    module, _ = tiny()
    tokenizer = ByT5Tokenizer()
    model = hexp.load(module, tokenizer=tokenizer)
    assert model.predict(TEXTS) == pytest.approx(compute_probabilities(module, tokenizer), abs=1e-5)
    expected = compute_probabilities(module, tokenizer, ["soup"])[0, 0]
    assert create_scorer(model, "cold soup", target=0).score_dropped([[0]]) == pytest.approx(expected, abs=1e-5)


def test_tokenizer_without_offsets_keeps_robertas_positions_after_pad_token(tiny, tmp_path):
    module, _ = tiny("roberta")
    (tmp_path / "vocab.txt").write_text("a 1\nb 1\nc 1\n")
    (tmp_path / "bpe.codes").touch()
    tokenizer = PhobertTokenizer(str(tmp_path / "vocab.txt"), str(tmp_path / "bpe.codes"))
    assert not tokenizer.is_fast
    texts = ["a <pad> b c", "a b"]
    expected = compute_probabilities(module, tokenizer, texts)
    assert hexp.load(module, tokenizer=tokenizer).predict(texts) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"num_labels": 1}, torch.clone),
    ],
)
@pytest.mark.parametrize("method", ["he-fast", "hedge", "l-shapley", "acd", "integrated-gradients"])
def test_multi_label_and_regression_heads_get_no_softmax(tiny, config, activation, method):
    module, tokenizer = tiny(**config)
    explanation = hexp.explain(hexp.load(module, tokenizer=tokenizer), "a fine day", method, target=0)
    expected = activation(compute_logits(module, tokenizer, ["a fine day"]))[0, 0].item()
    assert explanation.probability == pytest.approx(expected, abs=1e-5)
    assert np.isfinite(explanation.word_scores).all()


def test_evaluate_rejects_log_odds_for_regression_head(tiny_model):
    model = tiny_model(num_labels=1)
    with pytest.raises(hexp.InputError, match="probabilities"):
        hexp.evaluate(model, hexp.explain(model, "a fine day"), ["log_odds"])


@pytest.mark.parametrize("activation", [torch.nn.Softmax(dim=1), torch.sigmoid])
def test_module_with_final_activation_gets_no_second_one(tiny, activation):
    module, tokenizer = tiny()
    expected = activation(compute_logits(module, tokenizer)).numpy()
    model = hexp.load(WrapperModule(module, activation), tokenizer=tokenizer, labels=LABELS)
    assert model.predict(TEXTS) == pytest.approx(expected, abs=1e-5)


def test_gpt2_without_pad_token_is_batched(tiny):
    module, tokenizer = tiny("gpt2")
    batch_sizes = []
    module.score.register_forward_hook(lambda layer, inputs, output: batch_sizes.append(len(output)))
    explanation = hexp.explain(hexp.load(module, tokenizer=tokenizer), "a very fine day", "he-loo")
    assert explanation.settings["mask"] == "del"
    assert max(batch_sizes) > 1
    assert module.config.pad_token_id is tokenizer.pad_token is None


def test_users_module_and_tokenizer_are_not_modified(tiny):
    module, tokenizer = tiny(hidden_dropout_prob=0.5)
    module.classifier.eval()

    def get_state():
        submodule_states = [(submodule.training, len(submodule._forward_hooks)) for submodule in module.modules()]
        return submodule_states, tokenizer.backend_tokenizer.to_str(), [weight.grad for weight in module.parameters()]

    initial_state = get_state()
    model = hexp.load(module, tokenizer=tokenizer)
    for method in ("he-fast", "integrated-gradients", "acd"):
        first, _, third = (hexp.explain(model, text, method) for text in ("a fine day", "other words", "a fine day"))
        assert first == third
    assert get_state() == initial_state


def test_load_accepts_module_with_positional_ids(distilbert):
    good_id = distilbert.tokenizer.vocab["good"]

    class KeywordCounter(torch.nn.Module):
        def forward(self, ids, attention_mask):
            count = (ids == good_id).sum(1).float()
            return torch.stack([-count, count], dim=1)

    model = hexp.load(KeywordCounter(), tokenizer=distilbert.tokenizer, labels=LABELS)
    assert hexp.explain(model, "a good day").select(1) == (1,)


@pytest.mark.parametrize(
    ("activation", "labels", "message"),
    [
        (torch.clone, ["a", "b", "c"], "returned shape"),
        (lambda logits: logits[:, 5], LABELS, r"IndexError.*Wrap it in a function"),
        (lambda logits: logits + torch.randn_like(logits), LABELS, "does not reproduce"),
    ],
)
def test_load_rejects_module_that_fails_probe(tiny, activation, labels, message):
    module, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match=message):
        hexp.load(WrapperModule(module, activation), tokenizer=tokenizer, labels=labels)


def test_load_rejects_module_with_undeclared_limit(tiny):
    class ShortModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(100, 2)

        def forward(self, input_ids):
            return self.table(torch.arange(input_ids.shape[1]).expand_as(input_ids)).mean(1)

    _, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match=r"100 rows.*512 tokens.*model_max_length"):
        hexp.load(ShortModule(), tokenizer=tokenizer, labels=LABELS)
    tokenizer.model_max_length = 100
    with pytest.warns(UnseenWords):
        hexp.load(ShortModule(), tokenizer=tokenizer, labels=LABELS).predict(["good " * 200])


@pytest.mark.filterwarnings("ignore:.*bfloat16")
def test_lower_precision_is_opt_in_and_applies_to_loaded_model(tiny):
    module, tokenizer = tiny()
    model = hexp.load(module, tokenizer=tokenizer)
    exact = model.predict(["fine"])
    for source, options in ((module, {"tokenizer": tokenizer}), (model, {})):
        approximate = hexp.load(source, precision="bfloat16", **options).predict(["fine"])
        assert 1e-5 < np.abs(exact - approximate).max() < 0.1
    assert (model.predict(["fine"]) == exact).all()


@pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:.*offloaded")
@pytest.mark.parametrize("storage", ["offloaded", "int8"])
def test_run_resumes_with_offloaded_or_quantized_weights(tiny, tmp_path, storage):
    module, tokenizer = tiny()
    if storage == "int8":
        module = torch.ao.quantization.quantize_dynamic(module, {torch.nn.Linear})
    else:
        device_map = {"bert.embeddings": "cpu", "bert.encoder": "disk", "bert.pooler": "cpu", "classifier": "cpu"}
        directory = save_pretrained(tmp_path / "model", module)
        module = type(module).from_pretrained(directory, device_map=device_map, offload_folder=tmp_path)
    model = hexp.load(module, tokenizer=tokenizer)
    assert "plain pass" in repr(model)
    for _ in range(2):
        assert len(hexp.explain_many(model, TEXTS, "loo", out=tmp_path / "run")) == 2


@pytest.mark.parametrize("options", [{"template": "About {}"}, {"retries": 0}, {"revision": "main"}])
def test_load_rejects_inapplicable_option(tiny, options):
    module, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match="does not apply"):
        hexp.load(module, tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_select_device_prefers_gpu(monkeypatch, has_cuda, has_mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert select_device().type == expected
