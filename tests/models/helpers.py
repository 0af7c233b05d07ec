"""Small models and reference outputs for the tests of `hexp.load`."""

import copy
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import numpy as np
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.toys import score_by_keywords

TEXTS = ["cold soup", "a fine and friendly place to eat"]


def score_sentiment(texts):
    """Return the probability of the class ``good``, as one column."""
    return np.array([score_by_keywords(text) for text in texts])


def fit_text_estimator(estimator, labels=("good", "bad", "bad")):
    return make_pipeline(CountVectorizer(), estimator).fit(["warm soup", "cold soup", "cold bread"], list(labels))


def save_pretrained(directory, *components):
    for component in components:
        component.save_pretrained(directory)
    return directory


def compute_logits(module, tokenizer, texts=TEXTS):
    """Return the logits of a copy of `module` in evaluation mode, for one text at a time."""
    module = copy.deepcopy(module).eval()
    with torch.no_grad():
        return torch.cat([module(**tokenizer(text, return_tensors="pt")).logits for text in texts]).double()


def compute_probabilities(module, tokenizer, texts=TEXTS):
    return compute_logits(module, tokenizer, texts).softmax(1).numpy()


def build_language_model(minilm, model_type, **config_overrides):
    """Return a tiny random language model, and a copy of MiniLM's tokenizer. A causal one's adds no special tokens."""
    torch.manual_seed(0)
    tokenizer = copy.deepcopy(minilm.tokenizer)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= config_overrides
    if model_type == "t5":
        config = AutoConfig.for_model(model_type, d_kv=8, d_ff=24, decoder_start_token_id=0, **sizes)
        return AutoModelForSeq2SeqLM.from_config(config).eval(), tokenizer
    tokenizer.backend_tokenizer.post_processor = None
    config = AutoConfig.for_model(model_type, intermediate_size=24, initializer_range=0.3, **sizes)
    return AutoModelForCausalLM.from_config(config).eval(), tokenizer


@contextmanager
def serve_on_loopback(handler_class):
    """Yield a running HTTP server, whose `url` attribute is its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
