"""The check that a model is the one that produced a saved result."""

import copy
import hashlib
import pickle

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline

import hexp
from hexp.models.classifier import UnseenWords
from hexp.models.identity import ModelMismatchError, check_same_model, is_same_model
from tests.models.helpers import TEXTS, build_language_model
from tests.toys import LABELS, load_toy_model, score_by_hash, score_by_keywords


def check(model, explanations):
    check_same_model(model, explanations, context="Cannot resume", advice="")


def remove_hash(explanation):
    """Return the explanation as release 0.1.0 stored it."""
    return copy.replace(explanation, model_hash=None, class_count=None)


def test_compute_hash_covers_every_setting(tiny):
    module, tokenizer = tiny(id2label={0: "entailment", 1: "other"})
    short_tokenizer, left_tokenizer, larger_tokenizer = (copy.deepcopy(tokenizer) for _ in range(3))
    short_tokenizer.model_max_length = 300
    left_tokenizer.truncation_side = "left"
    larger_tokenizer.add_tokens(["hexp"])
    variants = [
        {},
        {"tokenizer": short_tokenizer},
        {"tokenizer": left_tokenizer},
        {"tokenizer": larger_tokenizer},
        {"labels": LABELS},
        {"output": "multi-label"},
        {"windows": "mean"},
        {"windows": "max"},
        {"precision": "float16"},
        {"task": "zero-shot", "labels": LABELS},
        {"task": "zero-shot", "labels": LABELS, "template": "About {}."},
    ]
    hashes = {hexp.load(module, **{"tokenizer": tokenizer} | options).compute_hash() for options in variants}
    assert len(hashes) == len(variants)


def test_compute_hash_covers_prompt_template(minilm):
    module, tokenizer = build_language_model(minilm, "gpt2")
    first, second = (
        hexp.load(module, tokenizer=tokenizer, task="prompt", labels=LABELS, template=template)
        for template in ("Good? {} Answer:", "Bad? {} Answer:")
    )
    assert first.compute_hash() != second.compute_hash()


def test_compute_hash_ignores_name_batch_size_and_use(tiny_model):
    model = tiny_model()
    expected = model.compute_hash()
    model.predict(TEXTS)
    assert hexp.load(tiny_model(), name="other", batch_size=2).compute_hash() == expected
    assert pickle.loads(pickle.dumps(model)).compute_hash() == model.compute_hash() == expected


def test_compute_hash_reads_weights_again_only_after_change(tiny_model, monkeypatch):
    model = tiny_model()
    hashes = [model.compute_hash()]
    with monkeypatch.context() as patch:
        patch.setattr("hexp.models.hashing.hashlib", None)
        assert model.compute_hash() == hashes[0]
    with torch.no_grad():
        model.module.get_input_embeddings().weight[5, 3] += 1
    hashes.append(model.compute_hash())
    model.module.classifier.bias.data[0] += 1
    hashes.append(model.compute_hash())
    assert len(set(hashes)) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hash_weights_equals_stored_definition(tiny, dtype):
    module, tokenizer = tiny()
    model = hexp.load(module.to(dtype), tokenizer=tokenizer)
    model.hash_weights()
    module.get_input_embeddings().weight.data[5, 3] += 1
    weights = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in module.state_dict().values())
    assert model.hash_weights() == hashlib.sha256(b"float32" + weights).hexdigest()[:16]


def test_check_same_model_detects_changed_code(tiny_model):
    model = tiny_model()
    explanations = [hexp.explain(model, text, "loo") for text in TEXTS]
    check(model, explanations)
    model.module.classifier.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    with pytest.raises(ModelMismatchError, match="and now has"):
        check(model, explanations)


def test_check_same_model_detects_windows_with_and_without_hash(tiny):
    module, tokenizer = tiny(max_position_embeddings=8)
    truncating = hexp.load(module, tokenizer=tokenizer)
    with pytest.warns(UnseenWords):
        explanation = hexp.explain(truncating, "a b c d e f g h i", "loo")
    check(truncating, [explanation, remove_hash(explanation)])
    for saved, message in ((explanation, "windows"), (remove_hash(explanation), "were truncated")):
        with pytest.raises(ModelMismatchError, match=message):
            check(hexp.load(module, tokenizer=tokenizer, windows="mean"), [saved])


