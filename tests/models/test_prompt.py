"""Prompted language models, against transformers' own loss."""

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

import hexp
from hexp.models.classifier import UnseenWords
from tests.models.helpers import TEXTS, build_language_model, save_pretrained
from tests.toys import LABELS, assert_full_tree, create_scorer

IGNORED_LABEL_ID = -100
CHAT_TEMPLATE = "User: {{ messages[0].content }}\nBot:\n"


def compute_log_probability(module, tokenizer, prompt, label):
    input_ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    if module.config.is_encoder_decoder:
        label_ids = tokenizer(text_target=label, return_tensors="pt")["input_ids"]
    else:
        prompt_length = input_ids.shape[1]
        input_ids = tokenizer(f"{prompt} {label}", return_tensors="pt")["input_ids"]
        label_ids = input_ids.masked_fill(torch.arange(input_ids.shape[1]) < prompt_length, IGNORED_LABEL_ID)
    return -module(input_ids=input_ids, labels=label_ids).loss.item() * (label_ids >= 0).sum().item()


def load_prompted(module, tokenizer, template, labels=LABELS):
    return hexp.load(module, tokenizer=tokenizer, task="prompt", labels=labels, template=template)


def decode_prompt(model, text):
    return model.tokenizer.decode(model.encoding.build_rows(text)[0][0].tolist())


def add_special_tokens(tokenizer, pattern):
    special_tokens = [("<s>", tokenizer.bos_token_id), ("</s>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=pattern, special_tokens=special_tokens)


@pytest.mark.parametrize(("model_type", "is_chat"), [("gpt2", False), ("llama", False), ("llama", True), ("t5", False)])
def test_label_scores_equal_library_loss(minilm, model_type, is_chat, tmp_path):
    module, tokenizer = build_language_model(minilm, model_type)
    tokenizer.chat_template = CHAT_TEMPLATE if is_chat else None
    labels = ["bad", "rather unwatchable", "good"]
    template = "Reply in {one} word. Review: {}\nTone:"

    def compute_expected(texts):
        prompts = [template.replace("{}", text) for text in texts]
        prompts = [f"User: {prompt}\nBot:" for prompt in prompts] if is_chat else prompts
        scores = [[compute_log_probability(module, tokenizer, prompt, label) for label in labels] for prompt in prompts]
        return torch.tensor(scores).log_softmax(1).numpy()

    model = load_prompted(module, tokenizer, template, labels)
    assert "shared pass" in repr(model)
    assert np.log(model.predict(TEXTS)) == pytest.approx(compute_expected(TEXTS), abs=1e-3)
    kept = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 0]], dtype=bool)
    masked_outputs = create_scorer(model, "very cold soup").compute_outputs(kept)
    assert np.log(masked_outputs) == pytest.approx(compute_expected(["very soup", "cold soup", ""]), abs=1e-3)
    with pytest.raises(hexp.InputError, match="task='prompt'"):
        hexp.load(save_pretrained(tmp_path, module, tokenizer))
    assert_full_tree(hexp.explain(load_prompted(tmp_path, None, template, labels), "very cold soup"))


def test_long_text_is_truncated_but_not_prompt(minilm):
    model = load_prompted(*build_language_model(minilm, "gpt2", max_position_embeddings=12), "Text: {} Tone:")
    text = " ".join("abcdefghijklmnop")
    with pytest.warns(UnseenWords):
        explanation = hexp.explain(model, text, "loo", target=0)
    assert explanation.seen == tuple(range(8))
    assert explanation.probability == pytest.approx(model.predict(["a b c d e f g h"])[0, 0])
    with pytest.warns(UnseenWords):
        model.predict([text])


def test_label_that_extends_another_can_win(minilm):
    module, tokenizer = build_language_model(minilm, "gpt2")
    labels = ["1", "5", "1 star", "1 star only"]
    prompt = "Text: soup Rating:"
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    token_ids = tokenizer(f"{prompt} 1 star.", return_tensors="pt")["input_ids"]
    for _ in range(20):
        optimizer.zero_grad()
        module(input_ids=token_ids, labels=token_ids).loss.backward()
        optimizer.step()
    one, five, star, only = np.exp([compute_log_probability(module, tokenizer, prompt, label) for label in labels])
    expected = np.array([one - star, five, star - only, only]) / (one + five)
    actual = load_prompted(module, tokenizer, "Text: {} Rating:", labels).predict(["soup"])[0]
    assert actual == pytest.approx(expected, abs=1e-5)
    assert labels[actual.argmax()] == "1 star"


@pytest.mark.parametrize("chat_template", [CHAT_TEMPLATE, "{{ bos_token }}" + CHAT_TEMPLATE])
def test_rendered_chat_template_gets_no_more_special_tokens(minilm, chat_template):
    module, tokenizer = build_language_model(minilm, "llama")
    add_special_tokens(tokenizer, "<s> $A")
    tokenizer.chat_template = chat_template
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": "Tone of {}?"}], tokenize=False)
    for template in (rendered, "Tone of {}?"):
        assert decode_prompt(load_prompted(module, tokenizer, template), "soup") == rendered.replace("{}", "soup")


@pytest.mark.parametrize("template", ["Text: {} Tone:", "<s>Text: {} Tone:"])
@pytest.mark.parametrize("pattern", ["<s> $A", "<s> $A </s>"])
def test_causal_prompt_has_one_start_token_and_no_end_token(minilm, template, pattern):
    module, tokenizer = build_language_model(minilm, "llama")
    add_special_tokens(tokenizer, pattern)
    assert decode_prompt(load_prompted(module, tokenizer, template), "soup") == "<s>Text: soup Tone:"


@pytest.mark.parametrize("template", ["Text: {}", "Text: {}</s>"])
def test_encoder_decoder_prompt_has_one_end_token(minilm, template):
    assert decode_prompt(load_prompted(*build_language_model(minilm, "t5"), template), "soup") == "<s>Text: soup</s>"


def test_load_reports_failing_chat_template(minilm):
    module, tokenizer = build_language_model(minilm, "llama")
    tokenizer.chat_template = "{{ raise_exception('A system message is required') }}"
    with pytest.raises(hexp.InputError, match="system message is required"):
        load_prompted(module, tokenizer, "Text: {}")


def test_load_rejects_checkpoint_that_is_not_language_model(tiny, tmp_path):
    with pytest.raises(hexp.InputError, match="saved as a BertForSequenceClassification"):
        load_prompted(save_pretrained(tmp_path, *tiny()), None, "Text: {}")


def test_chat_template_gets_a_fixed_date(minilm):
    module, tokenizer = build_language_model(minilm, "llama")
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }} " + CHAT_TEMPLATE
    assert "01 Jan 2025" in decode_prompt(load_prompted(module, tokenizer, "{}"), "good")


def test_load_warns_if_the_labels_are_improbable(minilm):
    module, tokenizer = build_language_model(minilm, "llama")  # Its weights are random.
    with pytest.warns(UserWarning, match="hardly ever answers"):
        load_prompted(module, tokenizer, "Review: {} Tone:")
