"""Pipelines, cross-encoders and zero-shot classifiers, against their library's own output."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import ByT5Tokenizer, TextClassificationPipeline, ZeroShotClassificationPipeline, pipeline

import hexp
from hexp.models.classifier import UnseenWords
from tests.models.helpers import TEXTS, save_pretrained
from tests.toys import create_scorer

pytestmark = pytest.mark.filterwarnings("ignore::hexp.models.classifier.UnseenWords")

LONG_TEXT = " ".join("abcdefghijklmnopqrstuvwxyz")


def create_pipeline(module, tokenizer, **settings):
    return pipeline("text-classification", module.eval(), tokenizer=tokenizer, device="cpu", **settings)


def assert_equal_to_pipeline(model, classify, text):
    pipeline_input = text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}
    scores = {result["label"]: result["score"] for result in classify([pipeline_input], top_k=None)[0]}
    assert model.predict([text])[0] == pytest.approx([scores[label] for label in model.labels], abs=1e-5)


@pytest.mark.parametrize(
    ("config", "settings", "seen_count"),
    [
        ({}, {}, 26),
        ({}, {"function_to_apply": "sigmoid"}, 26),
        ({"num_labels": 1}, {}, 26),
        ({}, {"truncation": True, "max_length": 4}, 2),
        ({}, {"max_length": 6}, 4),
        ({}, {"max_length": 6, "padding": True}, 26),
        ({}, {"truncation": True, "max_length": 99, "padding": "max_length"}, 26),
    ],
)
@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
def test_load_keeps_pipeline_settings(tiny, config, settings, seen_count):
    classify = create_pipeline(*tiny(**config), **settings)
    model = hexp.load(classify)
    assert_equal_to_pipeline(model, classify, LONG_TEXT)
    assert create_scorer(model, LONG_TEXT).word_count == seen_count


def test_load_applies_max_length_of_real_pipeline(distilbert):
    classify = create_pipeline(distilbert.module, distilbert.tokenizer, max_length=24)
    text = "A wonderful, moving and beautiful film, with a superb cast and a lovely score that I adore. " * 2
    assert_equal_to_pipeline(hexp.load(classify), classify, text + "It is awful, dull and a waste of time. " * 4)


@pytest.mark.parametrize("strategy", ["only_first", "only_second"])
def test_load_keeps_truncation_strategy(tiny, strategy):
    classify = create_pipeline(*tiny(), truncation=strategy, max_length=32)
    model = hexp.load(classify)
    assert_equal_to_pipeline(model, classify, (LONG_TEXT, LONG_TEXT))
    with pytest.raises(hexp.InputError, match="truncation"):
        model.predict([(LONG_TEXT * 2, LONG_TEXT * 2)])


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("deberta-v2", {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}),
        ("llama", {}),
    ],
)
def test_pipeline_without_position_table_reads_whole_text(tiny, model_type, config):
    classify = create_pipeline(*tiny(model_type, max_position_embeddings=8, **config))
    model = hexp.load(classify)
    assert_equal_to_pipeline(model, classify, LONG_TEXT)
    assert create_scorer(model, LONG_TEXT).word_count == 26


def test_pipeline_reads_past_tokenizer_limit_up_to_position_table(tiny):
    module, tokenizer = tiny(max_position_embeddings=30)
    tokenizer.model_max_length = 8
    classify = create_pipeline(module, tokenizer)
    model = hexp.load(classify)
    assert_equal_to_pipeline(model, classify, LONG_TEXT)
    with pytest.warns(UnseenWords):
        model.predict([LONG_TEXT * 2])


def test_load_applies_output_and_windows_to_pipeline(tiny):
    module, tokenizer = tiny(max_position_embeddings=12)
    options = {"output": "multi-label", "windows": "mean"}
    expected = hexp.load(module, tokenizer=tokenizer, **options).predict([LONG_TEXT])
    assert hexp.load(create_pipeline(module, tokenizer), **options).predict([LONG_TEXT]) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{}, {"output": "multi-label"}, {"windows": "mean"}])
def test_load_rejects_pipeline_that_it_cannot_reproduce(tiny, options):
    with pytest.raises(hexp.InputError, match="does not reproduce"):
        hexp.load(create_pipeline(*tiny(), add_special_tokens=False), **options)


def test_load_rejects_pipeline_that_differs_only_on_long_texts(tiny):
    class TailPipeline(TextClassificationPipeline):
        def preprocess(self, inputs, **tokenizer_options):
            return super().preprocess(inputs[-200:] if isinstance(inputs, str) else inputs, **tokenizer_options)

    for settings in ({"truncation": True}, {}):
        with pytest.raises(hexp.InputError, match="does not reproduce"):
            hexp.load(create_pipeline(*tiny(), pipeline_class=TailPipeline, **settings))


def test_load_rejects_zero_shot_pipeline_that_differs_only_on_long_texts(tiny):
    class TailPipeline(ZeroShotClassificationPipeline):
        def preprocess(self, inputs, **options):
            return super().preprocess(inputs[-200:], **options)

    module, tokenizer = tiny(id2label={0: "entailment", 1: "not"}, label2id={"entailment": 0, "not": 1})
    create = partial(pipeline, "zero-shot-classification", module.eval(), tokenizer=tokenizer, device="cpu")
    assert hexp.load(create(), labels=["red", "blue"]).labels == ["red", "blue"]
    with pytest.raises(hexp.InputError, match="does not reproduce"):
        hexp.load(create(pipeline_class=TailPipeline), labels=["red", "blue"])


def test_load_rejects_cross_encoder_that_differs_only_on_long_texts(tiny, tmp_path):
    class TailEncoder(CrossEncoder):
        def predict(self, pairs, **options):
            return super().predict([[text[-200:] for text in pair] for pair in pairs], **options)

    directory = str(save_pretrained(tmp_path, *tiny()))
    assert len(hexp.load(CrossEncoder(directory, device="cpu")).labels) == 2
    with pytest.raises(hexp.InputError, match="does not reproduce"):
        hexp.load(TailEncoder(directory, device="cpu"))


@pytest.mark.parametrize(
    ("text", "seen"), [("cold soup unwatchably long", (0, 1, 2)), (("cold soup and bread", "not at all"), (0, 1, 4, 5))]
)
def test_tokenizer_without_offsets_truncates_like_pipeline(tiny, text, seen):
    classify = create_pipeline(tiny()[0], ByT5Tokenizer(), truncation=True, max_length=14)
    model = hexp.load(classify)
    assert_equal_to_pipeline(model, classify, text)
    with pytest.warns(UnseenWords):
        explanation = hexp.explain(model, text, "loo", target=0)
    assert explanation.seen == seen
    assert explanation.probability == pytest.approx(model.predict([text])[0, 0], abs=1e-5)


def test_explain_rejects_left_truncation_without_offsets(tiny):
    classify = create_pipeline(tiny()[0], ByT5Tokenizer(truncation_side="left"), truncation=True, max_length=14)
    model = hexp.load(classify)
    assert_equal_to_pipeline(model, classify, LONG_TEXT)
    with pytest.raises(hexp.InputError, match="truncation_side='left'"):
        hexp.explain(model, LONG_TEXT)


def test_load_reports_precision_of_pipeline_weights(tiny):
    module, tokenizer = tiny()
    assert hexp.load(create_pipeline(module.to(torch.bfloat16), tokenizer)).backend.precision == "bfloat16"


@pytest.mark.parametrize("labels", [["contradiction", "entailment", "neutral"], ["relevance"]])
def test_load_reads_cross_encoder(tiny, tmp_path, labels):
    directory = save_pretrained(tmp_path, *tiny(id2label=dict(enumerate(labels))))
    encoder = CrossEncoder(str(directory), device="cpu", max_length=16)
    pairs = [tuple(TEXTS), (LONG_TEXT, "so true")]
    expected = encoder.predict(pairs, apply_softmax=len(labels) > 1).reshape(2, -1)
    model = hexp.load(encoder)
    assert model.labels == labels
    assert model.predict(pairs) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "multi_label"),
    [(["billing", "delivery", "praise"], False), (["billing", "food"], True), (["billing"], False)],
)
def test_zero_shot_equals_pipeline(minilm, labels, multi_label):
    tokenizer = copy.deepcopy(minilm.tokenizer)
    tokenizer.model_max_length = 32  # This shortens the long probe.
    classify = pipeline("zero-shot-classification", minilm.module, tokenizer=tokenizer, device="cpu")
    options = {"labels": labels, "template": "This is about {}.", "output": "multi-label" if multi_label else None}

    def compute_expected(text):
        result = classify(text, labels, hypothesis_template="This is about {}.", multi_label=multi_label)
        return [result["scores"][result["labels"].index(label)] for label in labels]

    for model in (
        hexp.load(classify, **options),
        hexp.load(minilm.module, tokenizer=tokenizer, task="zero-shot", **options),
    ):
        assert model.predict(["refund please"])[0] == pytest.approx(compute_expected("refund please"), abs=1e-4)
    scorer = create_scorer(model, "refund please now", mask="del")
    masked_outputs = scorer.compute_outputs(np.array([[True, False, True]]))
    assert masked_outputs[0] == pytest.approx(compute_expected("refund now"), abs=1e-4)
    assert (scorer.word_count, scorer.calls) == (3, 2)
    with pytest.raises(hexp.InputError, match="labels="):
        hexp.load(classify)


def test_zero_shot_truncates_text_but_not_hypothesis(tiny):
    module, tokenizer = tiny(max_position_embeddings=12, id2label={0: "entailment", 1: "not"})
    model = hexp.load(module, tokenizer=tokenizer, task="zero-shot", labels=["red", "dark blue"])
    with pytest.warns(UnseenWords):
        assert hexp.explain(model, "a b c d e f g h").seen == (0, 1, 2, 3)


def test_zero_shot_requires_entailment_label(tiny):
    module, tokenizer = tiny()
    with pytest.raises(hexp.InputError, match="NLI model"):
        hexp.load(module, tokenizer=tokenizer, task="zero-shot", labels=["red", "blue"])