def test_check_same_model_compares_function_on_every_text():
    texts = [f"text {number}" for number in range(30)]
    explanations = [hexp.explain(load_toy_model(score_by_hash), text, "loo") for text in texts]
    check(load_toy_model(score_by_hash, name="moved"), explanations)
    with pytest.raises(ModelMismatchError, match="text 17"):
        check(load_toy_model(lambda text: 0.5 if text == "text 17" else score_by_hash(text)), explanations)


@pytest.mark.parametrize("options", [{}, {"replacement": "_"}, {"target": "no"}])
@pytest.mark.parametrize("method", ["he-fast", "loo", "he-loo"])
def test_check_same_model_compares_function_on_masked_texts(method, options):
    texts = ["a good day", ("not so good", "at all")]
    explanations = [hexp.explain(load_toy_model(score_by_keywords), text, method, **options) for text in texts]
    check(load_toy_model(score_by_keywords), explanations)
    with pytest.raises(ModelMismatchError, match=r"now has 0\.5000"):
        check(load_toy_model(lambda text: score_by_keywords(text) if text in texts else 0.5), explanations)


@pytest.mark.parametrize("options", [{}, {"retries": 1}])
def test_check_same_model_tolerates_noise_but_not_change(options):
    rng = np.random.default_rng(0)

    def load_noisy(mean):
        return load_toy_model(lambda text: mean + rng.normal(0, 0.01), **options)

    explanations = [hexp.explain(load_noisy(0.7), text, "loo") for text in TEXTS]
    check(load_noisy(0.7), explanations)
    with pytest.raises(ModelMismatchError):
        check(load_noisy(0.3), explanations)


def test_check_same_model_samples_service_without_cached_outputs():
    explanations = [hexp.explain(load_toy_model(score_by_hash), f"text {number}", "loo") for number in range(30)]
    service = load_toy_model(score_by_hash, retries=1)
    check(service, explanations)
    assert len(service.function.texts) == 8


def test_is_same_model_compares_hashes_or_outputs(tiny_model):
    first, second = (hexp.explain(tiny_model(), text, "loo") for text in TEXTS)
    assert is_same_model(first, second)
    assert not is_same_model(first, hexp.explain(tiny_model(max_position_embeddings=99), TEXTS[0], "loo"))
    by_function = [
        hexp.explain(load_toy_model(function), "good", "loo", target=1)
        for function in (score_by_keywords, score_by_hash)
    ]
    assert is_same_model(by_function[0], by_function[0])
    assert not is_same_model(*by_function)


@pytest.mark.parametrize("fixed", ["first", "second"])
def test_check_same_model_accepts_an_unchanged_function_with_a_fixed_text(fixed):
    model = load_toy_model(lambda pair: 0.6 + 0.1 * " ".join(pair).count("good"))
    explanation = hexp.explain(model, ("a good day", "good food here"), fixed=fixed)
    assert explanation.enough is not None
    check(model, [explanation])


def test_check_same_model_detects_another_decision_threshold():
    def load_with_threshold(threshold):
        classifier = FixedThresholdClassifier(LogisticRegression(), threshold=threshold)
        return hexp.load(make_pipeline(CountVectorizer(), classifier).fit(["good film", "bad film"], ["yes", "no"]))

    explanation = hexp.explain(load_with_threshold(0.5), "good film", "loo")
    check(load_with_threshold(0.51), [explanation])
    with pytest.raises(ModelMismatchError, match=r"had the prediction \['yes'\], and now has \['no'\]"):
        check(load_with_threshold(0.9), [explanation])


def test_check_same_model_detects_a_change_in_another_label_but_not_a_near_tie():
    def load_multi_label(output):
        return hexp.load(lambda texts: [[0.95, output]] * len(texts), labels=["a", "b"], output="multi-label")

    explanation = hexp.explain(load_multi_label(0.499), "good film", "loo")
    check(load_multi_label(0.501), [explanation])
    with pytest.raises(ModelMismatchError, match=r"now has \['a', 'b'\]"):
        check(load_multi_label(0.8), [explanation])
