import os

os.environ["TQDM_DISABLE"] = "1"

import pytest
from hypothesis import settings

import hexp
from hexp.experiments import NLI_MODEL, SST2_MODEL, load_data

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_runs_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HEXP_RUNS", str(tmp_path / "runs"))
    monkeypatch.delenv("HEXP_PRESET", raising=False)


@pytest.fixture(scope="session")
def distilbert():
    return hexp.load(SST2_MODEL, device="cpu")


@pytest.fixture(scope="session")
def minilm():
    """A RoBERTa for pairs."""
    return hexp.load(NLI_MODEL, device="cpu")


@pytest.fixture(scope="session")
def tiny(distilbert, minilm):
    """A factory of a small random transformer, in training mode, with a real tokenizer."""
    import copy

    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    def make(kind="bert", **config):
        tokenizer = copy.deepcopy(
            (minilm if kind in ("roberta", "xlm-roberta", "gpt2", "bart") else distilbert).tokenizer
        )
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.4}
        if kind == "gpt2":
            tokenizer.pad_token = None
        else:
            sizes |= {"intermediate_size": 24, "pad_token_id": tokenizer.pad_token_id}
        if kind == "bert":
            tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
        torch.manual_seed(0)
        settings = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **config)
        module = AutoModelForSequenceClassification.from_config(settings)
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.2)
        return module, tokenizer

    return make


@pytest.fixture(scope="session")
def tiny_model(tiny):
    def make(kind="bert", **config):
        module, tokenizer = tiny(kind, **config)
        return hexp.load(module, tokenizer=tokenizer)

    return make


@pytest.fixture(scope="session")
def networks():
    """Each network, trained with SFFA on the demo corpus."""
    models = {}
    for network, corpus in (("cnn", "reviews"), ("attbilstm", "reviews"), ("decomposable-attention", "pairs")):
        data = load_data(f"demo-{corpus}", "train").sample(1500)
        options = {"width": 32, "epochs": 4, "batch_size": 32, "learning_rate": 0.01, "device": "cpu"}
        models[network] = hexp.train(network, data.texts, data.labels, sffa=True, **options)
    return models
